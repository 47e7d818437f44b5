"""Times `asynctriton serve` beside its peers. It needs wrk, and the peers that you name.

python benchmarks/web.py embeddings ours fastapi:2 fastapi:1 mosec:1 mosec:8 litserve:1 litserve:8
python benchmarks/web.py nothing ours granian bare bare_infer tritonserver --tritonserver "COMMAND"
python benchmarks/web.py tokens

After the colon come FastAPI's onnxruntime threads, and the others' batch size.
"""

import argparse
import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from asynctriton import Server

HERE = Path(__file__).parent
MINILM = "Xenova/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = [sys.executable, "-m", "asynctriton", "serve"]
WRK_SCRIPT = """
local requests, sent = {}, 0
function init(args)
  for body in io.lines(args[1]) do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end
function request() sent = sent + 1; return requests[sent % #requests + 1] end
function done(total, latency)
  local errors = total.errors
  print(total.requests / total.duration * 1e6, latency:percentile(50), latency:percentile(99),
    errors.status + errors.timeout + errors.read)
end
"""
TRITON_CONFIG = """
backend: "python" instance_group { kind: KIND_CPU }
input { name: "IN" data_type: TYPE_FP32 dims: -1 }
output { name: "OUT" data_type: TYPE_FP32 dims: -1 }
"""
TRITON_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        arrays = (pb.get_input_tensor_by_name(each, "IN").as_numpy() for each in requests)
        return [pb.InferenceResponse([pb.Tensor("OUT", array)]) for array in arrays]
"""


def passages(count):
    """From Python's manual, with log-normal lengths: a median of 12 words, and up to 150."""
    random, words = np.random.default_rng(0), topics["specialnames"].split()
    words = [word for word in words if word.isalpha()]
    lengths = random.lognormal(np.log(12), 0.9, count).clip(2, 150).astype(int)
    starts = random.integers(len(words) - 150, size=count)
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return bound.getsockname()[1]


@contextmanager
def running(command, url, body, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "process_group": 0}
    process = subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet)
    try:
        request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 120
        while True:
            try:
                opener.open(request).close()
                break
            except OSError:
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command} did not start")
                time.sleep(0.05)
        yield process.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            os.killpg(process.pid, signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            os.killpg(process.pid, signal.SIGKILL)  # LitServe leaves its workers behind.
        process.wait()


def command_for(name, port, arguments, scratch):
    if name == "ours":
        is_text = arguments.workload == "embeddings"
        return [
            *SERVE,
            f"--embedder={MINILM}" if is_text else f"{HERE}/web_peers.py:nothing",
            f"--port={port}",
        ]
    if name == "tritonserver":
        (folder := scratch / "models/nothing/1").mkdir(parents=True, exist_ok=True)
        (folder / "model.py").write_text(TRITON_MODEL)
        batching = f"max_batch_size: {arguments.batch} dynamic_batching {{}}"
        (folder.parent / "config.pbtxt").write_text(
            TRITON_CONFIG + batching * bool(arguments.batch)
        )
        flags = ["--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"]
        repository = f"--model-repository={scratch / 'models'}"
        return [*shlex.split(arguments.tritonserver), repository, f"--http-port={port}", *flags]
    return [sys.executable, HERE / "web_peers.py", port, *name.split(":")[1:]]


def under_load(arguments, scratch):
    if arguments.workload == "embeddings":
        path = "/v1/embeddings"
        bodies = [{"model": "all-MiniLM-L6-v2", "input": text} for text in passages(200)]
    else:
        path = "/v2/models/nothing/infer"
        data = np.random.default_rng(0).random(arguments.floats).round(6).tolist()
        shape = [1] * bool(arguments.batch) + [len(data)]
        bodies = [{"inputs": [{"name": "IN", "datatype": "FP32", "shape": shape, "data": data}]}]
    (script := scratch / "load.lua").write_text(WRK_SCRIPT)
    (lines := scratch / "bodies").write_text("\n".join(map(json.dumps, bodies)))
    with ExitStack() as stack:
        servers, results = {}, defaultdict(list)
        for name in arguments.contenders:
            url = f"http://127.0.0.1:{(port := free_port())}{path}"
            command = command_for(name, port, arguments, scratch)
            settings = {"PEER": name.partition(":")[0], "BATCH": str(arguments.batch)}
            group = stack.enter_context(running(command, url, json.dumps(bodies[0]), **settings))
            servers[name] = url, group
            os.killpg(group, signal.SIGSTOP)  # Some peers poll while they are idle.
        for _ in range(arguments.rounds):
            for name, (url, group) in servers.items():
                os.killpg(group, signal.SIGCONT)
                for clients in arguments.clients:
                    load = f"wrk -t1 -c{clients} -d{arguments.seconds} --timeout 30 -s".split()
                    output = subprocess.check_output([*load, script, url, "--", lines], text=True)
                    results[name, clients].append([*map(float, output.splitlines()[-1].split())])
                    time.sleep(results[name, clients][-1][2] / 1e6)  # Lets the last requests end.
                os.killpg(group, signal.SIGSTOP)
    for (name, clients), rounds in results.items():
        (rate, p50, p99, _), errors = np.median(rounds, axis=0), np.sum(rounds, axis=0)[3]
        rates = ", ".join(f"{each[0]:.0f}" for each in rounds)
        report(name, clients, rate, p50 / 1e3, p99 / 1e3, f"({rates}) {errors:.0f} errors")


def report(name, clients, rate, p50, p99, note=""):
    figures = f"{rate:9.1f}/s  p50 {p50:7.2f} ms  p99 {p99:7.2f} ms"
    print(f"{name:13} c{clients:<3}{figures}  {note}", flush=True)


async def tokens(port):
    """Tokens a second, and the time between one stream's pieces."""
    from asynctriton.text import generator

    async def direct(prompt, parameters):
        stream = server.stream(model.name, {"prompt": prompt}, parameters=parameters)
        return [time.perf_counter() async for response in stream if response.text("text")]

    async def over_http(prompt, parameters):
        body = json.dumps({"model": model.name, "prompt": prompt, "stream": True, **parameters})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
        times = [time.perf_counter() async for line in reader if b'"finish_reason":null' in line]
        writer.close()
        assert times
        return times

    async with Server(models=[model := generator(SMOL)]) as server:
        await direct("Once", {"max_tokens": 1})
        for clients, length in (1, 64), (64, 12):
            parameters = {"max_tokens": length, "temperature": 0, "ignore_eos": True}
            prompts = [" ".join(text.split()[:3]) for text in passages(clients)]
            for way in direct, over_http, over_http, direct:
                started = time.perf_counter()
                times = await asyncio.gather(*(way(prompt, parameters) for prompt in prompts))
                rate = clients * length / (time.perf_counter() - started)
                gaps = np.concatenate([*map(np.diff, times)]) * 1e3
                report(way.__name__, clients, rate, *np.percentile(gaps, [50, 99]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=["embeddings", "nothing", "tokens"])
    parser.add_argument("contenders", nargs="*", default=["ours"])
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--batch", type=int, default=0, help="`nothing`'s max_batch_size")
    parser.add_argument("--floats", type=int, default=4, help="the size of `nothing`'s input")
    parser.add_argument(
        "--tritonserver", default="tritonserver", help="with NVIDIA's Python backend"
    )
    arguments = parser.parse_args()
    if arguments.workload == "tokens":
        url = f"http://127.0.0.1:{(port := free_port())}/v1/completions"
        body = json.dumps({"model": SMOL.partition("/")[2], "prompt": "Once", "max_tokens": 1})
        with running([*SERVE, f"--generator={SMOL}", f"--port={port}"], url, body):
            return asyncio.run(tokens(port))
    with tempfile.TemporaryDirectory() as scratch:
        under_load(arguments, Path(scratch))


if __name__ == "__main__":
    main()
