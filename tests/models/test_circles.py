"""Models that call each other in a circle get an error where they would otherwise hang."""

import asyncio
import threading

import pytest
from worker_models import circling

from asynctriton import InvalidArgumentError, Server, Spec, current_context, ensemble, model

TENSORS = {"inputs": {"x": Spec("int64")}, "outputs": {"y": Spec("int64")}}


def calling(name, callee, before=lambda: None, **options):
    """Counts down by calling another model, until `x` is 0."""

    def function(x):
        if x == 0:
            return {"y": 0}
        before()
        return {"y": current_context().infer(callee, {"x": x - 1})["y"] + 1}

    return model(name=name, **TENSORS, **options)(function)


@model(**TENSORS)
async def relay(x):
    return await current_context().async_infer("a", {"x": x})


@model(**TENSORS)
def spinning(x):
    yield from current_context().stream("spinning", {"x": x})


@pytest.mark.parametrize(
    "models",
    [
        [calling("a", "a")],
        [calling("a", "b"), calling("b", "a")],
        [calling("a", "b"), calling("b", "c"), calling("c", "a", instances=2)],
        [calling("a", "b"), calling("b", "a", instances=3)],
        [calling("a", "relay"), relay],
        [a := calling("a", "whole"), ensemble("whole", [a], **TENSORS)],
        [calling("a", "whole"), ensemble("whole", [calling("b", "a")], **TENSORS)],
        [spinning],
        [calling("back", "circling"), circling],
    ],
    ids=lambda models: "-".join(each.name for each in models),
)
async def test_a_circle_with_no_free_instance_is_refused(models):
    async with Server(models=models) as server:
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match="would wait for itself"):
                await server.infer(models[0].name, {"x": 9}, timeout=20)


async def test_a_circle_runs_as_deep_as_there_are_instances():
    async with Server(models=[calling("a", "a", instances=3)]) as server:
        assert (await server.infer("a", {"x": 2}))["y"] == 2
        with pytest.raises(InvalidArgumentError, match="would wait for itself"):
            await server.infer("a", {"x": 3})


async def test_of_two_requests_that_cross_one_is_answered():
    both_running = threading.Barrier(2)
    models = calling("a", "b", both_running.wait), calling("b", "a", both_running.wait)
    async with Server(models=models) as server:
        asking = (server.infer(name, {"x": 1}, timeout=20) for name in "ab")
        outcomes = await asyncio.gather(*asking, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["InvalidArgumentError", "Response"]


async def test_many_callers_of_a_chain_are_never_taken_for_a_circle():
    chain = calling("a", "b", instances=2), calling("b", "c"), calling("c", "nothing")
    async with Server(models=[relay, *chain]) as server:
        responses = await asyncio.gather(*(server.infer("relay", {"x": 2}) for _ in range(200)))
    assert all(each["y"] == 2 for each in responses)
