"""torch, CuPy and JAX, where they are installed and the GPU is real."""

import asyncio
import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from asynctriton import InvalidArgumentError, Spec, engine, model, to_device

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytestmark = pytest.mark.one_loop
X = np.arange(1, 1025, dtype=np.float32)
PORTS = {"inputs": {"x": Spec("float32", (-1,))}, "outputs": {"y": Spec("float32", (-1,))}}
CYCLES = 200_000_000
"""About a tenth of a second on a GPU."""


def framework(name):
    @pytest.fixture(name=name.replace(".", "_"))
    def imported(driver):
        if driver is not None:
            pytest.skip("it needs a real GPU")
        return pytest.importorskip(name)

    return imported


_torch, _cupy, _jax = framework("torch"), framework("cupy"), framework("jax")


def busy_stream(torch):
    """A context in which torch's work starts late, on a stream that nothing else follows."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
    return torch.cuda.stream(stream)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float32"])
async def test_torch_takes_and_gives_each_type_with_no_copy(server, torch, dtype):
    original = torch.arange(6, device="cuda").reshape(2, 3).to(getattr(torch, dtype))
    tensor = await to_device(original, "cuda")
    assert str(tensor.dtype) == dtype
    assert torch.from_dlpack(tensor).data_ptr() == original.data_ptr()
    assert (await tensor.numpy()).astype("float32").tolist() == original.float().tolist()


async def test_torch_and_cupy_share_an_output_through_either_protocol(server, torch, cupy):
    y = (await server.infer("gpu_echo", {"x": X}, device="cuda"))["x_out"]
    addresses = {
        torch.from_dlpack(y).data_ptr(),
        torch.as_tensor(y, device="cuda").data_ptr(),
        cupy.from_dlpack(y).data.ptr,
        cupy.asarray(y).data.ptr,
    }
    assert len(addresses) == 1
    torch.from_dlpack(y).neg_()
    assert_array_equal(cupy.from_dlpack(y).get(), -X)


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
async def test_a_torch_input_is_read_after_its_stream_has_filled_it(server, torch, name):
    source, x = torch.from_numpy(X).cuda(), torch.zeros(len(X), device="cuda")
    torch.cuda.synchronize()
    with busy_stream(torch):
        x.copy_(source)
        assert_array_equal((await server.infer(name, {"x": x}))["x_out"], X)


async def test_a_cupy_input_is_read_after_its_stream_has_filled_it(server, cupy):
    late = "long long t = clock64(); while (clock64() - t < cycles); y = x"
    copy_late = cupy.ElementwiseKernel("T x, int64 cycles", "T y", late)
    source, x = cupy.asarray(X), cupy.zeros(len(X), "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        copy_late(source, CYCLES, x)
        assert_array_equal((await server.infer("gpu_echo", {"x": x}))["x_out"], X)


async def test_jax_gives_an_input_and_takes_the_output(server, jax):
    x = jax.numpy.asarray(X) * 2
    y = (await server.infer("gpu_echo", {"x": x}, device="cuda"))["x_out"]
    on_jax = jax.numpy.from_dlpack(y)
    assert on_jax.unsafe_buffer_pointer() == y.__cuda_array_interface__["data"][0]
    assert_array_equal(on_jax + 1, 2 * X + 1)


async def test_a_torch_input_may_need_gradients_but_not_have_gaps(server, torch):
    x = torch.from_numpy(X).cuda().requires_grad_()
    assert_array_equal((await server.infer("echo", {"x": x}))["x_out"], X)
    with pytest.raises(InvalidArgumentError, match="must be contiguous"):
        await server.infer("echo", {"x": x[::2]})


async def test_an_output_is_not_reused_while_torch_still_has_to_read_it(server, torch):
    y = (await server.infer("gpu_echo", {"x": X}, device="cuda"))["x_out"]
    kept = torch.empty(len(X), device="cuda")
    with busy_stream(torch):
        kept.copy_(torch.from_dlpack(y))
    del y
    for _ in range(20):
        await server.infer("gpu_echo", {"x": -X}, device="cuda")
    torch.cuda.synchronize()
    assert_array_equal(kept.cpu(), X)


async def test_a_batched_torch_network_gives_each_caller_its_rows(serve, torch):
    net = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8))
    rows = torch.randn(200, 1, 64, generator=torch.Generator().manual_seed(0))
    expected = net(rows).detach()
    net.cuda()

    @model(**PORTS, max_batch_size=32, instances=2, device="cuda")
    def network(x):
        return {"y": net(torch.from_dlpack(x))}

    async with serve(models=[network]) as server:
        asked = (server.infer("network", {"x": x}) for x in [*rows[:100], *rows[100:].cuda()])
        answers = [response["y"] for response in await asyncio.gather(*asked)]
    np.testing.assert_allclose(answers, expected, atol=1e-4)


async def test_a_model_may_return_what_a_side_stream_of_torch_still_computes(serve, torch):
    @model(**PORTS, device="cuda")
    def negate(x):
        with busy_stream(torch):
            return {"y": -torch.from_dlpack(x)}

    async with serve(models=[negate]) as server:
        for factor in 1, 2, 3:
            assert_array_equal((await server.infer("negate", {"x": factor * X}))["y"], -factor * X)


async def test_a_model_captures_a_graph_while_requests_arrive_and_memory_idles(
    serve, torch, monkeypatch
):
    monkeypatch.setattr(engine, "_IDLE_MEMORY_SECONDS", 0)

    @model(**PORTS, device="cuda")
    def captured(x):
        x, graph = torch.from_dlpack(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = -x
            time.sleep(0.3)
        graph.replay()
        return {"y": y}

    async with serve(models=[captured]) as server:
        asked = (server.infer("captured", {"x": each * X}, device="cuda") for each in range(4))
        for factor, response in enumerate(await asyncio.gather(*asked)):
            assert_array_equal(await response["y"].numpy(), -factor * X)
