import asyncio
import weakref

import numpy as np
import pytest
from support import eventually

import asynctriton
from asynctriton import InternalError, InvalidArgumentError, RequestCancelledError, UnavailableError

X = {"x": [1.0]}


def flow(server, count, mode="stream", inputs=X, **keywords):
    return server.stream("flow", inputs, parameters={"mode": mode, "count": count}, **keywords)


async def indices(stream, into):
    async for response in stream:
        into.append(response.parameters["index"])
    return into


@pytest.mark.parametrize("mode", ["stream", "stream_then_empty"])
@pytest.mark.parametrize("count", [0, 1, 2000])
async def test_responses_come_in_order_without_the_empty_final(server, mode, count):
    assert await indices(flow(server, count, mode), []) == list(range(count))


async def test_a_plain_model_streams_its_one_response(server):
    assert [each["x_out"][0] async for each in server.stream("echo", X)] == [1]


async def test_an_error_without_final_is_raised_in_place_and_cancels(server, probe):
    stream = flow(server, 3, "stream_then_error")
    with pytest.raises(InternalError, match="the stream broke"):
        await indices(stream, seen := [])
    assert seen == [0, 1, 2]
    await eventually(lambda: probe.cancels_seen)
    assert await anext(stream, None) is None


async def test_infer_returns_the_one_response_of_a_decoupled_model(server):
    assert await server.infer("flow", X, parameters={"mode": "stream", "count": 1})
    for count, came in (0, "no response"), (10**9, "more than one response"):
        with pytest.raises(InvalidArgumentError, match=rf"{came}.*server.stream\(\)"):
            await server.infer("flow", X, parameters={"mode": "stream", "count": count})


async def test_a_model_that_outruns_its_reader_is_cancelled_after_what_was_buffered(serve, probe):
    async with serve(stream_buffer=100_000) as server, flow(server, 10**9) as stream:
        await eventually(lambda: probe.cancels_seen)
        assert server.pool.stats()["cpu"].peak < 110_000
        with pytest.raises(UnavailableError, match="100,000 bytes ahead of its reader"):
            await indices(stream, seen := [])
    assert len(seen) > 100 and seen == list(range(len(seen)))


async def test_one_response_may_exceed_the_buffer(serve):
    async with serve(stream_buffer=1000) as server:
        assert await indices(flow(server, 1, inputs={"x": np.ones(9999, "f")}), []) == [0]


async def test_a_stream_submits_on_first_use(server):
    stream = flow(server, 1, "stream_then_hold")
    assert asynctriton.live_objects()["requests"] == 0
    async with stream:
        assert asynctriton.live_objects()["requests"] == 1


@pytest.mark.parametrize("leave", ["break", "raise", "aclose", "block", "drop"])
async def test_leaving_a_stream_cancels_its_request(server, probe, leave):
    stream = flow(server, 1, "stream_then_hold")
    watcher = weakref.ref(stream)
    match leave:
        case "break":
            async for _ in flow(server, 1, "stream_then_hold"):
                break
        case "raise":
            with pytest.raises(ZeroDivisionError):
                async for _ in flow(server, 1, "stream_then_hold"):
                    raise ZeroDivisionError
        case "aclose":
            await anext(stream)
            await stream.aclose()
            await stream.aclose()
            assert await anext(stream, None) is None
        case "block":
            async with stream:
                pass
        case "drop":
            await anext(stream)
            del stream
            assert watcher() is None
    await eventually(lambda: probe.cancels_seen)


async def test_the_timeout_covers_the_whole_stream(server, probe):
    with pytest.raises(TimeoutError, match="'flow' did not finish in 0.2 s"):
        await indices(flow(server, 2, "stream_then_hold", timeout=0.2), seen := [])
    assert seen == [0, 1]
    await eventually(lambda: probe.cancels_seen)


async def test_a_stream_whose_read_was_cancelled_never_looks_whole(server):
    stream = flow(server, 0, "stream_then_hold")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)
    with pytest.raises(RequestCancelledError):
        await anext(stream)


async def test_a_full_buffer_does_not_starve_other_tasks(server):
    async with flow(server, 30_000) as stream:
        await eventually(lambda: asynctriton.live_objects()["requests"] == 0)
        reader = asyncio.create_task(indices(stream, seen := []))
        await eventually(lambda: seen)
        reader.cancel()
        await asyncio.wait([reader])
    assert len(seen) < 30_000


async def test_two_readers_at_once_are_refused(server):
    async with flow(server, 0, "stream_then_hold") as stream:
        first = asyncio.create_task(anext(stream), eager_start=True)
        with pytest.raises(RuntimeError, match="already waiting"):
            await anext(stream)
    with pytest.raises(StopAsyncIteration):
        await first
