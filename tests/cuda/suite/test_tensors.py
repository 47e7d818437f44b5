import asyncio
import gc
import os
import pickle
import threading
from concurrent.futures import Future

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import (
    LONG,
    GpuArray,
    Stream,
    address_of,
    capsule_name,
    header_of,
    inside,
    read,
)
from numpy.testing import assert_array_equal

from asynctriton import (
    InvalidArgumentError,
    Response,
    Server,
    Tensor,
    devices,
    on_device,
    to_device,
)

pytestmark = pytest.mark.one_loop
X = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
TYPES = {"bool": 6, "int8": 0, "uint16": 1, "int64": 0, "float16": 2, "float64": 2, "bfloat16": 4}


@pytest.fixture
async def pool():
    async with Server() as server:
        yield server.pool


@pytest.mark.parametrize(("name", "code"), TYPES.items())
async def test_a_capsule_describes_the_tensor(pool, name, code):
    x = X.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    tensor = await to_device(x, "cuda")
    for version, capsule_kind in (None, b"dltensor"), ((1, 3), b"dltensor_versioned"):
        capsule = tensor.__dlpack__(max_version=version)
        described = inside(capsule)
        assert capsule_name(capsule) == capsule_kind
        assert (described.device_type, described.device_id) == tensor.__dlpack_device__() == (2, 0)
        assert (described.code, described.bits, described.lanes) == (code, 8 * x.itemsize, 1)
        assert (described.shape[: described.ndim], described.strides[:3]) == ([2, 3, 4], [12, 4, 1])
    assert (header_of(capsule).major, header_of(capsule).flags) == (1, 0)
    assert_array_equal(await tensor.numpy(), x, strict=True)


async def test_the_array_interface_describes_the_tensor(pool):
    tensor = await to_device(X, "cuda")
    interface = tensor.__cuda_array_interface__
    assert interface == {
        "version": 3,
        "shape": X.shape,
        "typestr": "<f4",
        "data": (address_of(tensor), False),
        "strides": None,
        "stream": None,
    }
    assert pool.empty((0, 3), "int8", "cuda").__cuda_array_interface__["data"][0] == 0
    assert not hasattr(pool.empty(1, "bfloat16", "cuda"), "__cuda_array_interface__")


async def test_numpy_takes_a_tensor_only_by_asking_for_a_copy(pool):
    tensor = await to_device(X, "cuda")
    assert_array_equal(np.from_dlpack(tensor, device="cpu"), X)
    with pytest.raises(BufferError, match="would have to be copied"):
        np.from_dlpack(tensor, device="cpu", copy=False)
    with pytest.raises(TypeError, match=r"await tensor.numpy\(\)"):
        np.asarray(tensor)


async def test_a_consumer_that_asks_for_a_copy_gets_one_that_is_flagged(pool):
    tensor, stream = await to_device(X, "cuda"), Stream()
    capsule = tensor.__dlpack__(stream=stream.handle, max_version=(1, 0), copy=True)
    assert header_of(capsule).flags == 2
    assert inside(capsule).data != address_of(tensor)
    assert_array_equal(stream.read(inside(capsule).data, X.shape, X.dtype)(), X)


@pytest.mark.parametrize(
    "keywords", [{"stream": 0}, {"stream": -2}, {"dl_device": (4, 0)}, {"dl_device": (2, 99)}]
)
async def test_an_export_that_dlpack_forbids_raises_buffer_error(pool, keywords):
    with pytest.raises(BufferError):
        pool.empty(1, "int8", "cuda").__dlpack__(**keywords)


async def test_a_read_only_array_stays_read_only(pool):
    array = GpuArray(X)
    array.layout.flags.writeable = False
    tensor = await to_device(array, "cuda")
    assert address_of(tensor) == array.address
    capsule = tensor.__dlpack__(max_version=(1, 0))
    assert header_of(capsule).flags == 1
    assert tensor.__cuda_array_interface__["data"][1]
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()


async def test_a_capsule_keeps_the_memory_until_any_thread_drops_it(pool):
    capsules = [pool.empty(64, "int8", "cuda").__dlpack__(max_version=v) for v in (None, (1, 0))]
    assert pool.stats()["cuda:0"].in_use == 128
    thread = threading.Thread(target=capsules.clear)
    thread.start()
    thread.join()
    assert pool.stats()["cuda:0"].in_use == 0


async def test_a_second_consumer_follows_the_first(pool):
    tensor, first = pool.empty(X.shape, X.dtype, "cuda"), Stream()
    first.write(address_of(tensor, first), X, delay=LONG)
    assert_array_equal(read(tensor), X)

    first.write(address_of(tensor, first), -X, delay=LONG)
    interface, second = tensor.__cuda_array_interface__, Stream()
    legacy = Stream()
    legacy.handle = interface["stream"]
    legacy.precede(second.handle)
    assert_array_equal(second.read(interface["data"][0], X.shape, X.dtype)(), -X)


async def test_a_copy_follows_a_consumers_work_without_blocking_the_loop(pool):
    tensor, stream = pool.empty(X.shape, X.dtype, "cuda"), Stream()
    stream.write(address_of(tensor, stream), X, delay=2 * LONG)
    copying = asyncio.create_task(tensor.numpy())
    await asyncio.sleep(0.01)
    assert not copying.done()
    assert_array_equal(await copying, X)


@pytest.mark.parametrize("device", ["cuda", "pinned"])
async def test_a_dropped_block_is_not_reused_while_a_consumer_reads_it(pool, device):
    first, stream = await to_device(X, device), Stream()
    address = address_of(first, stream) if device == "cuda" else first.ctypes.data
    values = stream.read(address, X.shape, X.dtype, delay=LONG)
    del first
    second = await to_device(-X, device)
    assert_array_equal(values(), X)
    del second
    assert pool.stats()["cuda:0" if device == "cuda" else device].in_use == 0


async def test_at_the_cap_a_dropped_block_is_waited_for():
    async with Server(gpu_limit=100):
        first, stream = await to_device(X, "cuda"), Stream()
        values = stream.read(address_of(first, stream), X.shape, X.dtype, delay=LONG)
        del first
        assert_array_equal(read(await to_device(-X, "cuda")), -X)
        assert_array_equal(values(), X)


@pytest.mark.parametrize("ending", ["trim", "close", "drop after close"])
async def test_memory_goes_back_to_the_driver_only_after_its_consumer(ending):
    async with Server() as server:
        tensor, stream = await to_device(X, "cuda"), Stream()
        values = stream.read(address_of(tensor, stream), X.shape, X.dtype, delay=LONG)
        if ending != "drop after close":
            tensor = None
        if ending == "trim":
            server.pool.trim()
            assert server.pool.stats()["cuda:0"].cached == 0
    del tensor
    assert_array_equal(values(), X)


async def test_during_a_graph_capture_dropped_blocks_wait_until_it_ends(pool, fake):
    address = address_of(pool.empty(64, "int8", "cuda"))
    fake.is_capturing = True
    other = pool.empty(64, "int8", "cuda")
    assert address_of(other) != address
    fake.is_capturing = False
    assert address_of(pool.empty(64, "int8", "cuda")) == address


async def test_warm_copies_between_pinned_memory_and_the_gpu_are_complete(pool):
    for factor in range(4):
        on_gpu = await to_device(await to_device(factor * X, "pinned"), "cuda")
        assert_array_equal(await on_gpu.to("pinned"), factor * X)
    assert pool.stats()["cuda:0"].hits


async def test_a_copy_that_is_cancelled_before_any_thread_takes_it_still_ends(pool, monkeypatch):
    pinned = await to_device(X, "pinned")
    await to_device(pinned, "cuda")
    monkeypatch.setattr(devices.waiting_room(), "submit", lambda *work: Future())
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await to_device(pinned, "cuda")
    monkeypatch.undo()
    assert_array_equal(read(await to_device(-X, "cuda")), -X)


async def test_a_cancelled_copy_keeps_its_memory_until_it_ends(pool):
    copying = asyncio.create_task(to_device(GpuArray(X, delay=LONG), "pinned"))
    await asyncio.sleep(0.02)
    copying.cancel()
    await asyncio.wait([copying])
    mine = await to_device(-X, "pinned")
    await asyncio.sleep(LONG)
    assert_array_equal(mine, -X)


async def test_tensors_outlive_their_server_and_the_last_one_frees_the_rest(fake):
    gc.collect()
    handles, allocations = fake.live_handles, fake.live_allocations
    async with Server():
        tensor, pinned = await to_device(X, "cuda"), await to_device(X, "pinned")
        await to_device(X, "cuda")
    assert fake.live_allocations == allocations + 2
    assert fake.live_handles <= handles
    assert_array_equal(await tensor.numpy(), pinned)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_may_drop_a_tensor_but_not_use_it(pool):
    tensor = await to_device(X, "cuda")
    address_of(tensor)
    if (child := os.fork()) == 0:
        try:
            np.from_dlpack(tensor, device="cpu")
        except Exception as error:
            message = str(error)
        del tensor
        pool.trim()
        os._exit("fork" not in message)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(await tensor.numpy(), X)


async def test_values_survive_a_tour_of_every_device(pool, two_gpus):
    for value in X, X.T, X[:0], X.astype(">f4"), np.array(3, "int16"):
        moved = value
        for device in "pinned", "cuda", "cuda:1", "pinned", "cuda:1", "cuda:0", "cpu":
            moved = await to_device(moved, device)
            assert isinstance(moved, Tensor) == device.startswith("cuda")
        assert_array_equal(moved, value)
        assert moved.shape == value.shape


async def test_what_is_there_already_is_not_copied(pool):
    tensor = await to_device(X, "cuda")
    assert await tensor.to("cuda:0") is tensor
    assert await to_device(X, "cpu") is X


async def test_a_mapping_moves_with_one_call_and_keeps_what_has_no_gpu_form(pool):
    moved = await to_device({"x": X, "text": np.array(["a"]), "k": 5, "none": None}, "cuda")
    assert_array_equal(read(moved.pop("x")), X)
    assert moved == {"text": np.array(["a"]), "k": 5, "none": None}


async def test_a_response_moves_with_one_call_and_is_itself_left_alone(pool):
    response = Response({"a": X, "b": -X}, "m", 3, "id", {"p": 1})
    moved = await response.to({"b": "cuda"})
    assert (moved.model, moved.version, moved.id, moved.parameters) == ("m", 3, "id", {"p": 1})
    assert (type(moved["a"]), type(moved["b"]), type(response["b"])) == (
        np.ndarray,
        Tensor,
        np.ndarray,
    )
    assert_array_equal((await moved.to("cpu"))["b"], -X)


@pytest.mark.parametrize(
    ("value", "device", "message"),
    [
        (np.array(["a"]), "cuda", "expected an array of numbers for cuda:0"),
        ([1.0], "cuda", "expected an array of numbers"),
        (np.ma.masked_equal(X, 1), "cuda", "a mask can't be sent"),
        (X.astype("complex64"), "cuda", "Triton has no type"),
        ({"x": X}, {"y": "cuda"}, "there is no 'y'"),
        ({}, "tpu", "got 'tpu'"),
    ],
)
async def test_what_cannot_be_moved_is_refused(value, device, message):
    with pytest.raises(InvalidArgumentError, match=message):
        await to_device(value, device)


@pytest.mark.parametrize("kind", [dict, lambda values: Response(values, "m", 1)])
async def test_values_come_back_from_a_with_block_with_their_changes(pool, kind):
    values, stream = kind({"x": X, "on_gpu": await to_device(X, "cuda")}), Stream()
    async with on_device(values, "cuda") as placed:
        assert placed is values
        stream.write(address_of(values["x"], stream), -X, delay=LONG / 3)
    assert_array_equal(values["x"], -X, strict=True)
    assert values["on_gpu"].device == "cuda:0"
    assert X[0, 0, 0] == 1


async def test_a_with_block_that_raises_puts_the_originals_back(pool):
    values = {"x": X}
    with pytest.raises(ZeroDivisionError):
        async with on_device(values, "cuda"):
            raise ZeroDivisionError
    assert values["x"] is X


async def test_slices_of_rows_and_other_shapes_are_views(pool):
    tensor = await to_device(X, "cuda")
    assert address_of(tensor[1:]) == address_of(tensor) + X[0].nbytes
    for cut in slice(1, None), slice(-2, 1), slice(5, 9), slice(1, 0):
        assert_array_equal(await tensor[cut].numpy(), X[cut], strict=True)
    assert_array_equal(await tensor.reshape((4, -1)).numpy(), X.reshape(4, 6))
    for misuse in lambda: tensor[0], lambda: tensor[::2], lambda: pickle.dumps(tensor), Tensor:
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(ValueError, match="cannot reshape"):
        tensor.reshape(25)


async def test_another_librarys_array_becomes_a_tensor_only_once_it_is_complete(pool):
    array = GpuArray(X, delay=LONG)
    tensor = await to_device(array, "cuda")
    assert_array_equal(Stream().read(address_of(tensor), X.shape, X.dtype)(), X)
