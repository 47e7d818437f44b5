"""`asynctriton serve` and `asynctriton doctor`, as processes."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx2
import pytest
from llm import tiny_models
from support import run_python
from web.served import FLOATS, double, listening, words

from asynctriton import Server, Spec, model
from asynctriton.cli import main
from asynctriton.text import generator
from asynctriton.web.greeting import greeting

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
MODELS = """
import asyncio, pathlib, time
from asynctriton import Spec, model

@model(inputs={"count": Spec("int32")}, outputs={"tick": Spec("int32")})
async def ticks(count):
    for tick in range(int(count)):
        yield {"tick": tick}
        await asyncio.sleep(0.05)

@model(inputs={"x": Spec("int32")}, outputs={"x": Spec("int32")})
class Heavy:
    def __init__(self):
        print("loading", flush=True)
        time.sleep(0.3)
    def __call__(self, x):
        return {"x": x}
"""


@contextmanager
def started(folder, *arguments, **environment):
    (folder / "app.py").write_text(MODELS)
    command = [sys.executable, "-m", "asynctriton", "serve", "--port=0", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def address(process):
    return re.fullmatch(r"Serving on (http://127\.0\.0\.1:\d+)\n", process.stdout.readline())[1]


@contextmanager
def ticking(url, count):
    path = f"{url}/v2/models/ticks/generate_stream"
    with httpx2.stream("POST", path, json={"count": count}, trust_env=False) as response:
        yield (json.loads(line[6:]) for line in response.iter_lines() if line)


@needs_curl
def test_it_prints_its_models_and_a_curl_line_that_works_but_not_the_key(tmp_path):
    key = {"ASYNCTRITON_API_KEY": "sesame"}
    with started(tmp_path, "app:ticks", **key) as process:
        url = address(process)
        models, _, curl = [process.stdout.readline() for _ in range(3)]
        assert models == "  ticks: count INT32[1] -> tick INT32[1] (streams)\n"
        assert "sesame" not in curl
        answer = subprocess.check_output(curl, shell=True, env=os.environ | key, text=True)
        assert '"tick":0' in answer
        assert httpx2.get(f"{url}/v2", trust_env=False).status_code == 401


@needs_curl
@pytest.mark.one_loop
@pytest.mark.parametrize("kind", ["batched", "text", "stateful", "awkward", "large", "generator"])
async def test_the_curl_line_works_for_each_kind_of_model(kind, tmp_path):
    def echo(name="x", spec=FLOATS, **options):
        ports = {"inputs": {name: spec}, "outputs": {name: spec}}
        return model(name="echo", **ports, **options)(lambda **inputs: inputs)

    make = {
        "batched": lambda: double,
        "text": lambda: words,
        "stateful": lambda: echo(stateful=True),
        "awkward": lambda: echo("it's $(false)"),
        "large": lambda: echo(spec=Spec("uint8", (224, 224))),
        "generator": lambda: generator(tiny_models.write(tmp_path / "tiny")),
    }
    async with listening(server := Server(models=[make[kind]()])) as port:
        curl = (await greeting(server, f"http://127.0.0.1:{port}", None)).splitlines()[-1]
        answer = await asyncio.to_thread(subprocess.check_output, f"{curl} -sf", shell=True)
    assert b'"error"' not in answer and len(curl) < 300


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_new_work_lets_a_stream_finish_and_exits_0(tmp_path, stop):
    with started(tmp_path, "app:ticks") as process, ticking(url := address(process), 25) as events:
        next(events)
        process.send_signal(stop)
        time.sleep(0.5)
        with pytest.raises(httpx2.ConnectError):
            httpx2.get(f"{url}/v2", trust_env=False)
        assert [each["tick"] for each in events] == list(range(1, 25))
        assert (process.wait(10), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(("timeout", "signals"), [(0.2, 1), (100, 2)])
def test_the_deadline_or_a_second_signal_ends_a_stream_with_an_error(tmp_path, timeout, signals):
    with (
        started(tmp_path, "app:ticks", f"--shutdown-timeout={timeout}") as process,
        ticking(address(process), 1000) as events,
    ):
        for _ in range(signals):
            next(events), next(events)
            process.send_signal(signal.SIGINT)
        assert list(events)[-1] == {"error": "the server is shutting down"}
        assert (process.wait(10), process.stderr.read()) == (0, "")


def test_a_signal_while_models_load_exits_0(tmp_path):
    with started(tmp_path, "app:Heavy") as process:
        assert process.stdout.readline() == "loading\n"
        process.terminate()
        output, errors = process.communicate(timeout=10)
    assert (process.returncode, output, "Traceback" in errors) == (0, "", False)


def test_a_port_in_use_is_named_before_any_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with started(tmp_path, "app:Heavy", f"--port={port}") as process:
            output, errors = process.communicate(timeout=20)
    assert (process.returncode, output) == (1, "")
    assert f"can't listen on 127.0.0.1 port {port}" in errors and "Traceback" not in errors


def test_a_missing_extra_is_named():
    program = """
        import sys; sys.modules["uvicorn"] = None
        from asynctriton.cli import main
        sys.exit(main(["serve", "."]))
    """
    result = run_python(program)
    assert (result.returncode, "'web' extra" in result.stderr) == (1, True)


def test_doctor_reports_the_core_backends_gpus_and_extras(backends, capsys, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, A GPU, 1 MiB, 1.0'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor", f"--backend-directory={backends}"]) == 0
    report = capsys.readouterr().out
    assert re.search(r"Core\n  Triton 2\.\d+\.\d+, C API 1\.\d+: a request works\n  /", report)
    assert f"probe: {backends / 'probe'}" in report
    assert "GPUs\n  0, A GPU" in report
    assert re.search(r"web: starlette \d", report)
    assert re.search(r"text: onnxruntime \d", report)
