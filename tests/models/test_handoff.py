"""A quick model's thread wakes on its caller's core, and nothing that the model does can tell."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from asynctriton import Server, Spec, model

CORES = os.sched_getaffinity(0)
NUMBER = {"inputs": {"x": Spec("int32")}, "outputs": {"y": Spec("int32")}}

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="there is no other core")


def bound_threads():
    with suppress(ProcessLookupError):
        threads = [int(each.name) for each in Path("/proc/self/task").iterdir()]
        return [thread for thread in threads if os.sched_getaffinity(thread) != CORES]


def scheduling():
    return os.sched_getscheduler(0), os.sched_getaffinity(0)


async def ask_until_bound(server, name):
    """A crowded machine turns hand-offs off for a while, so this is patient."""
    async with asyncio.timeout(30):
        while True:
            async with server.stream(name, {"x": 1}) as responses:
                is_bound = bound_threads()
                await anext(responses)
            if is_bound:
                return


@pytest.mark.parametrize("batch", [0, 8])
async def test_neither_a_quick_model_nor_its_caller_is_left_on_one_core(batch):
    usual, seen = scheduling(), []

    @model(**NUMBER, max_batch_size=batch)
    def quick(x):
        seen.append(scheduling())
        return {"y": x}

    async with Server(models=[quick]) as server:
        await ask_until_bound(server, "quick")
        assert all(each == usual for each in [*seen, scheduling()])


async def test_a_model_that_turns_slow_runs_beside_its_caller_again():
    pause = [0]

    @model(**NUMBER, max_batch_size=8)
    def changing(x):
        if pause[0]:
            time.sleep(pause[0])
        return {"y": x}

    async with Server(models=[changing]) as server:
        await ask_until_bound(server, "changing")
        pause[0] = 0.002
        for _ in range(8):
            await server.infer("changing", {"x": 1})
        async with server.stream("changing", {"x": 1}):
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
        for _ in range(2000):
            await server.infer("choosy", {"x": 1})
    assert all(cores == chosen for cores in seen)


async def test_a_model_that_always_wants_the_gil_still_lets_responses_through():
    calls = []

    @model(**NUMBER)
    def busy(x):
        calls.append(sum(range(20_000)))
        return {"y": x}

    async def calls_made_by_its_answer():
        await server.infer("busy", {"x": 1})
        return len(calls)

    async with Server(models=[busy]) as server:
        counts = await asyncio.gather(*(calls_made_by_its_answer() for _ in range(500)))
    assert len(set(counts)) >= 10
