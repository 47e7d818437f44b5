import asyncio
import random
import weakref

import anyio
import numpy as np
import pytest
from support import eventually

import asynctriton
from asynctriton import UnavailableError

X = {"x": [1.0]}


def start(server, mode="hold", inputs=X, **keywords):
    call = server.infer("echo", inputs, parameters={"mode": mode}, **keywords)
    return asyncio.create_task(call, eager_start=True)


async def test_cancelling_the_task_cancels_the_request(server, probe):
    task = start(server)
    await eventually(lambda: probe.holding)
    task.cancel("enough")
    with pytest.raises(asyncio.CancelledError, match="enough"):
        await task
    await eventually(lambda: probe.cancels_seen)


async def test_a_timeout_cancels_the_request(server, probe):
    with pytest.raises(TimeoutError, match="'echo' did not finish in 0.01 s"):
        await start(server, timeout=0.01)
    await eventually(lambda: probe.cancels_seen)


async def test_anyio_scopes_and_task_groups_cancel_requests(server, probe):
    with anyio.move_on_after(0.02) as scope:
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(lambda: server.infer("echo", X, parameters={"mode": "hold"}))
    assert scope.cancelled_caught
    await eventually(lambda: probe.cancels_seen == 3)


@pytest.mark.parametrize("mode", ["hold_deaf", "hold_after_final"])
async def test_inputs_live_until_triton_releases_them(server, probe, mode):
    array = np.ones(4, np.float32)
    watcher = weakref.ref(array)
    task = start(server, mode, {"x": array})
    await eventually(lambda: probe.holding)
    task.cancel()
    await asyncio.wait([task])
    del array, task
    await asyncio.sleep(0.01)
    assert watcher() is not None
    probe.let_go()
    await eventually(lambda: watcher() is None)


async def test_nothing_leaks_wherever_the_cancel_lands(serve):
    chance = random.Random(1)

    async def attempt(n):
        task = start(server, "", {"x": [n]}, timeout=chance.choice([None, 0, 1e-4]))
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)
        task.cancel()
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        assert isinstance(outcome, BaseException) or outcome["x_out"][0] == n
        return type(outcome)

    async with serve(max_in_flight=4) as server:
        kinds = set()
        for _ in range(100):
            kinds.update(await asyncio.gather(*map(attempt, range(20))))
        assert kinds <= {asyncio.CancelledError, TimeoutError, asynctriton.Response}
        await eventually(lambda: asynctriton.live_objects()["requests"] == 0)
        assert await server.infer("echo", X)


async def test_callers_past_the_limit_wait_in_order_and_can_leave(serve, probe):
    async with serve(max_in_flight=1) as server:
        holder = start(server)
        finished = []
        waiting = [start(server, "", {"x": [n]}) for n in range(5)]
        for task in waiting:
            task.add_done_callback(finished.append)
        with pytest.raises(TimeoutError):
            await start(server, "", timeout=0.01)
        waiting.pop(2).cancel()
        assert await server.infer("flow", X)  # Each model has a limit of its own.
        assert not any(task.done() for task in waiting)
        probe.let_go()
        await asyncio.gather(holder, *waiting)
    assert finished[1:] == waiting


async def test_bytes_in_flight_are_bounded_and_a_larger_request_runs_alone(serve, probe):
    async with serve(max_bytes_in_flight=1000) as server:
        tasks = [start(server, inputs={"x": np.ones(size, "f")}) for size in (100, 100, 999, 1)]
        for running, leaving in (2, tasks[:2]), (1, tasks[2:3]), (1, tasks[3:]):
            await asyncio.sleep(0.02)
            await eventually(lambda: probe.holding == running)  # noqa: B023
            for task in leaving:
                task.cancel()
        await eventually(lambda: probe.cancels_seen == 4)


async def test_callers_past_the_limit_on_waiters_are_refused(serve, probe):
    async with serve(max_in_flight=1, max_waiting=1) as server:
        tasks = [start(server), start(server)]
        with pytest.raises(UnavailableError, match="'echo' is overloaded"):
            await start(server)
        probe.let_go()
        assert all(await asyncio.gather(*tasks))
