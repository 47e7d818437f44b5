import asyncio
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import eventually, run_python

from asynctriton import (
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    Server,
    Spec,
    Tracing,
    UnavailableError,
    live_objects,
    model,
)
from asynctriton.blocking import Client

X = {"x": [1.0]}
SCALARS = {"inputs": {"x": Spec("int32")}, "outputs": {"y": Spec("int32")}}


@pytest.fixture
def client(serve, probe):
    with Client(serve()) as client:
        yield client
        probe.let_go()


def wait_until(condition):
    asyncio.run(eventually(condition))


def test_each_of_many_threads_gets_its_own_answers(client):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: client.infer("echo", {"x": [n]})["x_out"].item(), range(500))
        assert list(answers) == list(range(500))


def test_errors_and_timeouts_are_raised_in_the_calling_thread(client):
    with pytest.raises(NotFoundError):
        client.infer("nothing", X)
    with pytest.raises(TimeoutError):
        client.infer("echo", X, parameters={"mode": "hold"}, timeout=0.01)
    with pytest.raises(InvalidArgumentError, match="a coroutine"):
        client.run(client.server.index)


def test_run_reaches_the_other_methods(client):
    client.run(client.server.unload("flow"))
    assert not client.run(client.server.is_ready("flow"))


def test_a_stream_gives_every_response_in_order_and_then_its_error(client):
    indices = []
    with pytest.raises(InternalError, match="the stream broke"):
        for response in client.stream(
            "flow", X, parameters={"mode": "stream_then_error", "count": 1000}
        ):
            indices.append(response.parameters["index"])
    assert indices == list(range(1000))


def test_leaving_a_stream_cancels_its_request(client, probe):
    for _ in client.stream("flow", X, parameters={"mode": "stream_then_hold", "count": 1}):
        break
    wait_until(lambda: probe.cancels_seen)


def test_a_slow_reader_holds_its_model_back():
    made = []

    @model(inputs={"x": Spec("int32")}, outputs={"y": Spec("uint8", (-1,))})
    def endless(x):
        while True:
            made.append(1)
            yield {"y": np.zeros(1 << 20, np.uint8)}

    with Client(Server(models=[endless], stream_buffer=2 << 20)) as client:
        stream = client.stream("endless", {"x": 1})
        next(stream)
        time.sleep(0.2)
        assert len(made) < 8
        stream.close()


@pytest.mark.parametrize(
    "call",
    [
        lambda client, **k: client.infer("echo", X, **k),
        lambda client, **k: next(client.stream("flow", X, **k)),
    ],
)
def test_ctrl_c_cancels_the_request_and_leaves_the_client_usable(client, probe, call):
    def interrupt():
        wait_until(lambda: probe.holding)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        call(client, parameters={"mode": "hold"})
    wait_until(lambda: probe.cancels_seen)
    assert client.infer("echo", X)["x_out"] == 1


async def test_a_client_of_a_running_server_fails_its_own_calls_and_leaves_it_open(server, probe):
    with Client(server) as client:
        held = asyncio.create_task(
            asyncio.to_thread(client.infer, "echo", X, parameters={"mode": "hold"})
        )
        await eventually(lambda: probe.holding)
    with pytest.raises(UnavailableError, match="client closed"):
        await held
    with pytest.raises(UnavailableError, match="not running"):
        client.infer("echo", X)
    assert (await server.infer("echo", X))["x_out"] == 1


def test_a_failed_start_leaves_no_thread(tmp_path):
    with pytest.raises(NotFoundError):
        Client(Server(tmp_path / "missing")).start()
    assert "asynctriton-client" not in [thread.name for thread in threading.enumerate()]


def test_an_async_model_that_calls_the_client_gets_an_error_and_not_a_hang():
    @model(**SCALARS)
    async def selfish(x):
        return client.infer("selfish", {"x": x})

    with (
        Client(Server(models=[selfish])) as client,
        pytest.raises(InvalidArgumentError, match="own loop"),
    ):
        client.infer("selfish", {"x": 1})


def test_a_forked_child_gets_an_error_and_an_unclosed_client_lets_the_process_exit():
    result = run_python("""
        import os, warnings
        from asynctriton import Server, UnavailableError
        from asynctriton.blocking import Client

        warnings.simplefilter("ignore", DeprecationWarning)
        client = Client(Server()).start()
        if os.fork() == 0:
            try:
                client.infer("any", {})
            except UnavailableError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "survive a fork" in result.stdout and (result.stderr, result.returncode) == ("", 0)


def test_more_threads_than_mailboxes_all_get_their_answers(client, probe):
    together = threading.Barrier(100)

    def ask(n):
        together.wait()
        return client.infer("echo", {"x": [n]}, parameters={"mode": "hold"})["x_out"].item()

    with ThreadPoolExecutor(100) as pool:
        answers = pool.map(ask, range(100))
        wait_until(lambda: live_objects()["requests"] == 100)
        mailboxes = live_objects()["mailboxes"]
        probe.let_go()
        assert list(answers) == list(range(100))
    assert mailboxes <= 65  # 64 to borrow, and the loop's.


def test_a_call_that_gets_no_descriptor_fails_alone(client):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            client.infer("echo", X)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert client.infer("echo", X)["x_out"] == 1


def test_a_thread_that_waits_for_admission_gets_its_turn_or_its_timeout(serve, probe):
    with Client(serve(max_in_flight=1)) as client, ThreadPoolExecutor(2) as pool:
        held = pool.submit(client.infer, "echo", X, parameters={"mode": "hold"})
        wait_until(lambda: probe.holding)
        patient = pool.submit(client.infer, "echo", X)
        with pytest.raises(TimeoutError):
            client.infer("echo", X, timeout=0.02)
        probe.let_go()
        assert held.result()["x_out"] == patient.result()["x_out"] == 1


def test_a_traced_call_gets_its_trace(client):
    traces = []
    assert client.infer("echo", X, trace=Tracing(traces.append))["x_out"] == 1
    assert traces[0].root.model == "echo"
