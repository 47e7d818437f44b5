"""Worker processes that die, hang, can't start, or lose their parent."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import worker_models as models
from python_folders import PROCESSES, write_python
from support import ROOT, eventually

from asynctriton import InternalError, Server, TritonError, UnavailableError, model

pytestmark = pytest.mark.one_loop
ONE = {"x": [1]}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


async def pid_of(server, name="actions"):
    return (await server.infer(name, ONE, timeout=20))["y"].item()


@pytest.fixture(autouse=True)
def no_descriptor_leaks():
    yield
    links = [link.readlink() for link in Path("/proc/self/fd").iterdir() if link.exists()]
    assert not [link for link in links if "asynctriton-worker" in str(link)]


@pytest.mark.parametrize(("action", "reason"), [("crash", "Segmentation"), ("exit", "status 3")])
async def test_a_death_fails_the_running_request_and_not_the_queued(action, reason):
    async with Server(models=[models.actions]) as server:
        before = await pid_of(server)
        fatal = server.infer("actions", ONE, parameters={"do": action})
        error, after = await asyncio.gather(fatal, pid_of(server), return_exceptions=True)
        assert isinstance(error, InternalError) and reason in str(error)
        assert after != before
    assert not is_running(before) and not is_running(after)


@pytest.mark.parametrize("batching", models.batches, ids=["plain", "async"])
async def test_a_crash_fails_its_whole_batch_once(batching, caplog):
    async with Server(models=[batching]) as server:
        for rows, failures in ([1, -2, 3, 4], 4), ([1, 2, 3, 4], 0):
            calls = [server.infer("m", {"x": [[row]]}) for row in rows]
            results = await asyncio.gather(*calls, return_exceptions=True)
            assert sum(isinstance(result, InternalError) for result in results) == failures
    assert caplog.text.count("Segmentation") == 1


async def test_a_worker_killed_while_idle_costs_no_request():
    async with Server(models=[models.actions]) as server:
        os.kill(before := await pid_of(server), signal.SIGSTOP)
        sent = asyncio.create_task(pid_of(server))
        await asyncio.sleep(0.05)
        os.kill(before, signal.SIGKILL)
        os.kill(second := await sent, signal.SIGKILL)
        assert await pid_of(server) not in (before, second)


async def test_a_sequence_whose_state_died_fails_and_a_new_one_works():
    async with Server(models=[models.total]) as server:
        async with server.sequence("total") as bystander:
            await bystander.infer(ONE)
            with pytest.raises(InternalError, match="Segmentation"):
                async with server.sequence("total") as fatal:
                    await fatal.infer({"x": [-1]})
            with pytest.raises(InternalError, match="state was lost"):
                await bystander.infer(ONE)
        async with server.sequence("total") as fresh:
            await fresh.infer(ONE)
            assert (await fresh.infer(ONE))["y"][0] == 2


async def test_a_replacement_that_cannot_start_is_tried_again(tmp_path):
    fussy = model(**models.REMOTE)(functools.partial(models.Fussy, tmp_path))
    async with Server() as server:
        with pytest.raises(TritonError, match="FileNotFoundError") as caught:
            await server.load(fussy)
        assert "in __init__" in str(caught.value.__cause__.__cause__)
        (tmp_path / "may_start").touch()
        await server.load(fussy)
        (tmp_path / "may_start").unlink()
        os.kill(await pid_of(server, "Fussy"), signal.SIGKILL)
        with pytest.raises(InternalError, match="FileNotFoundError"):
            await pid_of(server, "Fussy")
        (tmp_path / "may_start").touch()
        pid = await pid_of(server, "Fussy")
        await server.unload("Fussy")
        await eventually(lambda: not is_running(pid))
        assert (tmp_path / "closed").exists()


async def test_closing_kills_a_worker_that_is_stuck(tmp_path):
    async with Server(models=[models.actions], close_timeout=0) as server:
        pid = await pid_of(server)
        parameters = {"do": "spin", "folder": str(tmp_path)}
        stuck = asyncio.create_task(server.infer("actions", ONE, parameters=parameters))
        await eventually((tmp_path / "started").exists)
    with pytest.raises(UnavailableError):
        await stuck
    await eventually(lambda: not is_running(pid))


async def test_a_model_py_that_crashes_is_replaced(tmp_path):
    methods = """
        def execute(self, requests):
            if x(requests[0]) < 0:
                __import__("worker_models").segfault()
            return [y([__import__("os").getpid()])]
    """
    write_python(tmp_path, "m", methods, PROCESSES)
    async with Server(tmp_path) as server:
        before = await pid_of(server, "m")
        with pytest.raises(InternalError, match="Segmentation"):
            await server.infer("m", {"x": [-1]})
        assert await pid_of(server, "m") != before


async def test_a_function_that_a_worker_cannot_import_is_refused():
    with pytest.raises(TritonError, match="top level of a module"):
        await Server(models=[model(**models.REMOTE, name="m")(lambda x: {"y": x})]).start()


SCRIPT = """
    import asyncio, ctypes, os
    import numpy as np
    from asynctriton import Server, Spec, model

    @model(inputs={"x": Spec("int64", (-1,))}, outputs={}, processes=True)
    def stuck(x):
        print(os.getpid())
        ctypes.PyDLL(None).sleep(60)

    async def main():
        async with Server(models=[stuck]) as server:
            await server.infer("stuck", {"x": np.arange(10**6)})

    if GUARD:
        asyncio.run(main())
"""


def start_script(folder, guard):
    (folder / "script.py").write_text(textwrap.dedent(SCRIPT).replace("GUARD", guard))
    return subprocess.Popen(
        [sys.executable, folder / "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(folder), "PYTHONPATH": str(ROOT)},
    )


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_stuck_worker_dies_with_its_parent_and_never_uses_dev_shm(tmp_path, ending):
    with start_script(tmp_path, "__name__ == '__main__'") as parent:
        try:
            worker = int(parent.stdout.readline())
            maps = Path(f"/proc/{worker}/maps").read_text()
            assert "memfd:asynctriton-worker" in maps and "/dev/shm" not in maps
        finally:
            parent.send_signal(ending)
        deadline = time.monotonic() + 10
        while is_running(worker):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    with start_script(tmp_path, "True") as parent:
        assert "must start its server under `if __name__" in parent.communicate(timeout=60)[1]
    assert parent.returncode == 1
