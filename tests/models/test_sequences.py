import asyncio
import gc
import threading
import time
import weakref

import numpy as np
import pytest
from support import allocated_bytes, eventually, probe_config, write_model

import asynctriton
from asynctriton import (
    AlreadyExistsError,
    InternalError,
    InvalidArgumentError,
    SequenceStep,
    Server,
    Spec,
    TritonError,
    current_context,
    model,
)

SCALARS = {"inputs": {"x": Spec("int64")}, "outputs": {"y": Spec("int64")}}


class Token:
    alive = 0

    def __init__(self):
        Token.alive += 1

    def __del__(self):
        Token.alive -= 1


def digits(gate=None, **options):
    """Appends each x to a number, so that the order shows."""

    @model(**SCALARS, stateful=True, **options)
    def digits(x):
        state = current_context().state
        if "token" not in state:
            state["token"] = Token()
        if x == -1:
            raise ValueError("not a digit")
        if x == -2:
            gate.wait()
        state["number"] = 10 * state.get("number", 0) + int(x)
        return {"y": state["number"]}

    return digits


async def spell(server, number, id=None):
    async with server.sequence("digits", id) as sequence:
        x = np.zeros((), np.int64)
        calls = []
        for x[...] in map(int, str(number)):
            calls.append(sequence.infer({"x": x}))
        return int((await asyncio.gather(*reversed(calls)))[0]["y"])


async def test_each_sequence_has_its_own_state_and_order():
    async with Server(models=[digits(max_sequences=2)], max_in_flight=2) as server:
        numbers = {None: 123456, 7: 654321, "7": 111, 2**64 - 1: 90807, "chat": 42}
        spelled = await asyncio.gather(*(spell(server, n, id) for id, n in numbers.items()))
        assert spelled == [*numbers.values()]
        assert await spell(server, 5, "chat") == 5
        assert Token.alive == 0


@pytest.mark.parametrize("leave", ["error", "cancel", "timeout", "end", "unused", "bad input"])
async def test_the_slot_and_state_are_freed_however_a_sequence_ends(leave):
    gate = threading.Event()

    async def use():
        async with server.sequence("digits") as sequence:
            if leave != "unused":
                await sequence.infer({"x": 1}, end=leave == "end")
            if leave in ("cancel", "timeout"):
                await sequence.infer({"x": -2}, timeout=0.01 if leave == "timeout" else None)
            if leave in ("error", "bad input"):
                await sequence.infer({"x": -1 if leave == "error" else "one"})

    async with Server(models=[digits(gate, max_sequences=1)]) as server:
        task = asyncio.create_task(use())
        if leave == "cancel":
            await asyncio.sleep(0.02)
            task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        gate.set()
        assert await spell(server, 987) == 987
        del task
        await eventually(lambda: gc.collect() >= 0 and Token.alive == 0)


async def test_a_sequence_cancelled_while_it_waits_for_a_slot_takes_none():
    async with Server(models=[digits(max_sequences=1)]) as server:
        async with server.sequence("digits") as first:
            await first.infer({"x": 1})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(spell(server, 22), 0.02)
        assert await spell(server, 33) == 33


@pytest.mark.parametrize("end", ["unload", "close"])
async def test_open_and_waiting_sequences_hold_up_no_unload_or_close(end):
    async with (
        Server(models=[digits(max_sequences=1)]) as server,
        server.sequence("digits") as first,
    ):
        await first.infer({"x": 1})
        waiting = asyncio.create_task(spell(server, 22), eager_start=True)
        await (server.unload("digits", timeout=0.01) if end == "unload" else server.aclose(0.01))
        assert asynctriton.live_objects()["models"] == 0
        with pytest.raises(
            TritonError, match="before the request finished|closed|no model|not found"
        ):
            await waiting


async def test_a_sequence_goes_on_after_an_error_but_not_after_a_cancel():
    gate = threading.Event()
    async with Server(models=[digits(gate)]) as server, server.sequence("digits") as sequence:
        await sequence.infer({"x": 1})
        with pytest.raises(InternalError, match="not a digit"):
            await sequence.infer({"x": -1})
        assert (await sequence.infer({"x": 2}))["y"] == 12
        with pytest.raises(TimeoutError):
            await sequence.infer({"x": -2}, timeout=0.01)
        gate.set()
        with pytest.raises(InvalidArgumentError, match="state is unknown"):
            await sequence.infer({"x": 3})


@pytest.mark.one_loop
async def test_a_slow_client_keeps_its_sequence():
    async with Server(models=[digits()]) as server, server.sequence("digits") as sequence:
        await sequence.infer({"x": 1})
        await asyncio.sleep(1.2)  # Longer than Triton's own idle timer.
        assert (await sequence.infer({"x": 2}))["y"] == 12


async def test_a_stateful_batch_is_never_run_twice():
    calls = []

    @model(**SCALARS, stateful=True, max_batch_size=2, max_queue_delay=0.3)
    def total(x):
        calls.append(x.tolist())
        for request in current_context().requests:
            request.state["seen"] = True
        raise ValueError

    async def once(x):
        async with server.sequence("total") as sequence:
            await sequence.infer({"x": x})

    async with Server(models=[total]) as server:
        outcomes = await asyncio.gather(once(1), once(2), return_exceptions=True)
    assert all(isinstance(each, InternalError) for each in outcomes)
    assert calls == [[1, 2]]


async def test_a_native_backend_frees_its_slot_too(server, repository):
    scheduler = "sequence_batching { oldest { max_candidate_sequences: 1 } }"
    write_model(repository, "native", probe_config(extra=scheduler))
    await server.load("native")
    for n in range(3):
        async with server.sequence("native") as sequence:
            assert (await sequence.infer({"x": [n]}, timeout=0.9))["x_out"] == n


async def test_misuse_is_named(serve):
    async with serve(models=[digits()]) as server:
        with pytest.raises(InvalidArgumentError, match="not stateful"):
            await server.sequence("echo").__aenter__()
        with pytest.raises(TritonError, match="server.sequence"):
            await server.infer("digits", {"x": 1})
        with pytest.raises(InvalidArgumentError, match="sequence id"):
            await spell(server, 1, id=0)
        async with server.sequence("digits", 5) as sequence:
            with pytest.raises(AlreadyExistsError):
                await spell(server, 1, id=5)
        with pytest.raises(InvalidArgumentError, match="has ended"):
            await sequence.infer({"x": 1})


@pytest.mark.one_loop
async def test_replacing_a_stateful_model_during_a_request_is_safe():
    """Triton crashes if it frees such a model before the instance's thread is back at its queue."""
    entered, gate = threading.Event(), threading.Event()

    class Lingering(dict):
        def __del__(self):
            time.sleep(0.1)  # After the response has gone, and with it the last request.

    def slow(x):
        entered.set()
        gate.wait()
        return Lingering(y=x)

    def make():
        return model(name="f", **SCALARS, stateful=True)(slow)

    async with Server(models=[make()]) as server:
        step = asynctriton.SequenceStep(1, start=True, end=True)
        request = asyncio.create_task(server.infer("f", {"x": 5}, sequence=step))
        await eventually(entered.is_set)
        await server.load(make())
        gate.set()
        assert (await request)["y"] == 5
        await eventually(lambda: asynctriton.live_objects()["models"] == 1)


async def test_an_abandoned_sequence_frees_its_slot_and_a_held_one_lasts():
    @model(
        inputs={"x": Spec("int64")}, outputs={"y": Spec("int64")}, stateful=True, max_sequences=2
    )
    def last(x):
        state = current_context().state
        before, state["x"] = state.get("x", 0), int(x)
        return {"y": before}

    async with (
        Server(models=[last], sequence_timeout=0.05) as server,
        server.sequence("last") as held,
    ):
        await held.infer({"x": 5})
        for client in "first", "second":  # The second needs the first one's slot.
            await server.infer(
                "last", {"x": 1}, sequence=SequenceStep(client, start=True), timeout=5
            )
        with pytest.raises(InvalidArgumentError, match="START flag"):
            await server.infer("last", {"x": 1}, sequence=SequenceStep("first"))
        assert (await held.infer({"x": 1}))["y"] == 5


@pytest.mark.one_loop
async def test_finished_sequences_leave_no_memory_in_triton():
    """It would keep about 85 bytes for each id."""

    @model(**SCALARS, stateful=True)
    def own_id(x):
        return {"y": current_context().requests[0].sequence_id}

    async def run_many(ids):
        for each in ids:
            async with server.sequence("own_id", each) as sequence:
                assert (await sequence.infer({"x": 1}))["y"] == each

    async with Server(models=[own_id]) as server:
        await run_many(range(1, 500))
        before = allocated_bytes()
        await run_many(range(500, 4500))
        assert allocated_bytes() - before < 4000 * 30


@pytest.mark.parametrize("end", [False, True])
async def test_a_request_that_triton_refuses_leaves_its_sequence_as_it_was(end):
    @model(**SCALARS, stateful=True, max_batch_size=4)
    def counting(x):
        [request] = current_context().requests
        request.state["calls"] = request.state.get("calls", 0) + 1
        return {"y": [request.state["calls"]]}

    async def step(id, rows=1, **flags):
        response = await server.infer(
            "counting", {"x": [0] * rows}, sequence=SequenceStep(id, **flags)
        )
        return response["y"].item()

    async with Server(models=[counting]) as server:
        assert await step("mine", start=True) == 1
        with pytest.raises(InvalidArgumentError, match="batch-size 1"):
            await step("mine", rows=2, end=end)
        assert await step("other", start=True, end=True) == 1
        assert await step("mine") == 2


@pytest.mark.parametrize("batch", [0, 2])
async def test_state_is_freed_when_a_queued_request_is_cancelled(batch):
    gate, running, kept = threading.Event(), threading.Event(), []

    @model(**SCALARS, stateful=True, max_batch_size=batch)
    def keeping(x):
        for request in current_context().requests:
            kept.append(weakref.ref(request.state.setdefault("big", np.zeros(1))))
        if x.all():
            running.set()
            gate.wait()
        return {"y": x}

    async def impatient(started):
        async with server.sequence("keeping") as sequence:
            await sequence.infer({"x": 0})
            await started.wait()
            await eventually(running.is_set)
            with pytest.raises(TimeoutError):
                await sequence.infer({"x": 0}, timeout=0.02)
            await started.wait()
            await asyncio.sleep(0.05)  # Triton meets the cancel before it meets the end.

    async with Server(models=[keeping]) as server, server.sequence("keeping") as slow:
        async with asyncio.TaskGroup() as group:
            barrier = asyncio.Barrier(9)
            for _ in range(8):
                group.create_task(impatient(barrier))
            await barrier.wait()
            group.create_task(slow.infer({"x": 1}))
            await barrier.wait()
            gate.set()
        await eventually(lambda: sum(each() is not None for each in kept) == 1, 2)
