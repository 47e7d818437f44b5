import asyncio
import logging
import threading
import time
from pathlib import Path

import anyio
import numpy as np
import pytest
import uvloop
from support import eventually, probe_config, write_model

import asynctriton
from asynctriton import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    Server,
    Spec,
    TritonError,
    UnavailableError,
    model,
)

X = {"x": [1.0]}


def hold(server, mode="hold"):
    return asyncio.create_task(server.infer("echo", X, parameters={"mode": mode}), eager_start=True)


def nothing_is_live():
    return not any(asynctriton.live_objects().values())


async def test_servers_follow_one_another_quietly_and_leave_nothing(serve, capfd):
    def resources():
        return [len([*Path("/proc/self", kind).iterdir()]) for kind in ("fd", "task")]

    for turn in range(8):
        async with serve() as server:
            assert (await server.infer("echo", {"x": [turn]}))["x_out"][0] == turn
        assert nothing_is_live()
        if turn == 0:
            first = resources()
    await eventually(lambda: all(now <= then for now, then in zip(resources(), first, strict=True)))
    assert capfd.readouterr() == ("", "")


async def test_only_one_server_is_live_at_a_time(server):
    with pytest.raises(AlreadyExistsError, match="another server is live"):
        await Server().start()
    assert await server.infer("echo", X)


async def test_use_before_start_and_after_close_raises(serve):
    server = serve()
    with pytest.raises(UnavailableError, match="not started"):
        await server.infer("echo", X)
    await server.start()
    stream = server.stream("echo", X)
    await server.aclose()
    await server.aclose()
    for attempt in (
        server.infer("echo", X),
        anext(stream),
        server.load("echo"),
        server.unload("echo"),
    ):
        with pytest.raises(UnavailableError, match="closed"):
            await attempt


async def test_closing_lets_running_and_waiting_requests_finish(serve, probe):
    async with serve(max_in_flight=1) as server:
        tasks = [hold(server), hold(server)]
        asyncio.get_running_loop().call_later(0.05, probe.let_go)
    assert all(await asyncio.gather(*tasks))


async def test_closing_fails_what_is_left_at_the_deadline(serve):
    async with serve(max_in_flight=1, close_timeout=0.05) as server:
        tasks = [hold(server), hold(server)]
    for task in tasks:
        with pytest.raises(UnavailableError, match="closed before the request finished"):
            await task
    assert nothing_is_live()


async def test_closing_completes_when_its_task_is_cancelled(serve):
    await (server := serve()).start()
    request = hold(server)
    closing = asyncio.create_task(server.aclose(timeout=999), eager_start=True)
    closing.cancel()
    await asyncio.wait([closing, request])
    assert closing.cancelled() and isinstance(request.exception(), UnavailableError)
    assert nothing_is_live()


async def test_closing_completes_inside_a_cancelled_scope(serve):
    with anyio.CancelScope() as scope:
        async with serve() as server:
            scope.cancel()
            await server.infer("echo", X, parameters={"mode": "hold"})
    assert nothing_is_live()


@pytest.mark.parametrize("delay", [0, 0.001, 0.004])
async def test_a_cancelled_start_leaves_nothing(serve, delay):
    server = serve()
    with anyio.move_on_after(delay):
        async with server:
            await asyncio.Event().wait()
    assert nothing_is_live()


@pytest.mark.one_loop
async def test_a_stuck_model_holds_up_neither_the_close_nor_the_next_server(serve, caplog):
    gate = threading.Event()

    @model(inputs={"x": Spec("float32", (1,))}, outputs={"y": Spec("float32", (1,))})
    def stuck(x):
        gate.wait()
        return {"y": x}

    async with Server(models=[stuck], close_timeout=0) as server:
        request = asyncio.create_task(server.infer("stuck", X))
        await eventually(lambda: asynctriton.live_objects()["jobs"])
    assert isinstance(request.exception(), UnavailableError)
    assert "still running" in caplog.text
    async with serve() as server:
        gate.set()
        await eventually(lambda: asynctriton.live_objects()["models"] == 0)
        assert await server.infer("echo", X)


async def test_a_forgotten_server_warns_and_closes(serve):
    await (server := serve()).start()
    with pytest.warns(ResourceWarning, match="never closed"):
        del server
    async with serve() as server:
        assert await server.infer("echo", X)


async def test_outputs_outlive_later_requests_an_unload_and_the_close(serve):
    async with serve() as server:
        sizes = 1, 1000, 1_000_000
        kept = [(await server.infer("echo", {"x": np.full(n, 7, "f")}))["x_out"] for n in sizes]
        for n in sizes:
            await server.infer("echo", {"x": np.zeros(n, "f")})
        await server.unload("echo")
    assert all((array == 7).all() and array.flags.writeable for array in kept)
    del kept
    assert nothing_is_live() and server.pool.stats()["cpu"].cached == 0


async def test_several_loops_share_one_server_and_its_limits(serve):
    async def work(base):
        answers = await asyncio.gather(
            *(server.infer("echo", {"x": [base + n]}) for n in range(300))
        )
        assert [each["x_out"][0] for each in answers] == [base + n for n in range(300)]

    async with serve(max_in_flight=3) as server:
        runners = asyncio.run, uvloop.run, asyncio.run
        threads = [asyncio.to_thread(run, work(1000 * n)) for n, run in enumerate(runners)]
        await asyncio.gather(work(5000), *threads)


async def test_a_close_during_a_loops_first_request_leaves_no_mailbox(server):
    home = asyncio.get_running_loop()

    class OvertakenLoop(asyncio.SelectorEventLoop):
        def add_reader(self, *arguments):
            asyncio.run_coroutine_threadsafe(server.aclose(), home).result()
            super().add_reader(*arguments)

    async def ask():
        with pytest.raises(UnavailableError, match="closed"):
            await server.infer("echo", {"x": [1.0]})

    await asyncio.to_thread(asyncio.run, ask(), loop_factory=OvertakenLoop)
    assert asynctriton.live_objects()["mailboxes"] == 0


async def test_requests_of_a_loop_that_has_closed_are_cancelled(server, probe):
    def abandon():
        async def submit():
            return await server.stream("echo", X, parameters={"mode": "hold"}).__aenter__()

        return asyncio.run(submit())

    stream = await asyncio.to_thread(abandon)
    await eventually(lambda: probe.cancels_seen)
    await eventually(nothing_is_live)
    with pytest.raises(asynctriton.RequestCancelledError, match="event loop has closed"):
        await anext(stream)


async def test_reloads_fail_no_request(server, repository):
    async def ask(n):
        while not reloading.done():
            assert (await server.infer("echo", {"x": [n]}))["x_out"][0] == n

    async def reload():
        for version in range(2, 12):
            write_model(repository, "echo", None, [version])
            await server.load("echo")

    reloading = asyncio.create_task(reload())
    await asyncio.gather(reloading, *map(ask, range(8)))
    assert (await server.infer("echo", X)).version == 11


async def test_unload_lets_requests_finish_and_refuses_new_ones(server, probe):
    request = hold(server)
    unloading = asyncio.create_task(server.unload("echo"))
    await eventually(lambda: server.models == ["flow"])
    with pytest.raises(NotFoundError):
        await server.infer("echo", X)
    probe.let_go()
    await unloading
    assert await request
    await server.load("echo")
    assert await server.infer("echo", X)


async def test_unload_fails_what_is_left_at_the_deadline(server):
    request = hold(server)
    await server.unload("echo", timeout=0.01)
    with pytest.raises(UnavailableError, match="'echo' was unloaded"):
        await request


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("broken", probe_config(), "the weights are missing"),
        ("typo", probe_config(extra="max_bach_size: 1"), 'no field named "max_bach_size"'),
        ("flat", probe_config(x=("FP32", [])), "must specify 'dims'"),
        ("alien", probe_config().replace("probe", "alien"), "unable to find backend library"),
    ],
)
async def test_a_model_that_fails_to_load_gives_the_reason(serve, repository, name, config, reason):
    write_model(repository, name, config)
    with pytest.raises(TritonError, match=reason):
        await serve().start()
    assert nothing_is_live()


async def test_a_failed_reload_keeps_the_old_model(server, repository):
    time.sleep(0.01)  # Triton goes by the file's time.
    write_model(repository, "echo", "nonsense")
    with pytest.raises(TritonError, match="nonsense"):
        await server.load("echo")
    assert await server.infer("echo", X)


async def test_a_missing_folder_is_named_and_hidden_ones_are_skipped(serve, repository):
    with pytest.raises(NotFoundError, match="nowhere"):
        await Server(Path("nowhere")).start()
    (repository / ".ipynb_checkpoints").mkdir()
    async with serve() as server:
        assert server.models == ["echo", "flow"]
    with pytest.raises(InvalidArgumentError, match="timeout"):
        await server.aclose(timeout=-1)


async def test_tritons_log_goes_to_logging(serve, caplog):
    caplog.set_level(logging.INFO, "asynctriton.triton")
    async with serve():
        pass
    assert (
        "asynctriton.triton",
        logging.INFO,
        "successfully loaded 'echo'",
    ) in caplog.record_tuples
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
