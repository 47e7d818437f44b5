import asyncio
import pickle
import threading
import weakref

import numpy as np
import pytest
from support import eventually

from asynctriton import (
    InternalError,
    InvalidArgumentError,
    Server,
    Spec,
    Step,
    UnavailableError,
    current_context,
    ensemble,
    model,
    stepwise,
)

SPECS = {"inputs": {"n": Spec("int64")}, "outputs": {"i": Spec("int64")}}
FOREVER = 1 << 60


@pytest.fixture(params=[False, True], ids=["own loop", "iterative"])
def served(request):
    """Makes a Server with a step function as the model "m", in each way of running one."""

    def serve(step, slots=8, instances=1, **options):
        made = stepwise(
            **SPECS, name="m", slots=slots, instances=instances, iterative=request.param
        )
        return Server(models=[made(step)], **options)

    return serve


def advance(request):
    request.state = (request.state or 0) + 1
    request.emit({"i": request.state})
    if request.state == request.inputs["n"]:
        request.finish()


def count(requests):
    for request in requests:
        advance(request)


@stepwise(**SPECS)
def counter(requests):
    count(requests)


def tracked():
    """A counting model that records who has state, and the size of each step."""

    class Tracked:
        live, sizes, closed = set(), [], []

        def start(self, request):
            self.live.add(request)

        def __call__(self, requests):
            self.sizes.append(len(requests))
            count(requests)

        def stop(self, request):
            self.live.remove(request)

        def close(self):
            self.closed.append(len(self.live))

    return Tracked


async def collect(server, n, name="m", **keywords):
    return [int(response["i"]) async for response in server.stream(name, {"n": n}, **keywords)]


def upto(n):
    return list(range(1, n + 1))


async def test_each_request_gets_its_own_items_in_order_within_the_limit_on_slots(served):
    async with served(step := tracked(), slots=3) as server:
        answers = await asyncio.gather(*(collect(server, n) for n in range(50, 70)))
    assert answers == [upto(n) for n in range(50, 70)]
    assert max(step.sizes) <= 3
    assert step.closed == [0]


async def test_a_request_joins_at_the_next_step_and_a_cancelled_one_is_not_in_it():
    steps, go, dropped = [], threading.Semaphore(0), threading.Event()

    @stepwise(**SPECS, name="m")
    def step(requests):
        for request in requests:
            request.state = request.state or threading.Event()
            weakref.finalize(request.state, dropped.set)
        steps.append([request.id for request in requests])
        go.acquire(timeout=10)

    async def next_step():
        seen = len(steps)
        go.release()
        await eventually(lambda: len(steps) > seen)
        return steps[-1]

    async with Server(models=[step]) as server:
        async with server.stream("m", {"n": 1}, request_id="a") as first:
            await eventually(lambda: steps)
            async with server.stream("m", {"n": 1}, request_id="b"):
                await asyncio.sleep(0.2)  # For Triton to hand it over.
                assert await next_step() == ["a", "b"]
                await first.aclose()
                assert await next_step() == ["b"]
                assert dropped.is_set()
        go.release()


async def test_a_paused_reader_holds_up_nobody_and_loses_nothing(served):
    async with served(step := tracked(), slots=1, stream_buffer=4096) as server:
        unread = server.stream("m", {"n": 500})
        async with unread:
            assert await collect(server, 100) == upto(100)
            assert len(step.sizes) < 300
            assert [int(response["i"]) async for response in unread] == upto(500)


async def test_a_cancelled_request_that_waits_for_a_slot_never_starts(served):
    started = []

    class Idle:
        def start(self, request):
            started.append(request.id)

        def __call__(self, requests):
            threading.Event().wait(0.001)

    async with served(Idle, slots=1) as server, server.stream("m", {"n": 1}, request_id="a"):
        with pytest.raises(TimeoutError):
            await collect(server, 1, timeout=0.05, request_id="b")
    assert started == ["a"]


def raises_in_the_loop(requests):
    for request in requests:
        if request.id and request.state == 5:
            raise SystemExit("bad request")
        advance(request)


def raises_after_emitting(requests):
    for request in requests:
        advance(request)
        if request.id and request.state == 5:
            raise KeyError("bad request")


def raises_in_a_guarded_first_pass(requests):
    for request in requests:
        with request:
            if request.id and request.state == 5:
                raise KeyError("bad request")
    count(requests)


def emits_the_wrong_output(requests):
    for request in list(requests):
        if request.id and request.state == 5:
            request.emit({"bad request": 1})
        advance(request)


@pytest.mark.parametrize(
    "step",
    [
        raises_in_the_loop,
        raises_after_emitting,
        raises_in_a_guarded_first_pass,
        emits_the_wrong_output,
    ],
)
async def test_a_request_that_raises_fails_alone_after_what_it_emitted(served, step):
    async def bad():
        seen = []
        with pytest.raises(InternalError, match="bad request") as caught:
            async for response in server.stream("m", {"n": FOREVER}, request_id="bad"):
                seen.append(int(response["i"]))
        assert caught.value.__cause__.__traceback__
        return seen

    async with served(step, stream_buffer=4096) as server:
        answers = await asyncio.gather(collect(server, 200), bad(), collect(server, 200))
    assert answers == [upto(200), upto(5), upto(200)]


async def test_a_request_whose_step_was_half_done_fails_and_never_skips_an_item():
    @stepwise(**SPECS, name="m")
    def step(requests):
        if len(requests) < 3 and requests[0].state is None:
            return
        for request in requests:
            request.state = (request.state or 0) + 1
        for request in requests:
            if request.id:
                raise KeyError("bad request")
            request.emit({"i": request.state})
            if request.state == 3:
                request.finish()

    async with Server(models=[step]) as server:
        calls = (collect(server, 3, request_id=id) for id in (None, "bad", None))
        before, bad, after = await asyncio.gather(*calls, return_exceptions=True)
    assert before == upto(3)
    assert isinstance(bad, InternalError) and isinstance(after, InternalError)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda requests: 1 / 0, "ZeroDivisionError"),
        (lambda requests: [{"i": 1} for _ in requests], "returns nothing"),
        (lambda: None, "positional argument"),
    ],
)
async def test_a_step_that_is_itself_broken_leaves_no_caller_waiting(served, step, message):
    async with served(step) as server:
        for _ in range(2):
            with pytest.raises(InternalError, match=message):
                await collect(server, 1)


async def test_errors_in_start_and_stop_cost_no_slot(served, caplog):
    class Fussy:
        def start(self, request):
            if request.inputs["n"] < 1:
                raise InvalidArgumentError("n must be positive")

        __call__ = staticmethod(count)

        def stop(self, request):
            raise KeyError("tidying up")

    async with served(Fussy, slots=1) as server:
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match="n must be positive"):
                await collect(server, 0)
            assert await collect(server, 2) == upto(2)
    assert caplog.text.count("KeyError: 'tidying up'") == 2
    caplog.clear()


@pytest.mark.one_loop
async def test_every_slot_is_free_after_ten_thousand_requests_half_of_them_cancelled(served):
    async def caller(first):
        for index in range(first, 10_000, 50):
            if index % 2:
                assert await collect(server, 2) == upto(2)
                continue
            async with server.stream("m", {"n": FOREVER if index % 4 else 2}) as stream:
                for _ in range(index % 3):
                    await anext(stream)

    async with served(step := tracked(), stream_buffer=1024) as server:
        await asyncio.gather(*map(caller, range(50)))
        await eventually(lambda: not step.live)
        # As many as Triton has slots for an iterative model, unless it has lost one.
        streams = [server.stream("m", {"n": FOREVER}) for _ in range(512)]
        async with asyncio.timeout(30):
            await asyncio.gather(*map(anext, streams))
        for stream in streams:
            await stream.aclose()


@pytest.mark.one_loop
async def test_more_requests_than_tritons_batcher_can_safely_hold_all_finish(served):
    async with served(count, slots=2000, max_in_flight=2000) as server:
        assert await asyncio.gather(*(collect(server, 5) for _ in range(2000))) == [upto(5)] * 2000


async def test_closing_fails_paused_and_running_requests_and_stops_each(served):
    async with served(step := tracked(), slots=1, stream_buffer=1024, close_timeout=0) as server:
        streams = [server.stream("m", {"n": FOREVER}) for _ in range(3)]
        await asyncio.gather(*map(anext, streams))
    for stream in streams:
        with pytest.raises(UnavailableError):
            async for _ in stream:
                pass
    assert step.closed == [0]


async def test_a_reload_lets_running_requests_finish_on_the_old_model(served):
    async with served(count, stream_buffer=1024) as server:
        stream = server.stream("m", {"n": 100})
        await anext(stream)
        loading = asyncio.create_task(server.load(stepwise(**SPECS, name="m")(count)))
        await asyncio.wait([loading], timeout=1)
        assert [int(response["i"]) async for response in stream] == upto(100)[1:]
        await loading
        assert await collect(server, 3) == upto(3)


async def test_instances_share_the_requests(served):
    threads = set()

    def step(requests):
        threads.add(threading.get_ident())
        count(requests)

    async with served(step, instances=2, stream_buffer=1024) as server:
        assert await asyncio.gather(*(collect(server, 50) for _ in range(8))) == [upto(50)] * 8
    assert len(threads) == 2


async def test_parameters_go_both_ways_and_a_step_can_call_another_model(served):
    @model(inputs={"x": Spec("int64")}, outputs={"y": Spec("int64")})
    def double(x):
        return {"y": 2 * x}

    def step(requests):
        for request in requests:
            if request.state:
                request.response_parameters["reason"] = request.parameters["why"]
                request.finish()
            else:
                request.state = current_context().infer("double", {"x": request.inputs["n"]})
                request.emit({"i": request.state["y"]})

    async with served(step) as server:
        await server.load(double)
        item, end = [each async for each in server.stream("m", {"n": 4}, parameters={"why": "so"})]
    assert (item["i"], item.parameters, end.parameters) == (8, {}, {"reason": "so"})


async def test_leaving_an_ensembles_stream_ends_its_stepwise_step(served):
    async with served(step := tracked(), stream_buffer=1024) as server:
        await server.load(
            ensemble("outer", [Step("m", inputs={"n": "n"}, outputs={"i": "i"})], **SPECS)
        )
        assert await collect(server, 5, "outer") == upto(5)
        async for _ in server.stream("outer", {"n": FOREVER}):
            break
        await eventually(lambda: not step.live)


async def test_a_model_may_reuse_the_array_that_it_emits():
    buffer = np.zeros((), np.int64)

    @stepwise(**SPECS, name="m")
    def step(requests):
        for request in requests:
            for buffer[...] in upto(3):
                request.emit({"i": buffer})
            request.finish()

    async with Server(models=[step]) as server:
        assert await collect(server, 0) == upto(3)


def test_a_step_that_could_never_run_is_refused():
    async def waits(requests): ...

    def yields(requests):
        yield

    for step in waits, yields:
        with pytest.raises(InvalidArgumentError, match="plain function"):
            stepwise(**SPECS)(step)
    with pytest.raises(InvalidArgumentError, match="slots"):
        stepwise(**SPECS, slots=0)(count)


def test_a_stepwise_model_pickles_by_name():
    assert pickle.loads(pickle.dumps(counter)) is counter
