"""Ensembles, and models that call other models."""

import asyncio
import platform
import threading
import weakref

import numpy as np
import pytest
from support import eventually, probe_config, write_model

import asynctriton
from asynctriton import (
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    Server,
    Spec,
    Step,
    TritonError,
    current_context,
    ensemble,
    model,
)

N = Spec("float32", (-1,))


def stage(name, function, source="x", target="y", **options):
    return model(name=name, inputs={source: N}, outputs={target: N}, **options)(function)


def plus(amount, name="plus"):
    return stage(name, lambda x: {"y": x + amount})


def chain(first, second):
    steps = [Step(first, outputs={"y": "middle"}), Step(second, inputs={"x": "middle"})]
    return ensemble("chain", steps, inputs={"x": N}, outputs={"y": N})


async def test_an_ensemble_in_a_repository_joins_native_and_python_steps(serve, repository):
    write_model(
        repository,
        "both",
        """
        platform: "ensemble"
        input { name: "in" data_type: TYPE_FP32 dims: -1 }
        output { name: "out" data_type: TYPE_FP32 dims: -1 }
        ensemble_scheduling { step [
          { model_name: "echo" model_version: -1
            input_map { key: "x" value: "in" } output_map { key: "x_out" value: "mid" } },
          { model_name: "plus" model_version: -1
            input_map { key: "x" value: "mid" } output_map { key: "y" value: "out" } }
        ] }
        """,
    )
    async with serve(models=[plus(1)]) as server:
        assert (await server.infer("both", {"in": [1, 2]}))["out"].tolist() == [2, 3]
        assert (await server.infer("both", {"in": [1]})).parameters == {}
        assert (await server.infer("both", {"in": []}))["out"].shape == (0,)


async def test_an_ensemble_follows_its_steps_through_reload_and_unload():
    first, second = plus(1), plus(10, "more")
    async with Server(models=[chain(first, second), first, second]) as server:
        assert (await server.infer("chain", {"x": [0]}))["y"] == 11
        await server.load(plus(2))
        assert (await server.infer("chain", {"x": [0]}))["y"] == 12
        await server.unload("plus")
        with pytest.raises(NotFoundError):
            await server.infer("chain", {"x": [0]})
        await server.load("plus")
        assert (await server.infer("chain", {"x": [0]}))["y"] == 12


async def test_an_ensemble_loads_the_steps_that_it_was_given():
    async with Server(models=[chain(plus(1), plus(10, "more"))]) as server:
        assert (await server.infer("chain", {"x": [0]}))["y"] == 11


async def test_a_step_that_raises_is_named_and_later_steps_do_not_run():
    later = []
    steps = stage("fragile", lambda x: 1 / 0), stage("later", lambda x: later.append(x))
    async with Server(models=[*steps, chain(*steps)]) as server:
        with pytest.raises(
            InternalError, match="'chain', model 'fragile' raised ZeroDiv"
        ) as caught:
            await server.infer("chain", {"x": [0]})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not later


async def test_a_cancel_reaches_a_streaming_step():
    closed = []

    def endless(x):
        try:
            while True:
                yield {"y": x}
        finally:
            closed.append(True)

    steps = plus(1), stage("endless", endless)
    async with Server(models=[*steps, chain(*steps)]) as server:
        async for response in server.stream("chain", {"x": [1]}):
            assert response["y"] == 2
            break
        await eventually(lambda: closed)


async def test_a_branch_that_fails_beside_a_running_one_leaks_nothing():
    """Triton never releases such a request."""
    gate = threading.Event()
    steps = [
        stage("fragile", lambda x: 1 / 0, target="a"),
        stage("slow", lambda x: gate.wait() and {"b": x}, target="b"),
    ]
    fork = ensemble("fork", steps, inputs={"x": N}, outputs={"a": N, "b": N})
    async with Server(models=[*steps, fork]) as server:
        watcher = weakref.ref(sent := np.ones(3, np.float32))
        try:
            await server.infer("fork", {"x": sent})
        except InternalError as error:
            assert "fragile" in str(error)
        del sent
        gate.set()
        await eventually(lambda: asynctriton.live_objects()["requests"] == 0)
        assert watcher() is None


async def test_models_call_models_without_waiting_for_admission():
    def counting(x):
        for value in x:
            yield {"y": [value]}

    def plain(x):
        context = current_context()
        items = [each["y"][0] for each in context.stream("counting", {"x": x})]
        return context.infer("plus", {"x": items})

    async def recursive(x):
        if x[0] >= 3:
            return await current_context().async_infer("plain", {"x": x})
        return await server.infer("recursive", {"x": x + 1})

    functions = [stage(each.__name__, each) for each in (counting, plain, recursive)]
    async with Server(models=[plus(100), *functions], max_in_flight=1) as server:
        responses = await asyncio.gather(
            *(server.infer("recursive", {"x": [0, n]}) for n in (1, 2))
        )
    assert [each["y"].tolist() for each in responses] == [[103, 104], [103, 105]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only that core is mended")
@pytest.mark.parametrize("name", ["fork", "outer"])
@pytest.mark.parametrize("other", ["python", "native", "full"])
async def test_a_failing_native_branch_leaks_nothing_and_pins_no_model(serve, name, other):
    """The other branch ends before the failure, after it, or is never scheduled."""
    plain = stage("python", lambda x: {"x_out": x}, target="x_out")
    full = stage("full", plain.function, target="x_out", max_queue_size=1)
    steps = [
        Step(model, inputs={"x": "x"}, outputs={"x_out": tensor})
        for model, tensor in (("echo", "a"), ("echo" if other == "native" else other, "b"))
    ]
    tensors = {"inputs": {"x": N}, "outputs": {"a": N, "b": N}}
    fork = ensemble("fork", steps, **tensors)
    failing = {"parameters": {"mode": "error", "count": 1}, "timeout": 20}
    async with serve(models=[plain, full, fork, ensemble("outer", [fork], **tensors)]) as server:
        for crowd in 1, 10:
            for _ in range(100):
                asking = (server.infer(name, {"x": [1]}, **failing) for _ in range(crowd))
                errors = await asyncio.gather(*asking, return_exceptions=True)
                assert all(isinstance(error, TritonError) for error in errors)
        await eventually(lambda: asynctriton.live_objects()["requests"] == 0)
        assert (await server.infer(name, {"x": [2]}))["a"] == 2


async def test_a_branch_that_is_refused_before_the_next_is_scheduled_crashes_nothing(
    serve, repository
):
    write_model(repository, "stateful", probe_config(extra="sequence_batching {}"))
    first, second = (Step("stateful", inputs={"x": "x"}, outputs={"x_out": each}) for each in "ab")
    fork = ensemble("fork", [first, second], inputs={"x": N}, outputs={"a": N, "b": N})
    async with serve(models=[fork]) as server:
        with pytest.raises(InvalidArgumentError, match="correlation ID"):
            await server.infer("fork", {"x": [1]})
        await eventually(lambda: asynctriton.live_objects()["requests"] == 0)


async def test_a_failing_native_step_ends_an_endless_stream_before_it(serve):
    closed = []

    def endless(x):
        try:
            while True:
                yield {"mid": x}
        finally:
            closed.append(True)

    steps = (
        stage("endless", endless, target="mid"),
        Step("echo", inputs={"x": "mid"}, outputs={"x_out": "y"}),
    )
    async with serve(
        models=[ensemble("chain", steps, inputs={"x": N}, outputs={"y": N})]
    ) as server:
        with pytest.raises(InternalError, match="told to fail"):
            await anext(
                server.stream("chain", {"x": [1]}, parameters={"mode": "error", "count": 1})
            )
        await eventually(lambda: closed)
