"""A quick model's thread wakes on its caller's core, and nothing that the model does can tell."""

import os
import threading
import time

import pytest

from asynctriton import Server, Spec, model

CORES = os.sched_getaffinity(0)
NUMBER = {"inputs": {"x": Spec("int32")}, "outputs": {"y": Spec("int32")}}

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="there is no other core")


async def ask_until(server, name, condition):
    """A crowded machine turns hand-offs off for a while, so this is patient."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await server.infer(name, {"x": 1})


def bound_threads():
    threads = map(int, os.listdir("/proc/self/task"))  # noqa: PTH208
    return [thread for thread in threads if os.sched_getaffinity(thread) != CORES]


def policy_of_this_thread():
    return os.sched_getscheduler(0)


@pytest.mark.parametrize("batch", [0, 8])
async def test_quick_model_still_sees_every_core(batch):
    seen = []

    @model(**NUMBER, max_batch_size=batch)
    def quick(x):
        seen.append((policy_of_this_thread(), os.sched_getaffinity(0)))
        return {"y": x}

    async with Server(models=[quick]) as server:
        await ask_until(server, "quick", lambda: seen and seen[-1][0] == os.SCHED_BATCH)
        assert all(cores == CORES for _, cores in seen)
        assert os.sched_getaffinity(0) == CORES
        assert policy_of_this_thread() == os.SCHED_OTHER


async def test_model_that_turns_slow_runs_beside_its_caller_again():
    is_slow = threading.Event()
    policies = []

    @model(**NUMBER, max_batch_size=8)
    def changing(x):
        policies.append(policy_of_this_thread())
        if is_slow.is_set():
            time.sleep(0.002)
        return {"y": x}

    async with Server(models=[changing]) as server:
        await ask_until(server, "changing", bound_threads)  # Its batcher stays bound.
        is_slow.set()
        for _ in range(8):
            await server.infer("changing", {"x": 1})
        assert policies[-1] == os.SCHED_OTHER
        assert not bound_threads()


async def test_affinity_that_a_model_chose_is_kept():
    chosen, seen = {min(CORES)}, []

    @model(**NUMBER)
    def choosy(x):
        if not seen:
            os.sched_setaffinity(0, chosen)
        seen.append(os.sched_getaffinity(0))
        return {"y": x}

    async with Server(models=[choosy]) as server:
        await ask_until(server, "choosy", lambda: len(seen) == 2000)
    assert all(cores == chosen for cores in seen)
