import asyncio
import ctypes

import numpy as np
import pytest
from gpu_arrays import LONG, GpuArray, Stream, address_of, call, current, read
from numpy.testing import assert_array_equal
from support import eventually

from asynctriton import (
    InternalError,
    InvalidArgumentError,
    Server,
    Spec,
    Tensor,
    UnavailableError,
    current_context,
    model,
)

X = np.arange(1000, dtype=np.float32)
MIXED = {"x": X, "n": [1, 2, 3], "s": ["a", "bc"]}
HOST, PINNED, GPU = 0, 1, 2  # Triton's memory types.


def is_pinned(array):
    from cuda.bindings.driver import CUpointer_attribute as Attribute

    with current():
        kinds = call(
            "cuPointerGetAttributes",
            1,
            [Attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE],
            array.ctypes.data,
        )
    return kinds[0] == 1


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
@pytest.mark.parametrize("length", [0, 1, 64, 100_000])
async def test_an_output_arrives_on_the_gpu_whatever_the_backend_prefers(server, name, length):
    x = np.arange(length, dtype=np.float32)
    y = (await server.infer(name, {"x": x}, device="cuda"))["x_out"]
    assert type(y) is Tensor
    assert (y.device, y.shape, y.dtype, y.nbytes) == ("cuda:0", x.shape, x.dtype, x.nbytes)
    assert_array_equal(read(y), x)


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
@pytest.mark.parametrize("device", ["cpu", "pinned"])
@pytest.mark.parametrize("length", [2, 1000])
async def test_a_host_output_is_a_numpy_array_in_that_kind_of_memory(server, name, device, length):
    y = (await server.infer(name, {"x": X[:length]}, device=device))["x_out"]
    assert_array_equal(y, X[:length], strict=True)
    assert is_pinned(y) == (device == "pinned")


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
async def test_an_output_arrives_on_the_second_gpu(server, name, two_gpus):
    y = (await server.infer(name, {"x": X}, device="cuda:1"))["x_out"]
    assert y.device == "cuda:1"
    assert_array_equal(read(y), X)
    assert server.pool.stats()["cuda:1"].in_use == 4096


async def test_a_gpu_backend_writes_straight_into_the_tensor(server):
    response = await server.infer("gpu_echo", {"x": X}, device="cuda")
    assert response.parameters["output_address"] == address_of(response["x_out"])
    assert "pinned" not in server.pool.stats()


@pytest.mark.parametrize(("device", "memory"), [("cpu", HOST), ("pinned", PINNED), ("cuda", GPU)])
async def test_the_allocators_query_promises_what_it_then_gives(server, device, memory):
    said = (await server.infer("gpu_echo", {"x": X}, device=device)).parameters
    assert said["promised_memory"] == said["output_memory"] == memory


async def test_buffer_attributes_carry_the_ipc_handles_of_pool_blocks(server):
    x = server.pool.empty(X.shape, X.dtype, "cuda")
    response = await server.infer("gpu_echo", {"x": x}, device="cuda")
    for role, tensor in ("input", x), ("output", response["x_out"]):
        with current():
            handle = call("cuIpcGetMemHandle", address_of(tensor))
        assert response.parameters[f"{role}_handle"] == ctypes.string_at(handle.getPtr(), 64).hex()


async def test_each_output_goes_to_its_own_device(server):
    response = await server.infer("mixed", MIXED, device={"x_out": "cuda"})
    assert_array_equal(read(response["x_out"]), X)
    assert response["n_out"].tolist() == [1, 2, 3]


async def test_strings_stay_objects_when_every_output_is_to_go_to_the_gpu(server):
    response = await server.infer("mixed", MIXED, device="cuda")
    assert read(response["n_out"]).tolist() == [1, 2, 3]
    assert response.texts("s_out") == ["a", "bc"]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "expected 'cpu', 'pinned', 'cuda' or 'cuda:N', got 'gpu'"),
        ("cuda:-1", "got 'cuda:-1'"),
        (0, "got 0"),
        ({"x_out": None}, "got None"),
        ("cuda:63", r"no device 'cuda:63': this process sees \d+ CUDA device"),
        ("cuda:999999", "no device 'cuda:999999'"),
        ({"xout": "cuda"}, "no output 'xout': did you mean 'x_out'"),
        ({"s_out": "cuda"}, "output 's_out' of model 'mixed' holds strings"),
    ],
)
@pytest.mark.one_loop
async def test_a_bad_device_fails_its_request_alone(server, device, message):
    with pytest.raises(InvalidArgumentError, match=message):
        await server.infer("mixed", MIXED, device=device)
    assert_array_equal(read((await server.infer("mixed", MIXED, device="cuda"))["x_out"]), X)


async def test_the_servers_default_applies_unless_a_request_names_another(serve):
    async with serve(device="cuda") as server:
        assert type((await server.infer("echo", {"x": X}))["x_out"]) is Tensor
        assert type((await server.infer("echo", {"x": X}, device="cpu"))["x_out"]) is np.ndarray
        response = await server.infer("mixed", MIXED, device={"n_out": "cpu"})
        assert [type(response[name]) for name in ("x_out", "n_out")] == [Tensor, np.ndarray]
    async with serve(device={"n_out": "cuda"}) as server:
        assert type((await server.infer("echo", {"x": X}))["x_out"]) is np.ndarray
        assert type((await server.infer("mixed", MIXED))["n_out"]) is Tensor


async def test_a_models_own_calls_ignore_the_servers_default(serve):
    @model(inputs={"x": Spec("float32", (-1,))}, outputs={"y": Spec("float32", (-1,))})
    def outer(x):
        return {"y": 2 * current_context().infer("echo", {"x": x})["x_out"]}

    async with serve(models=[outer], device="cuda") as server:
        assert_array_equal(read((await server.infer("outer", {"x": X}))["y"]), 2 * X)


async def test_a_streams_outputs_arrive_on_the_gpu_in_order_and_then_its_error(server):
    seen = []
    parameters = {"mode": "stream_then_error", "count": 30}
    with pytest.raises(InternalError, match="the stream broke"):
        async for response in server.stream("flow", {"x": X}, parameters=parameters, device="cuda"):
            seen.append(response.parameters["index"])
            assert_array_equal(await response["x_out"].numpy(), X)
    assert seen == list(range(30))


async def test_leaving_a_stream_early_frees_what_was_on_its_way_to_the_gpu(server):
    parameters = {"mode": "stream", "count": 200}
    async for response in server.stream("flow", {"x": X}, parameters=parameters, device="cuda"):
        del response
        break
    await eventually(lambda: not any(each.in_use for each in server.pool.stats().values()))


async def test_many_requests_at_once_each_get_their_own_values(server):
    async def ask(index):
        name = ["echo", "gpu_echo"][index % 2]
        y = (await server.infer(name, {"x": X + index}, device="cuda"))["x_out"]
        assert_array_equal(await y.numpy(), X + index)

    await asyncio.gather(*map(ask, range(100)))


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
async def test_at_the_gpu_cap_a_request_fails_with_the_sizes_and_the_next_works(serve, name):
    async with serve(gpu_limit=6000) as server:
        kept = await server.infer(name, {"x": X}, device="cuda")
        with pytest.raises(UnavailableError) as caught:
            await server.infer(name, {"x": X}, device="cuda")
        assert (
            "out of cuda:0 memory: output 'x_out' needs 4000 bytes, 4096 are in use, "
            "and the cap is 6000 (gpu_limit)"
        ) in str(caught.value)
        del kept
        y = (await server.infer(name, {"x": X}, device="cuda"))["x_out"]
        assert_array_equal(read(y), X)


async def test_at_the_pinned_cap_only_pinned_outputs_fail(serve):
    async with serve(pinned_limit=1000) as server:
        with pytest.raises(UnavailableError, match=r"needs 4000 bytes.* 1000 \(pinned_limit\)"):
            await server.infer("echo", {"x": X}, device="pinned")
        for x in X, X[:3]:
            assert_array_equal(
                read((await server.infer("echo", {"x": x}, device="cuda"))["x_out"]), x
            )


async def test_a_stream_at_the_cap_gives_what_fitted_and_then_the_error(serve):
    async with serve(gpu_limit=3 * 4096) as server:
        kept, parameters = [], {"mode": "stream", "count": 10}
        with pytest.raises(UnavailableError, match="gpu_limit"):
            async for each in server.stream("flow", {"x": X}, parameters=parameters, device="cuda"):
                kept.append(each)
        assert [each.parameters["index"] for each in kept] == [0, 1, 2]


async def test_a_full_gpu_is_named_as_the_cause():
    async with Server(gpu_limit=2**50) as server:
        with pytest.raises(UnavailableError, match="the driver gave CUDA_ERROR_OUT_OF_MEMORY"):
            server.pool.empty(2**44, "uint8", "cuda")
        assert server.pool.empty(8, "uint8", "cuda").nbytes == 8


async def test_a_failed_copy_fails_its_request_with_the_drivers_error(server, fake):
    fake.copies_fail = True
    with pytest.raises(InternalError, match=r"4,000 bytes on cuda:0 .* CUDA_ERROR_ILLEGAL_ADDRESS"):
        await server.infer("echo", {"x": X}, device="cuda")
    fake.copies_fail = False
    assert_array_equal(read((await server.infer("echo", {"x": X}, device="cuda"))["x_out"]), X)


async def test_a_block_that_a_failed_backend_still_writes_to_is_not_reused(server):
    x = GpuArray(X)
    with pytest.raises(InternalError, match="gave up"):
        await server.infer("gpu_echo", {"x": x}, request_id="fail", device="cuda")
    y = (await server.infer("gpu_echo", {"x": -X}, device="cuda"))["x_out"]
    stream = Stream()
    assert_array_equal(stream.read(address_of(y), X.shape, X.dtype, delay=LONG)(), -X)


@pytest.mark.one_loop
@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
@pytest.mark.parametrize("device", ["cuda", "pinned"])
async def test_a_warm_request_allocates_nothing(server, driver, name, device):
    async def ask():
        y = (await server.infer(name, {"x": X}, device=device))["x_out"]
        y.__dlpack__()  # So that the block has to pass a fence.
        await eventually(lambda: server.pool.stats()["cpu"].in_use == 0)

    def allocations():
        stats = server.pool.stats()
        misses = {device: each.misses for device, each in stats.items() if device != "cpu"}
        return misses, driver and driver.allocations

    for _ in range(10):
        await ask()
    before = allocations()
    for _ in range(30):
        await ask()
    assert allocations() == before
