import asyncio

import numpy as np
import pytest
from support import probe_config, write_model

from asynctriton import InternalError, Server, Spec, current_context, ensemble, model

GRID = Spec("int32", (-1, -1))
X = {"x": np.arange(6, dtype=np.int32).reshape(2, 3)}


def cached(function, name="f", **options):
    return model(name=name, inputs={"x": GRID}, outputs={"y": GRID, "z": GRID}, **options)(function)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def f(calls):
    def f(x):
        calls.append(x.shape)
        return {"y": x.T + current_context().parameters.get("add", 0), "z": x}

    return cached(f, cache=True)


async def test_a_repeated_request_is_answered_from_the_cache(f, calls):
    async with Server(models=[f], response_cache=1 << 20) as server:
        for turn in range(3):
            response = await server.infer("f", X, request_id=str(turn))
            assert (response["y"].tolist(), response.id) == (X["x"].T.tolist(), str(turn))
            response["y"][:] = 0
    assert len(calls) == 1


async def test_shapes_parameters_and_chosen_outputs_are_part_of_the_key(f, calls):
    async with Server(models=[f], response_cache=1 << 20) as server:
        for _ in range(2):
            assert list(await server.infer("f", X, outputs=["z"])) == ["z"]
            assert (await server.infer("f", X))["y"].shape == (3, 2)
            assert (await server.infer("f", {"x": X["x"].reshape(3, 2)}))["y"].shape == (2, 3)
            assert (await server.infer("f", X, parameters={"add": 5}))["y"][0, 0] == 5
    assert len(calls) == 4


async def test_a_failure_is_not_replayed(calls):
    def flaky(x):
        calls.append(x.shape)
        return {"y": x, "z": x} if len(calls) > 1 else None

    async with Server(models=[cached(flaky, cache=True)], response_cache=1 << 20) as server:
        with pytest.raises(InternalError):
            await server.infer("f", X)
        for _ in range(2):
            assert (await server.infer("f", X))["y"].shape == (2, 3)
    assert len(calls) == 2


async def test_a_reload_forgets_the_old_answers_also_of_an_ensemble(calls):
    def plus(amount):
        return cached(lambda x: calls.append(amount) or {"y": x + amount, "z": x}, cache=True)

    both = ensemble("both", [plus(1)], inputs={"x": GRID}, outputs={"y": GRID}, cache=True)
    async with Server(response_cache=1 << 20) as server:
        for amount in 1, 2:
            await server.load(plus(amount))
            await server.load(both)
            for name in "f", "both", "f", "both":
                assert (await server.infer(name, X))["y"][0, 0] == amount
    assert calls == [1, 1, 2, 2]


async def test_a_native_models_parameters_are_never_lost(serve, repository, probe):
    write_model(repository, "echo", probe_config(extra="response_cache { enable: true }"))
    async with serve(response_cache=1 << 20) as server:
        for _ in range(2):
            assert (await server.infer("echo", {"x": [1]}))["x_out"] == 1
            assert (await server.infer("echo", {"x": [1]}, parameters={"p": 1})).parameters == {
                "p": 1
            }
    assert probe.requests == 3


async def test_a_small_cache_under_concurrent_batches_stays_right():
    tensors = {"inputs": {"x": Spec("int32", (-1,))}, "outputs": {"y": Spec("int32", (-1,))}}
    square = model(name="f", **tensors, max_batch_size=8, cache=True)(lambda x: {"y": x * x})
    sent = [np.full((1, n % 5 * 400 + 1), n % 7, np.int32) for n in range(100)]
    async with Server(models=[square], response_cache=5000) as server:
        for _ in range(3):
            responses = await asyncio.gather(*(server.infer("f", {"x": x}) for x in sent))
            for x, response in zip(sent, responses, strict=True):
                np.testing.assert_array_equal(response["y"], x * x, strict=True)
