import asyncio
import pickle
import threading
import traceback

import numpy as np
import pytest
from support import eventually

from asynctriton import (
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    Server,
    Spec,
    TritonError,
    UnavailableError,
    current_context,
    model,
)

ROWS = {"inputs": {"x": Spec("int32", (-1,))}, "outputs": {"y": Spec("int32", (-1,))}}
SCALARS = {"inputs": {"x": Spec("int32")}, "outputs": {"y": Spec("int32")}}


@model(**ROWS, max_batch_size=32)
def double(x):
    """Twice x."""
    return {"y": 2 * x}


@pytest.fixture(params=["plain", "async"])
def flavour(request):
    """Makes a model named `f` of a plain function, or of its async twin."""

    def make(function, **options):
        async def twin(**inputs):
            return function(**inputs)

        return model(name="f", **options)(twin if request.param == "async" else function)

    return make


async def ask_together(server, requests, **keywords):
    calls = [server.infer("f", {"x": x}, **keywords) for x in requests]
    return await asyncio.gather(*calls, return_exceptions=True)


def test_a_model_stays_callable_and_pickles_by_name():
    assert (double.name, double.__doc__, double(np.int32(2))) == ("double", "Twice x.", {"y": 4})
    assert pickle.loads(pickle.dumps(double)) is double


async def test_requests_are_batched_by_shape_and_answered_exactly(flavour):
    shapes = []

    def f(x):
        shapes.append(x.shape)
        return {"y": 2 * x}

    requests = [np.full((1 + n % 2, 1 + n % 3), n, np.int32) for n in range(12)]
    async with Server(models=[flavour(f, **ROWS, max_batch_size=18, max_queue_delay=60)]) as server:
        for sent, got in zip(requests, await ask_together(server, requests), strict=True):
            np.testing.assert_array_equal(got["y"], 2 * sent, strict=True)
    assert sorted(shapes) == [(6, 1), (6, 2), (6, 3)]


async def test_only_requests_with_identical_parameters_share_a_call(flavour):
    def f(x):
        context = current_context()
        for request in context.requests:
            request.response_parameters["row"] = f"{request.id}={x[request.rows][0]}"
        context.set_response_parameters(saw=repr(context.parameters["p"]), rows=len(x))
        return {"y": x}

    values = [1, 1.0, True, 1]
    async with Server(models=[flavour(f, **SCALARS, max_batch_size=4, max_queue_delay=60)]) as s:
        responses = await asyncio.gather(
            *(
                s.infer("f", {"x": [n]}, parameters={"p": p}, request_id=f"r{n}")
                for n, p in enumerate(values)
            )
        )
    assert [each.parameters for each in responses] == [
        {"row": f"r{n}={n}", "saw": repr(p), "rows": 2 if type(p) is int else 1}
        for n, p in enumerate(values)
    ]


async def test_scalars_and_text_take_their_natural_forms():
    @model(
        inputs={"text": Spec(str), "raw": Spec(bytes), "extra": Spec("int8", optional=True)},
        outputs={"kinds": Spec(str)},
        max_batch_size=4,
        max_queue_delay=60,
    )
    def batch(text, raw, extra):
        return {"kinds": [f"{a!r} {b!r} {extra}" for a, b in zip(text, raw, strict=True)]}

    @model(inputs={"text": Spec(str)}, outputs={"n": Spec("int64")})
    def single(text):
        return {"n": len(text.split())}

    async with Server(models=[batch, single]) as server:
        first, second, bad = await asyncio.gather(
            server.infer("batch", {"text": ["é", b"b"], "raw": [["c"], ["d"]]}),
            server.infer("batch", {"text": "e", "raw": b"\xff"}),
            server.infer("batch", {"text": b"\xff", "raw": ""}),
            return_exceptions=True,
        )
        assert first["kinds"].tolist() == ["'é' b'c' None".encode(), b"'b' b'd' None"]
        assert second.text("kinds") == "'e' b'\\xff' None"
        assert isinstance(bad, InvalidArgumentError) and "expected UTF-8" in str(bad)
        for text in "a b", ["a b"]:
            counted = (await server.infer("single", {"text": text}))["n"]
            assert (counted.shape, counted) == ((), 2)


@pytest.mark.parametrize(
    "error", [ValueError("no 5\0"), SystemExit(5), KeyboardInterrupt(5), asyncio.CancelledError(5)]
)
async def test_one_bad_request_fails_alone_with_its_traceback(flavour, error):
    def picky(x):
        has_five = 5 in x
        x *= 2  # The second try must not see this.
        if has_five:
            raise type(error)(*error.args)
        return {"y": x}

    async with Server(
        models=[flavour(picky, **SCALARS, max_batch_size=8, max_queue_delay=60)]
    ) as s:
        outcomes = await ask_together(s, range(8))
    failure = outcomes.pop(5)
    assert [each["y"][0] for each in outcomes] == [0, 2, 4, 6, 8, 12, 14]
    assert isinstance(failure, InternalError) and type(failure.__cause__) is type(error)
    assert "model 'f' raised" in str(failure) and "5" in str(failure)
    assert "in picky" in "".join(traceback.format_exception(failure.__cause__))


async def test_a_model_can_choose_the_error_class(flavour):
    def f(x):
        raise InvalidArgumentError("x is too odd")

    async with Server(models=[flavour(f, **SCALARS)]) as server:
        with pytest.raises(InvalidArgumentError, match="model 'f': x is too odd"):
            await server.infer("f", {"x": 1})


@pytest.mark.parametrize(
    ("returned", "says"),
    [
        (None, "expected a mapping .* got NoneType"),
        ({}, "'y' .* is required"),
        ({"Y": [[1]]}, "did you mean 'y'"),
        ({"y": np.ones((1, 1))}, "expected int32, got an array of float64"),
        ({"y": [1]}, "expected shape"),
        ({"y": [[1], [2]]}, "expected 1 rows, as in the inputs, got 2"),
    ],
)
async def test_a_wrong_return_value_is_the_models_error(flavour, returned, says):
    async with Server(models=[flavour(lambda x: returned, **ROWS, max_batch_size=2)]) as server:
        with pytest.raises(InternalError, match=says):
            await server.infer("f", {"x": [[1]]})


async def test_a_model_may_keep_and_change_inputs_and_reuse_outputs(flavour):
    kept, buffer = [], np.zeros(500, np.int32)

    def f(x):
        kept.append(x)
        x += 1
        buffer[:] = x
        return {"y": buffer}

    sent = [np.full(500, n, np.int32) for n in range(20)]
    async with Server(models=[flavour(f, **ROWS)]) as server:
        responses = await ask_together(server, sent)
    for n in range(20):
        assert {*sent[n]} == {n} and {*responses[n]["y"]} == {*kept[n]} == {n + 1}


async def test_a_cancelled_request_that_is_still_queued_never_runs():
    seen, gate = [], threading.Event()

    @model(**SCALARS)
    def f(x):
        seen.append(int(x))
        gate.wait()
        seen.append(current_context().cancelled)
        return {"y": x}

    async with Server(models=[f]) as server:
        tasks = [asyncio.create_task(server.infer("f", {"x": n})) for n in (10, 11, 12)]
        await eventually(lambda: seen)
        tasks[0].cancel()
        tasks[1].cancel()
        await asyncio.wait(tasks[:2])
        gate.set()
        await tasks[2]
    assert seen == [10, True, 12, False]


async def test_async_functions_run_concurrently_on_the_loop_and_are_cancelled():
    loops, cleaned, barrier = set(), [], asyncio.Barrier(5)

    @model(**SCALARS)
    async def f(x):
        loops.add(asyncio.get_running_loop())
        try:
            await barrier.wait()
        finally:
            cleaned.append(int(x))
        return {"y": x}

    async with Server(models=[f]) as server:
        assert [each["y"] for each in await ask_together(server, range(5))] == [*range(5)]
        task = asyncio.create_task(server.infer("f", {"x": 99}))
        await eventually(lambda: barrier.n_waiting)
        task.cancel()
        await eventually(lambda: 99 in cleaned)
    assert loops == {asyncio.get_running_loop()}


def test_an_async_model_outlives_the_loop_that_loaded_it():
    @model(**SCALARS)
    async def f(x):
        return {"y": x}

    asyncio.run((server := Server(models=[f])).start())
    assert asyncio.run(server.infer("f", {"x": 3}))["y"] == 3
    asyncio.run(server.aclose())


async def test_a_class_gets_one_object_per_instance_with_warm_up_and_tear_down():
    events, barrier = [], threading.Barrier(3)

    @model(**SCALARS, instances=3, warmup=2)
    class Scorer:
        def __init__(self):
            self.calls = 0

        def __call__(self, x):
            self.calls += 1
            if x:
                barrier.wait(10)
            return {"y": self.calls}

        async def close(self):
            events.append(self.calls)

    async with Server(models=[Scorer]) as server:
        responses = await asyncio.gather(*(server.infer("Scorer", {"x": 1}) for _ in range(3)))
        assert [each["y"] for each in responses] == [3, 3, 3]
        await server.unload("Scorer")
        assert events == [3, 3, 3]


async def test_a_failed_set_up_raises_with_its_cause():
    @model(**SCALARS)
    class Heavy:
        def __init__(self):
            raise FileNotFoundError("weights.bin")

        def __call__(self, x): ...

    async with Server() as server:
        with pytest.raises(TritonError, match=r"weights\.bin") as caught:
            await server.load(Heavy)
        assert isinstance(caught.value.__cause__, FileNotFoundError)
        with pytest.raises(TritonError, match=r"can't be called with its inputs \['x'\]"):
            await server.load(model(name="f", **SCALARS)(lambda z: z))
        with pytest.raises(TritonError, match="no_such_field"):
            await server.load(model(name="f", **SCALARS, config={"no_such_field": 1})(lambda x: x))
        with pytest.raises(NotFoundError):
            await server.load("Heavy")


async def test_loading_a_name_again_replaces_the_model_and_fails_no_request(serve):
    def constant(value):
        return model(name="echo", **SCALARS, max_batch_size=8)(lambda x: {"y": x * 0 + value})

    async def ask():
        seen = [0]
        while seen[-1] < 9:
            seen.append((await server.infer("echo", {"x": 1}))["y"][0])
        assert seen == sorted(seen)

    async with serve(models=[constant(0)]) as server:
        askers = asyncio.gather(*(ask() for _ in range(4)))
        for value in range(1, 10):
            await server.load(constant(value))
        await askers
        await server.load("echo")  # The repository's own, which the models above stood in for.
        assert (await server.infer("echo", {"x": [1.0]}))["x_out"] == 1


async def test_a_full_queue_refuses_requests():
    gate = threading.Event()

    @model(**SCALARS, max_queue_size=2)
    def f(x):
        gate.wait()
        return {"y": x}

    async with Server(models=[f]) as server:
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, gate.set)
        outcomes = await ask_together(server, range(30))
    refused = [each for each in outcomes if isinstance(each, UnavailableError)]
    assert 20 < len(refused) < 29 and "queue size" in str(refused[0])
