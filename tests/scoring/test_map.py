"""`Server.map`."""

import asyncio
import itertools
import threading
import time

import numpy as np
import pytest
from support import eventually

import asynctriton
from asynctriton import InternalError, InvalidArgumentError, Server, Spec, model

NUMBERS = {"inputs": {"x": Spec("int64", ())}, "outputs": {"y": Spec("int64", ())}}


def numbers(count=None, read=None):
    for n in itertools.islice(itertools.count(), count):
        if read is not None:
            read.append(n)
        yield {"x": [n]}


async def slowly(requests):
    for request in requests:
        await asyncio.sleep(0)
        yield request


sources = pytest.mark.parametrize("source", [iter, slowly])


@model(**NUMBERS, max_batch_size=8)
def double(x):
    if (x < 0).any():
        raise ValueError("a negative number")
    return {"y": 2 * x}


@pytest.fixture
async def held():
    """A server whose model `hold` answers a number once that number's event is set."""
    events, running = [asyncio.Event() for _ in range(300)], set()

    @model(**NUMBERS, max_batch_size=1)
    async def hold(x):
        running.add(n := int(x[0]))
        try:
            await events[n].wait()
        finally:
            running.remove(n)
        return {"y": x}

    async with Server(models=[hold, double]) as server:
        yield server, events, running
        for event in events:
            event.set()


@pytest.fixture
async def server():
    async with Server(models=[double]) as server:
        yield server


@sources
@pytest.mark.parametrize("count", [0, 1, 1000])
async def test_responses_come_in_order_with_their_positions(server, source, count):
    results = [(r.position, r["y"][0]) async for r in server.map("double", source(numbers(count)))]
    assert results == [(n, 2 * n) for n in range(count)]


@sources
@pytest.mark.parametrize("ordered", [True, False])
async def test_endless_source_is_read_only_a_window_ahead(server, source, ordered):
    read, taken = [], 0
    async for _ in server.map("double", source(numbers(read=read)), concurrency=5, ordered=ordered):
        await asyncio.sleep(0.001)
        assert len(read) <= taken + 5
        if (taken := taken + 1) == 30:
            break


async def test_default_window_holds_few_large_requests(serve):
    read, large = [], np.zeros(8 << 20, np.float32)
    async with serve() as server:
        await anext(server.map("echo", ({"x": large} for _ in numbers(read=read))))
    assert len(read) <= 4


async def test_default_window_keeps_batches_full_with_no_task_for_each_request():
    sizes, pause = [], threading.Event()

    @model(**NUMBERS, max_batch_size=128)
    def slow(x):
        sizes.append(len(x))
        pause.wait(0.03)
        return {"y": x}

    async with Server(models=[slow]) as server:
        tasks = asyncio.all_tasks()
        async for _ in server.map("slow", numbers(128 * 12)):
            assert asyncio.all_tasks() == tasks
    assert sizes.count(128) >= 9


async def test_unordered_responses_come_as_they_finish(held):
    server, events, _ = held
    async with server.map("hold", numbers(3), ordered=False) as results:
        for n in 2, 0, 1:
            events[n].set()
            assert (await anext(results)).position == n


async def test_source_that_waits_for_a_response_is_not_a_deadlock(server):
    queue = asyncio.Queue()

    async def requests():
        n = 1
        while n < 100:
            yield {"x": [n]}
            n = await queue.get()

    async for response in server.map("double", requests()):
        queue.put_nowait(response["y"][0])
    assert response["y"][0] == 128


@pytest.mark.parametrize(
    ("bad", "kind"), [({"x": [-1]}, InternalError), ({"z": 1}, ValueError), (7, ValueError)]
)
async def test_error_is_raised_or_returned_at_its_place(server, bad, kind):
    requests, seen = [*numbers(20), bad, *numbers(5)], []
    with pytest.raises(kind) as raised:
        async for response in server.map("double", requests):
            seen.append(response.position)
    assert (seen, raised.value.position) == (list(range(20)), 20)

    results = [each async for each in server.map("double", requests, return_exceptions=True)]
    assert [each.position for each in results] == list(range(26))
    assert [each.position for each in results if isinstance(each, kind)] == [20]


@sources
async def test_error_of_the_source_comes_after_the_responses_before_it(server, source):
    seen = []
    with pytest.raises(ZeroDivisionError):
        async for response in server.map("double", source({"x": [6 // n]} for n in (3, 2, 0))):
            seen.append(response["y"][0])
    assert seen == [4, 6]


async def test_endless_bad_requests_leave_the_loop_running(server):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            async for _ in server.map("double", itertools.repeat({}), return_exceptions=True):
                pass


async def test_slow_source_holds_up_neither_the_loop_nor_the_first_response(server):
    read = []
    requests = (time.sleep(0.01) or request for request in numbers(read=read))
    await anext(server.map("double", requests, concurrency=1000))
    assert len(read) < 200


async def test_timeout_is_returned_with_its_position(held):
    server, events, _ = held
    events[0].set()
    results = server.map("hold", numbers(2), timeout=0.5, return_exceptions=True)
    first, second = [each async for each in results]
    assert (first["y"], type(second), second.position) == (0, TimeoutError, 1)


@sources
async def test_leaving_the_loop_cancels_the_rest(held, source):
    server, events, running = held
    events[0].set()
    async for _ in server.map("hold", source(numbers()), concurrency=10):
        await eventually(lambda: len(running) == 9)
        break
    await eventually(lambda: not running)
    await eventually(lambda: asyncio.all_tasks() == {asyncio.current_task()})


async def test_map_that_was_cut_short_never_looks_whole(held):
    server, _, running = held
    results = server.map("hold", numbers(3))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(results), 0.02)
    await eventually(lambda: not running)
    with pytest.raises(asynctriton.RequestCancelledError):
        await anext(results)


@pytest.mark.parametrize("rows", [4, 20])
async def test_source_may_reuse_its_array(server, rows):
    array = np.zeros(rows, np.int64)
    requests = (array.fill(n) or {"x": array} for n in range(300))
    async for response in server.map("double", requests):
        assert response["y"].tolist() == [2 * response.position] * rows


class OnlyDLPack:
    def __init__(self, values):
        array = np.array(values)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def in_chunks(values):
    return asynctriton.Chunks(np.array_split(np.array(values), 3))


@pytest.mark.parametrize("form", [list, np.array, OnlyDLPack, in_chunks])
async def test_request_over_max_batch_size_is_split_and_joined(server, form):
    rows = {"x": form(range(1003))}
    [response] = [each async for each in server.map("double", [rows], request_id="big")]
    assert response["y"].tolist() == list(range(0, 2006, 2))
    assert (response.position, response.id, response.model) == (0, "big", "double")
    with pytest.raises(InvalidArgumentError, match=r"server\.map"):
        await server.infer("double", rows)


async def test_parts_run_at_once_and_one_timeout_covers_them_all(held):
    server, _, running = held
    results = server.map("hold", [{"x": range(200)}], concurrency=1, timeout=0.5)
    reading = asyncio.ensure_future(anext(results))
    await eventually(lambda: len(running) == 64)
    with pytest.raises(TimeoutError):
        await reading
    await eventually(lambda: not running)


async def test_split_request_for_a_gpu_is_refused_and_not_answered_on_the_host(server):
    with pytest.raises(asynctriton.UnsupportedError, match="joined on the host"):
        await anext(server.map("double", [{"x": np.arange(20)}], device="cuda"))


async def test_failed_part_fails_its_request_alone(server):
    requests = [{"x": [*range(50), -1]}, {"x": range(50)}]
    bad, good = [each async for each in server.map("double", requests, return_exceptions=True)]
    assert "a negative number" in str(bad)
    assert len(good["y"]) == 50


async def test_inputs_with_unequal_rows_are_not_split():
    @model(inputs={"a": Spec("int64"), "b": Spec("int64")}, outputs={}, max_batch_size=4)
    def pair(a, b):
        return {}

    async with Server(models=[pair]) as server:
        with pytest.raises(InvalidArgumentError, match="'a': 8, 'b': 4"):
            await anext(server.map("pair", [{"a": range(8), "b": range(4)}]))


async def test_wrong_arguments_are_named(server):
    with pytest.raises(InvalidArgumentError, match="an iterable with the inputs of each request"):
        server.map("double", {"x": [1]})
    with pytest.raises(InvalidArgumentError, match="concurrency"):
        server.map("double", [], concurrency=0)
    with pytest.raises(TypeError, match="timeot"):
        server.map("double", [], timeot=1)
    with pytest.raises(asynctriton.NotFoundError, match="did you mean 'double'"):
        await anext(server.map("duble", numbers(), return_exceptions=True))
