import asyncio
import gc
import time
import weakref

import numpy as np
import pytest
from gpu_arrays import LONG, GpuArray, InterfaceArray, Stream, address_of, header_of, inside
from numpy.testing import assert_array_equal
from support import eventually

from asynctriton import (
    Chunks,
    InvalidArgumentError,
    SequenceStep,
    Spec,
    UnavailableError,
    current_context,
    model,
    to_device,
)

pytestmark = pytest.mark.one_loop
X = np.arange(1, 1001, dtype=np.float32)
PORTS = {"inputs": {"x": Spec("float32", (-1,))}, "outputs": {"y": Spec("float32", (-1,))}}
GPU = 2  # Triton's memory type.


class Unversioned(GpuArray):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def with_no_stream(values, delay):
    return InterfaceArray(values, delay=delay, version=2, stream=None)


PRODUCERS = [GpuArray, Unversioned, InterfaceArray, with_no_stream]


@pytest.mark.parametrize("producer", PRODUCERS)
async def test_a_gpu_model_reads_an_input_in_place_after_its_producer(server, producer):
    x = producer(X, delay=LONG / 3)
    response = await server.infer("gpu_echo", {"x": x})
    assert_array_equal(response["x_out"], X)
    assert response.parameters["input_address"] == x.address
    assert response.parameters["input_memory"] == GPU


@pytest.mark.parametrize("producer", PRODUCERS)
async def test_a_cpu_model_gets_a_gpu_input_on_the_host(server, producer):
    response = await server.infer("echo", {"x": producer(X, delay=LONG / 3)})
    assert_array_equal(response["x_out"], X)


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
@pytest.mark.parametrize("producer", [GpuArray, InterfaceArray])
async def test_inputs_may_be_empty_or_on_the_second_gpu(server, name, producer, two_gpus):
    for x in X, X[:0]:
        assert_array_equal((await server.infer(name, {"x": producer(x, gpu=1)}))["x_out"], x)


async def test_a_slow_producer_holds_up_neither_the_loop_nor_other_requests(server):
    quick = GpuArray(-X)
    quick.stream.synchronize()
    slow = asyncio.create_task(server.infer("gpu_echo", {"x": GpuArray(X, delay=4 * LONG)}))
    await asyncio.sleep(0)
    assert_array_equal((await server.infer("gpu_echo", {"x": quick}))["x_out"], -X)
    assert not slow.done()
    assert_array_equal((await slow)["x_out"], X)


async def test_a_pool_buffer_is_read_after_what_its_consumer_queued(server):
    x, stream = server.pool.empty(X.shape, X.dtype, "cuda"), Stream()
    stream.write(address_of(x, stream), X, delay=LONG)
    response = await server.infer("gpu_echo", {"x": x})
    assert_array_equal(response["x_out"], X)
    assert response.parameters["input_address"] == address_of(x)


async def test_one_models_output_is_anothers_input_with_no_copy(server):
    first = await server.infer("gpu_echo", {"x": X}, device="cuda")
    second = await server.infer("gpu_echo", {"x": first["x_out"]})
    assert second.parameters["input_address"] == first.parameters["output_address"]
    assert_array_equal(second["x_out"], X)


async def test_a_pinned_pool_buffer_is_an_ordinary_input(server):
    x = server.pool.empty(1000, "float32", "pinned")
    x[:] = X
    response = await server.infer("gpu_echo", {"x": x})
    assert response.parameters["input_address"] == x.ctypes.data
    assert_array_equal(response["x_out"], X)


@pytest.mark.parametrize("name", ["echo", "gpu_echo"])
async def test_a_timeout_returns_at_once_and_the_input_is_kept_until_it_is_idle(server, name):
    x = GpuArray(X, delay=3 * LONG)
    kept = weakref.ref(x)
    started = time.monotonic()
    with pytest.raises(TimeoutError):
        await server.infer(name, {"x": x}, timeout=0.01)
    del x
    assert time.monotonic() - started < 2 * LONG
    assert kept() is not None
    await eventually(lambda: gc.collect() < 0 or kept() is None)


async def test_closing_fails_a_request_that_waits_for_its_producer(serve):
    async with serve() as server:
        waiting = asyncio.create_task(server.infer("echo", {"x": GpuArray(X, delay=LONG)}))
        await asyncio.sleep(0)
        await server.aclose(0)
    with pytest.raises(UnavailableError, match="closed"):
        await waiting


@model(**PORTS, stateful=True)
def history(x):
    seen = current_context().state.setdefault("seen", [])
    seen.append(x[0])
    return {"y": np.array(seen, np.float32)}


async def test_a_sequence_copies_a_gpu_input_that_its_producer_refills_at_once(serve):
    async with serve(models=[history]) as server, server.sequence("history") as sequence:
        x = GpuArray(X, delay=LONG / 3)
        steps = [sequence.infer({"x": x})]
        for value in 20, 30:
            x.stream.write(x.address, X * value)
            steps.append(sequence.infer({"x": x}))
        assert [(await step)["y"].tolist() for step in steps] == [[1], [1, 20], [1, 20, 30]]


async def test_a_sequence_copies_a_pool_buffer_after_its_consumers_work(serve):
    async with serve(models=[history]) as server, server.sequence("history") as sequence:
        x, stream = server.pool.empty(X.shape, X.dtype, "cuda"), Stream()
        stream.write(address_of(x, stream), X * 7, delay=LONG / 3)
        assert (await sequence.infer({"x": x}))["y"].tolist() == [7]


def strided(values, cut):
    array = GpuArray(values)
    array.layout = cut(array.layout)
    return array


def altered(**changes):
    class Altered(GpuArray):
        def __dlpack__(self, **keywords):
            capsule = super().__dlpack__(**keywords)
            for name, value in changes.items():
                setattr(header_of(capsule) if name == "major" else inside(capsule), name, value)
            return capsule

    return Altered(X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: strided(X, lambda x: x[::2]), r"must be contiguous.*\(500,\).*\(8,\)"),
        (lambda: strided(X, lambda x: x[::-1]), "must be contiguous"),
        (lambda: strided(X, lambda x: x.reshape(10, 100).T), "must be contiguous"),
        (lambda: InterfaceArray(X, shape=(500,), strides=(8,)), "must be contiguous"),
        (lambda: GpuArray(X.astype("float64")), "expected float32, got a GPU array of float64"),
        (lambda: GpuArray(X.astype("complex64")), "no type for DLPack's code 5"),
        (lambda: GpuArray(X.reshape(10, 100)), r"expected shape \(-1,\), got \(10, 100\)"),
        (lambda: altered(major=2), "expected DLPack 1, got version 2"),
        (lambda: altered(ndim=-1), r"at most \d+ axes"),
        (lambda: altered(data=None), "no memory"),
        (lambda: altered(device_type=1), "not on the device that it named"),
        (lambda: InterfaceArray(X, typestr=">f4"), "no type '>f4'"),
        (lambda: InterfaceArray(X, stream=0), "stream 0 is ambiguous"),
        (lambda: InterfaceArray(X, mask=X), "a mask can't be sent"),
        (lambda: InterfaceArray(X, shape=(-1,)), "no array can have the shape"),
        (lambda: InterfaceArray(X, shape=(2**44,)), "CUDA knows no memory at"),
        (lambda: InterfaceArray(X, data=(X.ctypes.data, False)), "CUDA knows no memory at"),
    ],
)
async def test_a_bad_gpu_input_is_refused_by_name(server, make, message):
    with pytest.raises(InvalidArgumentError, match=f"input 'x' of model 'gpu_echo': .*{message}"):
        await server.infer("gpu_echo", {"x": make()})


async def test_a_contiguous_slice_is_read_from_its_offset(server):
    sliced = strided(X, lambda x: x[10:20])
    assert_array_equal((await server.infer("gpu_echo", {"x": sliced}))["x_out"], X[10:20])

    class WithByteOffset(GpuArray):
        def __dlpack__(self, **keywords):
            capsule = super().__dlpack__(**keywords)
            inside(capsule).shape[0], inside(capsule).byte_offset = 10, 40
            return capsule

    assert_array_equal((await server.infer("echo", {"x": WithByteOffset(X)}))["x_out"], X[10:20])


async def test_raw_steps_of_a_sequence_keep_their_order_behind_a_slow_producer(serve):
    async with serve(models=[history]) as server:
        inputs = GpuArray(X, delay=LONG), GpuArray(2 * X), 3 * X
        responses = await asyncio.gather(
            *(
                server.infer("history", {"x": x}, sequence=SequenceStep(7, index == 0, index == 2))
                for index, x in enumerate(inputs)
            )
        )
        assert responses[-1]["y"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_chunks_may_lie_on_different_devices(serve, device):
    same = model(**PORTS, name="same", device=device)(lambda x: {"y": x})
    async with serve(models=[same]) as server:
        pieces = Chunks([X[:10], GpuArray(X[10:500], delay=LONG / 3), InterfaceArray(X[500:])])
        assert_array_equal((await server.infer("same", {"x": pieces}))["y"], X)


async def test_a_cached_model_answers_gpu_requests_rightly(serve):
    calls = []

    @model(**PORTS, cache=True, device="cuda")
    def same(x):
        calls.append(None)
        return {"y": x}

    async with serve(models=[same], response_cache=1 << 20) as server:
        for x, values in (X, X), (X, X), (GpuArray(-X), -X), (GpuArray(2 * X), 2 * X):
            y = (await server.infer("same", {"x": x}, device="cuda"))["y"]
            assert_array_equal(await y.numpy(), values)
    assert len(calls) == 3


async def test_map_takes_a_reused_gpu_array_and_splits_a_large_tensor(serve):
    same = model(**PORTS, name="same", device="cuda", max_batch_size=4)(lambda x: {"y": x})
    reused = GpuArray(X[None])

    def refills():
        for factor in range(8):
            reused.stream.write(reused.address, factor * X)
            yield {"x": reused}

    async with serve(models=[same]) as server:
        async for response in server.map("same", refills(), device="cuda"):
            assert_array_equal(await response["y"].numpy(), response.position * X[None])
        large = await to_device(X.reshape(10, 100), "cuda")
        [joined] = [each["y"] async for each in server.map("same", [{"x": large}])]
        assert_array_equal(joined, X.reshape(10, 100))
