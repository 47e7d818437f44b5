"""Runs each job at a usual size and at ten times that, and prints how time and memory grow.

python benchmarks/scaling.py [JOB...]
"""

import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from asynctriton import Server, Spec, Step, current_context, ensemble, model, stepwise

NUMBER, ROW = Spec("int64"), Spec("float32", (-1,))
NUMBERS = {"inputs": {"x": NUMBER}, "outputs": {"y": NUMBER}}
JOBS = {}


def job(usual):
    """The function sets up for a size, and returns the work to time."""
    return lambda function: JOBS.setdefault(function.__name__, (function, usual))


@model(**NUMBERS, max_batch_size=64)
def same(x):
    return {"y": x}


@model(inputs={"x": ROW}, outputs={"y": ROW})
def floats(x):
    return {"y": x}


@model(inputs={"x": Spec(str, (-1,))}, outputs={"y": Spec(str, (-1,))})
def texts(x):
    return {"y": x}


@model(**NUMBERS)
def counting(x):
    for y in range(x):
        yield {"y": y}


@model(**NUMBERS)
async def counting_async(x):
    for y in range(x):
        await asyncio.sleep(0)
        yield {"y": y}


@stepwise(**NUMBERS)
def counting_in_steps(requests):
    for request in requests:
        request.state = (request.state or 0) + 1
        request.emit({"y": request.state})
        if request.state == request.inputs["x"]:
            request.finish()


@model(**NUMBERS)
async def relay(x):
    return {"y": (await current_context().async_infer("same", {"x": x}))["y"][0]}


@model(**NUMBERS, stateful=True)
def stateful(x):
    return {"y": x}


def wide(size):
    inputs = {f"x{n}": NUMBER for n in range(size)}
    return model(name="wide", inputs=inputs, outputs=inputs)(lambda **inputs: inputs)


async def serving(models, work):
    await (server := Server(models=models)).start()
    return lambda: work(server)


async def repeat(times, call):
    for _ in range(times):
        await call()


async def drain(responses):
    async for _ in responses:
        pass


def at_once(size, work):
    return lambda server: asyncio.gather(*(work(server) for _ in range(size)))


@job(100_000)
def rows_in_a_request(size):
    return serving([same], lambda server: drain(server.map("same", [{"x": np.arange(size)}])))


@job(100_000)
def numbers_in_a_list(size):
    return serving([floats], lambda server: server.infer("floats", {"x": [0.5] * size}))


@job(100_000)
def strings(size):
    return serving([texts], lambda server: server.infer("texts", {"x": ["some text"] * size}))


@job(5000)
def requests_in_flight(size):
    return serving([same], at_once(size, lambda server: server.infer("same", {"x": 1}, timeout=99)))


@job(2000)
def calls_between_models(size):
    return serving([same, relay], at_once(size, lambda server: server.infer("relay", {"x": 1})))


for streaming in counting, counting_async, counting_in_steps:
    JOBS[f"streams_{streaming.name}"] = (
        lambda size, streaming=streaming: serving(
            [streaming],
            at_once(size, lambda server: drain(server.stream(streaming.name, {"x": 20}))),
        ),
        500,
    )


@job(30_000)
def items_in_a_stream(size):
    return serving([counting], lambda server: drain(server.stream("counting", {"x": size})))


@job(500)
def sequences(size):
    async def converse(server):
        async with server.sequence("stateful") as sequence:
            await repeat(4, lambda: sequence.infer({"x": 1}))

    return serving([stateful], at_once(size, converse))


@job(20)
async def models(size):
    async def start_and_close():
        many = [model(name=f"m{n}", **NUMBERS)(same.function) for n in range(size)]
        async with Server(models=many):
            pass

    return start_and_close


@job(10)
def ensemble_steps(size):
    steps = [Step(same, inputs={"x": f"t{n}"}, outputs={"y": f"t{n + 1}"}) for n in range(size)]
    ends = {"inputs": {"t0": NUMBER}, "outputs": {f"t{size}": NUMBER}}
    chain = ensemble("chain", steps, **ends, max_batch_size=1)
    return serving([chain], lambda server: repeat(100, lambda: server.infer("chain", {"t0": 1})))


@job(40)
def inputs_in_a_request(size):
    inputs = {f"x{n}": n for n in range(size)}
    return serving([wide(size)], lambda server: repeat(200, lambda: server.infer("wide", inputs)))


@job(100)
def parameters(size):
    many = {f"p{n}": n for n in range(size)}
    return serving(
        [same], lambda server: repeat(200, lambda: server.infer("same", {"x": 1}, parameters=many))
    )


async def post(server, name, inputs):
    from asynctriton.web import App

    async def send(message):
        assert message.get("status", 200) == 200

    received = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": json.dumps({"inputs": inputs}).encode()})
    path = f"/v2/models/{name}/infer"
    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    await App(server)(scope, received.get, send)


@job(100_000)
def numbers_over_http(size):
    x = {"name": "x", "datatype": "FP32", "shape": [size], "data": [0.5] * size}
    return serving([floats], lambda server: post(server, "floats", [x]))


@job(40)
def inputs_over_http(size):
    inputs = [
        {"name": f"x{n}", "datatype": "INT64", "shape": [1], "data": [n]} for n in range(size)
    ]
    return serving([wide(size)], lambda server: repeat(50, lambda: post(server, "wide", inputs)))


async def scoring(suffix, lines):
    from asynctriton.cli import main

    (source := Path(f"in{suffix}")).write_text("\n".join(lines))
    command = ["score", str(source), f"out{suffix}", f"{__file__}:same", "--overwrite"]

    async def score():
        assert main(command) == 0

    return score


@job(100_000)
def rows_of_csv(size):
    return scoring(".csv", ["x", *map(str, range(size))])


@job(20_000)
def rows_of_json_lines(size):
    return scoring(".jsonl", (f'{{"x": {n}}}' for n in range(size)))


@job(100)
def columns_of_csv(size):
    return scoring(".csv", [",".join(["x", *map(str, range(size))]), *["1" + ",2" * size] * 2000])


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def measure(name, size):
    """Processor seconds of the quickest of three runs, and MiB at the peak."""
    work, times = await JOBS[name][0](size), []
    for _ in range(3):
        began = time.process_time()
        await work()
        times.append(time.process_time() - began)
    print(json.dumps([min(times), peak_mib()]), flush=True)


def in_a_process(name, size):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, Path(__file__).absolute(), "--one", name, str(size)]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=90)
    return json.loads(done.stdout or sys.exit(done.stderr))


def main(names):
    print(f"{'job':26}{'usual size':>11}{'ms':>8}{'MiB':>6}    at ten times: time, memory")
    for name in names or JOBS:
        size = JOBS[name][1]
        (seconds, mib), (more_seconds, more_mib) = (in_a_process(name, n * size) for n in (1, 10))
        growth = f"{more_seconds / seconds:20.1f}x {more_mib / mib:6.1f}x"
        print(f"{name:26}{size:11,}{1e3 * seconds:8.0f}{mib:6.0f}{growth}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        asyncio.run(measure(sys.argv[2], int(sys.argv[3])))
    else:
        main(sys.argv[1:])
