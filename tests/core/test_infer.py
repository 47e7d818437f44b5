import array
import asyncio
import inspect
import pickle
import threading
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support import probe_config, write_model

import asynctriton
from asynctriton import InternalError, Server, Spec, TritonError, UnavailableError, model

TYPES = {
    "BOOL": bool,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
    "BF16": ml_dtypes.bfloat16,
}
X = {"x": np.arange(4, dtype=np.float32)}


@pytest.fixture
def add(server, repository):
    async def add(name, **config):
        write_model(repository, name, probe_config(**config))
        await server.load(name)

    return add


async def test_every_numeric_type_comes_back_exactly(server, add):
    await add("all", **{name: (name, [-1, 2]) for name in TYPES})
    inputs = {name: np.arange(600).reshape(-1, 2).astype(kind) for name, kind in TYPES.items()}
    response = await server.infer("all", inputs)
    for name, sent in inputs.items():
        np.testing.assert_array_equal(response[f"{name}_out"], sent, strict=True)


@pytest.mark.parametrize(
    "texts",
    [
        ["a", "", "Grüße 你好"],
        (b"a", b"", "Grüße 你好".encode()),
        np.array(["a", "", "Grüße 你好"]),
        np.array(["a", "", "Grüße 你好"], np.dtypes.StringDType()),
        np.array([b"a", b"", "Grüße 你好".encode()]),
        np.array(["a", 0, b"", 0, "Grüße 你好"], object)[::2],
    ],
)
async def test_strings_are_taken_in_any_container(server, add, texts):
    await add("text", s=("STRING", [-1]))
    response = await server.infer("text", {"s": texts})
    assert response["s_out"].dtype == object
    assert response["s_out"].tolist() == [b"a", b"", "Grüße 你好".encode()]
    assert response.texts("s_out") == ["a", "", "Grüße 你好"]
    with pytest.raises(ValueError, match="holds 3 strings"):
        response.text("s_out")


async def test_nuls_in_strings_survive(server, add):
    await add("text", s=("STRING", [-1]))
    assert (await server.infer("text", {"s": [b"\0a\0", "b\0"]}))["s_out"].tolist() == [
        b"\0a\0",
        b"b\0",
    ]
    assert (await server.infer("text", {"s": "one\0"})).text("s_out") == "one\0"


def test_any_layout_comes_back_exactly(serve, repository):
    write_model(repository, "cube", probe_config(x=("INT32", [-1, -1, -1])))
    shapes = npst.array_shapes(min_dims=3, max_dims=3, min_side=0, max_side=9)

    @given(
        npst.arrays(st.sampled_from(["<i4", ">i4"]), shapes), st.permutations([0, 1, 2]), st.data()
    )
    def check(cube, axes, data):
        sent = cube.transpose(axes)
        sent = sent[tuple(data.draw(st.slices(length)) for length in sent.shape)]
        got = runner.run(server.infer("cube", {"x": sent}))["x_out"]
        np.testing.assert_array_equal(got, sent.astype(np.int32), strict=True)

    with asyncio.Runner() as runner:
        runner.run((server := serve()).start())
        try:
            check()
        finally:
            runner.run(server.aclose())


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, lambda a: a.view(np.memmap)])
async def test_contiguous_inputs_are_read_in_place(server, wrap):
    sent = np.arange(1000, dtype=np.float32)
    response = await server.infer("echo", {"x": wrap(sent)}, parameters={"mode": "address"})
    assert response.parameters["x"] == sent.ctypes.data


@pytest.mark.parametrize(
    "value",
    [
        [1, 2],
        (1.0, 2),
        range(1, 3),
        array.array("f", [1, 2]),
        np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.float32, offset=1),
        np.ma.array(np.float32([1, 2])),
    ],
)
async def test_array_likes_are_taken(server, value):
    assert (await server.infer("echo", {"x": value}))["x_out"].tolist() == [1, 2]


async def test_a_scalar_fills_a_tensor_of_one_element(server, add):
    await add("one", batch=4, x=("INT64", [1, -1]))
    assert (await server.infer("one", {"x": 7}))["x_out"].tolist() == [[[7]]]


async def test_empty_tensors_keep_their_shape(server, add):
    await add("empty", x=("FP32", [-1, 3]), s=("STRING", [-1]))
    response = await server.infer("empty", {"x": np.empty((0, 3), np.float32), "s": []})
    assert (response["x_out"].shape, response["s_out"].shape) == ((0, 3), (0,))


async def test_optional_inputs_and_chosen_outputs(server, add):
    await add("pair", optional=True, a=("FP32", [1]), b=("FP32", [1]))
    assert list(await server.infer("pair", {"b": 1})) == ["b_out"]
    assert list(await server.infer("pair", {"a": None, "b": 1})) == ["b_out"]
    assert list(await server.infer("pair", {"a": 1, "b": 1}, outputs=["a_out"])) == ["a_out"]


async def test_parameters_keep_their_types_both_ways(server):
    sent = {"s": "é", "big": 2**63 - 1, "small": -(2**63), "flag": True, "ratio": 0.1, "one": 1.0}
    got = (await server.infer("echo", X, parameters=sent | {"n": np.int8(3)})).parameters
    assert sorted(map(repr, got.items())) == sorted(map(repr, (sent | {"n": 3}).items()))


async def test_version_and_id_are_chosen_and_reported(server, repository):
    config = probe_config(extra="version_policy { all {} }")
    write_model(repository, "many", config, versions=(1, 3))
    await server.load("many")
    latest = await server.infer("many", X)
    first = await server.infer("many", X, version=1, request_id="r-1")
    assert (latest.model, latest.version, latest.id) == ("many", 3, "")
    assert (first.version, first.id) == (1, "r-1")


async def test_a_response_is_a_mapping_that_pickles(server):
    response = await server.infer("echo", X, parameters={"p": 1})
    assert isinstance(response, Mapping)
    assert dict(response).keys() == {"x_out"} and len(response) == 1 and "x_out" in response
    assert repr(response) == "<Response of 'echo' version 1: x_out: float32[4]>"
    copy = pickle.loads(pickle.dumps(response))
    assert (copy["x_out"].tolist(), copy.parameters) == ([0, 1, 2, 3], {"p": 1})
    with pytest.raises(KeyError, match="did you mean 'x_out'"):
        response["xout"]


async def test_infer_is_a_true_coroutine(server):
    coroutine = server.infer("echo", X)
    assert inspect.iscoroutine(coroutine)
    assert (await asyncio.create_task(coroutine, eager_start=True))["x_out"][3] == 3


async def test_concurrent_callers_get_their_own_answers(server):
    responses = await asyncio.gather(*(server.infer("echo", {"x": [n]}) for n in range(3000)))
    assert [each["x_out"][0] for each in responses] == list(range(3000))


async def test_release_may_come_before_the_response(server):
    response = await server.infer("echo", X, parameters={"mode": "release_first", "count": 20})
    assert response["x_out"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("code", asynctriton.ErrorCode)
async def test_each_error_code_has_its_own_class(server, code):
    with pytest.raises(TritonError, match="told to fail") as caught:
        await server.infer("echo", X, parameters={"mode": "error", "count": code})
    assert caught.value.code == code
    assert type(caught.value) is not TritonError


@pytest.mark.parametrize(
    "mode", ["short_output", "no_buffer", "negative_shape", "overflowing_shape"]
)
async def test_an_output_that_does_not_fill_its_shape_is_an_error(server, add, mode):
    await add("text", x=("STRING", [-1]))
    for name, inputs in ("echo", X), ("text", {"x": ["abc", "de"]}):
        with pytest.raises(InternalError, match=r"output 'x_out' .* don't fill its shape"):
            await server.infer(name, inputs, parameters={"mode": mode})


async def test_an_output_too_large_for_memory_fails_its_request_alone(server):
    with pytest.raises(UnavailableError, match=f"needs {2**60} bytes"):
        await server.infer("echo", X, parameters={"mode": "huge_output"})
    assert await server.infer("echo", X)


async def test_priority_decides_who_runs_first():
    order, gate = [], threading.Event()

    @model(inputs={"n": Spec("int32")}, outputs={"n": Spec("int32")}, priority_levels=2)
    def slow(n):
        order.append(int(n))
        gate.wait()
        return {"n": n}

    async with Server(models=[slow]) as server:
        calls = [server.infer("slow", {"n": n}, priority=1 if n == 19 else None) for n in range(20)]
        tasks = [asyncio.create_task(call, eager_start=True) for call in calls]
        gate.set()
        await asyncio.gather(*tasks)
    assert order.index(19) < 8  # Triton had already prepared a few batches.
