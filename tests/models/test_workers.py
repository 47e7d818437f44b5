"""A model in a worker process behaves as it does inside the server."""

import asyncio
import os
import time
import traceback

import numpy as np
import pytest
import worker_models as models
from python_folders import DECOUPLED, ITERATIVE, PROCESSES, values, write_python
from support import eventually

from asynctriton import InternalError, InvalidArgumentError, NotFoundError, Server, TritonError

pytestmark = pytest.mark.one_loop
CALLEES = [models.double_inside, models.count_inside]
each_batching = pytest.mark.parametrize("model", models.batches, ids=["plain", "async"])
each_counter = pytest.mark.parametrize("model", models.counters, ids=["plain", "async"])


@pytest.fixture
async def do(tmp_path):
    async with Server(models=[models.actions, *CALLEES]) as server:

        def do(action, x=(1,), **keywords):
            parameters = {"do": action, "folder": str(tmp_path)}
            return server.infer("actions", {"x": x}, parameters=parameters, **keywords)

        do.server = server
        yield do


async def test_tensors_of_every_size_come_back_whole(do):
    assert (await do("pid"))["y"].item() != os.getpid()
    for size in 0, 1, 2047, 2049, 10**6, 5000, 3 * 10**6, 10**6:
        x = np.arange(size)
        for response in await asyncio.gather(*(do("echo", x) for _ in range(3))):
            assert np.array_equal(response["y"], x)
        assert np.array_equal((await do("reverse", x))["y"], x[::-1])


async def test_inputs_that_a_model_changes_and_keeps_are_never_overwritten(do):
    for number in range(100):
        response = await do("keep", x := np.full(10_000, number))
        assert x[-1] == number
    assert response["y"].tolist() == list(range(1, 101))


async def test_text_goes_both_ways_and_bad_text_fails_alone():
    async with Server(models=[models.shout]) as server:
        with pytest.raises(InvalidArgumentError, match="UTF-8"):
            await server.infer("shout", {"x": [b"\xff"]})
        assert (await server.infer("shout", {"x": ["é"] * 50_000})).texts("y") == ["É"] * 50_000


async def test_the_context_has_ids_parameters_metrics_and_other_models(do):
    response = await do("describe", request_id="r")
    assert (response.parameters["id"], response.parameters["do"]) == ("r", "describe")
    assert response["y"] == 1 and "worker_calls 1" in await do.server.metrics()
    assert (await do("call", [3]))["y"].tolist() == [0, 2, 4]
    with pytest.raises(NotFoundError, match="absent"):
        await do("call_absent")


async def test_an_exception_brings_the_workers_traceback_and_the_worker_lives(do):
    pid = (await do("pid"))["y"].item()
    for action, kind, cause in [
        ("value_error", InternalError, "ValueError"),
        ("not_found", NotFoundError, "NotFoundError"),
        ("system_exit", InternalError, "SystemExit"),
        ("unpicklable", InternalError, "Unpicklable"),
    ]:
        with pytest.raises(kind, match="no good") as caught:
            await do(action)
        assert type(caught.value.__cause__).__name__ == cause
        assert f"in {action}" in "".join(traceback.format_exception(caught.value.__cause__))
    for action, message in [
        ("none", "expected a mapping"),
        ("wrong_type", "expected int64"),
        ("wrong_name", "no output 'z'"),
        ("wrong_parameter", "lambda"),
    ]:
        with pytest.raises(InternalError, match=message):
            await do(action)
    assert (await do("pid"))["y"].item() == pid


async def test_a_running_function_sees_a_cancel(do, tmp_path):
    running = asyncio.create_task(do("wait_for_cancel"))
    await eventually((tmp_path / "started").exists)
    running.cancel()
    await do("pid", timeout=5)


@each_batching
async def test_a_bad_request_fails_alone_in_its_batch(model):
    async with Server(models=[model]) as server:
        for bad, message in (-1, "negative"), (-3, "expected int64"):
            calls = [server.infer("m", {"x": [x]}) for x in ([1], [bad], [3], [4, 5])]
            first, failed, third, last = await asyncio.gather(*calls, return_exceptions=True)
            assert [each["y"].tolist() for each in (first, third, last)] == [
                [[2]],
                [[6]],
                [[8, 10]],
            ]
            assert [each.parameters["first"] for each in (first, third, last)] == [1, 3, 4]
            assert isinstance(failed, InternalError) and message in str(failed)


async def test_async_requests_overlap_share_the_workers_and_can_be_cancelled(tmp_path):
    async with Server(models=[models.waiting, *CALLEES]) as server:

        def wait(number, seconds):
            parameters = {"folder": str(tmp_path)}
            return server.infer("waiting", {"x": [number, seconds]}, parameters=parameters)

        sleeper = asyncio.create_task(wait(-1, 60))
        await eventually((tmp_path / "started-1").exists)
        responses = await asyncio.gather(*(wait(number, 0) for number in range(20)))
        assert len({response["y"][0] for response in responses}) == 2
        assert responses[0]["y"][1:].tolist() == [0, 2, 4]
        sleeper.cancel()
        await eventually((tmp_path / "ended-1").exists)


@each_counter
async def test_a_generator_streams_raises_and_is_closed_on_cancel(model, tmp_path):
    async with Server(models=[model]) as server:

        def stream(*x):
            return server.stream("m", {"x": x}, parameters={"folder": str(tmp_path)})

        streams = [values(stream(1000, 1, -1)) for _ in range(4)]
        assert await asyncio.gather(*streams) == [list(range(1000))] * 4
        failing = stream(5, 1, 1)
        await anext(failing)
        with pytest.raises(InternalError, match="no good"):
            await anext(failing)
        async with stream(10**9, 1, -1) as endless:
            await anext(endless)
        await eventually((tmp_path / f"closed{10**9}").exists)


@each_counter
async def test_an_unread_stream_pauses_its_generator_and_no_other(model, tmp_path):
    async with Server(models=[model], stream_buffer=2**20) as server:
        parameters = {"folder": str(tmp_path)}
        async with server.stream("m", {"x": [200, 20_000, -1]}, parameters=parameters) as unread:
            other = server.stream("m", {"x": [500, 1, -1]}, parameters=parameters)
            assert await values(other) == list(range(500))
            resumed = time.monotonic()
            made = [(each["y"][-1], each.parameters["time"]) async for each in unread]
    assert [number for number, _ in made] == list(range(200))
    assert sum(moment < resumed for _, moment in made) < 20


async def test_each_sequence_has_its_state_and_frees_it():
    async with Server(models=[models.total]) as server:
        for _ in range(2):
            async with server.sequence("total") as first, server.sequence("total") as second:
                await first.infer({"x": [1]})
                await second.infer({"x": [10]})
                assert (await first.infer({"x": [2]}))["y"].tolist() == [3, 2]


async def test_a_model_py_streams_from_a_worker_that_alone_imports_it(tmp_path):
    methods = """
        sys.imported_here = True
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "z", "data_type": "TYPE_BOOL", "dims": [1], "optional": True})
            return config
        def initialize(self, args): self.kept = []
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            self.kept += [sender] * (x(requests[0]).size > 1)
            for value in x(requests[0]):
                sender.send(y([value], parameters={"open": True}))
            if x(requests[0]).size > 1:
                sender.send(flags=FINAL)
    """
    write_python(tmp_path, "m", methods, f"{DECOUPLED} {PROCESSES}")
    async with Server(tmp_path) as server:
        assert await values(server.stream("m", {"x": [1, 2], "z": True})) == [1, 2]
        with pytest.raises(TritonError, match="dropped the request"):
            await values(server.stream("m", {"x": [1]}))
    assert not hasattr(__import__("sys"), "imported_here")


async def test_a_model_py_reschedules_from_a_worker(tmp_path):
    methods = """
        def execute(self, requests):
            [request] = requests
            self.left = x(request).item() - 1 if request.flags() else self.left - 1
            if self.left:
                request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            request.get_response_sender().send(y([self.left]), 0 if self.left else FINAL)
    """
    write_python(tmp_path, "m", methods, f"{DECOUPLED} {ITERATIVE} {PROCESSES}")
    async with Server(tmp_path) as server:
        async with server.stream("m", {"x": [10**9]}) as endless:
            await anext(endless)
        assert await values(server.stream("m", {"x": [3]}, timeout=5)) == [2, 1, 0]
