import asyncio

import numpy as np
import pytest
from gpu_arrays import LONG, GpuArray, Stream, address_of, call, read
from numpy.testing import assert_array_equal

from asynctriton import InternalError, InvalidArgumentError, Spec, Step, Tensor, ensemble, model

pytestmark = pytest.mark.one_loop
X = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
PORTS = {"inputs": {"x": Spec("float32", (-1,))}, "outputs": {"y": Spec("float32", (-1,))}}
on_gpu = model(**PORTS, max_batch_size=64, device="cuda", name="m")


def negated_later(x, delay=0.02):
    """As a framework would: the result is returned while its stream still has to fill it."""
    assert type(x) is Tensor
    return GpuArray(-read(x), delay=delay)


def plain(x):
    return {"y": negated_later(x)}


async def coroutine(x):
    return {"y": negated_later(x)}


def generator(x):
    yield {"y": negated_later(x)}


async def async_generator(x):
    yield {"y": negated_later(x)}


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
async def test_a_gpu_model_gets_and_returns_device_tensors(serve, function):
    async with serve(models=[on_gpu(function)]) as server:
        assert_array_equal((await server.infer("m", {"x": X}))["y"], -X)
        y = (await server.infer("m", {"x": GpuArray(X, delay=0.02)}, device="cuda"))["y"]
        assert_array_equal(read(y), -X)
        assert "pinned" not in server.pool.stats()


class OnAnotherStream(GpuArray):
    """As in torch after `with torch.cuda.stream(...)`: exporting it orders nothing."""

    def __dlpack__(self, *, stream=None, max_version=None):
        return super().__dlpack__(stream=-1, max_version=max_version)


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_output_may_come_from_a_stream_that_the_model_has_left(serve, is_async):
    def negate(x):
        return {"y": OnAnotherStream(-read(x), delay=0.05)}

    async def later(x):
        return negate(x)

    async with serve(models=[on_gpu(later if is_async else negate)]) as server:
        assert_array_equal((await server.infer("m", {"x": X}))["y"], -X)


async def test_a_models_thread_has_its_gpu_current(serve):
    @on_gpu
    def has_context(x):
        return {"y": np.full((len(x), 1), bool(int(call("cuCtxGetCurrent"))), np.float32)}

    async with serve(models=[has_context]) as server:
        assert (await server.infer("m", {"x": X}))["y"].all()


async def test_a_batch_is_gathered_from_every_kind_of_memory_and_scattered_to_each(serve):
    batches = []

    @model(**PORTS, max_batch_size=8, max_queue_delay=5, device="cuda")
    def same(x):
        batches.append(x.shape)
        return {"y": x}

    async with serve(models=[same]) as server:
        inputs = [X, GpuArray(2 * X), 3 * X, GpuArray(4 * X)]
        devices = ["cuda", "cpu", "pinned", "cuda"]
        responses = await asyncio.gather(
            *(
                server.infer("same", {"x": x}, device=to)
                for x, to in zip(inputs, devices, strict=True)
            )
        )
        for factor, response in enumerate(responses, start=1):
            assert_array_equal((await response.to("cpu"))["y"], factor * X)
    assert batches == [(8, 4)]


async def test_a_model_may_change_its_input_in_place_on_its_own_stream(serve):
    stream = Stream()

    @on_gpu
    def overwrite(x):
        stream.write(address_of(x, stream), -X, delay=LONG / 3)
        return {"y": x}

    async with serve(models=[overwrite]) as server:
        x = GpuArray(X)
        assert_array_equal((await server.infer("m", {"x": x}))["y"], -X)
        assert_array_equal(read(x), X)


async def test_a_model_on_the_second_gpu_gets_its_inputs_there_and_strings_on_the_host(
    serve, two_gpus
):
    @model(inputs={"x": Spec("float32"), "s": Spec(str)}, outputs={"y": Spec(str)}, device="cuda:1")
    def where(x, s):
        return {"y": f"{s} {x.device} {x.shape} {read(x)}"}

    async with serve(models=[where]) as server:
        response = await server.infer("where", {"x": GpuArray(X[0, :1]), "s": "on"})
        assert response.text("y") == "on cuda:1 () 1.0"


async def test_an_async_models_copies_do_not_block_its_loop(serve):
    returned = asyncio.Event()

    @on_gpu
    async def slow(x):
        returned.set()
        return {"y": negated_later(x, 3 * LONG)}

    async with serve(models=[slow]) as server:
        asking = asyncio.create_task(server.infer("m", {"x": X}))
        await returned.wait()
        await asyncio.sleep(0.02)
        assert not asking.done()
        asking.cancel()


async def test_a_cpu_model_may_return_a_gpu_array(serve):
    async with serve(
        models=[model(**PORTS, name="m")(lambda x: {"y": GpuArray(-x, delay=0.02)})]
    ) as server:
        assert_array_equal((await server.infer("m", {"x": X[0]}))["y"], -X[0])


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_non_contiguous_output_is_the_models_error(serve, is_async):
    def transposed(x):
        y = GpuArray(X.reshape(4, 2))
        y.layout = y.layout.T
        return {"y": y}

    async def later(x):
        return transposed(x)

    async with serve(models=[on_gpu(later if is_async else transposed)]) as server:
        with pytest.raises(InternalError, match=r"output 'y' of model 'm'.*must be contiguous"):
            await server.infer("m", {"x": X})


@pytest.mark.parametrize("first", ["gpu_echo", "echo"])
async def test_an_ensemble_takes_and_gives_gpu_arrays(serve, first):
    @model(**PORTS, device="cuda")
    def negate(x):
        return plain(x)

    steps = [
        Step(first, inputs={"x": "x"}, outputs={"x_out": "middle"}),
        Step(negate, inputs={"x": "middle"}),
    ]
    async with serve(models=[negate, ensemble("both", steps, **PORTS)]) as server:
        y = (await server.infer("both", {"x": GpuArray(X[0], delay=0.02)}, device="cuda"))["y"]
        assert_array_equal(read(y), -X[0])


async def test_a_model_cannot_be_on_a_gpu_that_is_not_there(serve):
    with pytest.raises(InvalidArgumentError, match="a model runs on"):
        model(**PORTS, device="pinned")(plain)
    with pytest.raises(InvalidArgumentError, match="gpu id 63"):
        await serve(models=[model(**PORTS, device="cuda:63")(plain)]).start()
