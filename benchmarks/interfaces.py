"""Times each kind of request through each interface, with one caller, beside that one's floor.

The floor of the blocking client is the library. That of HTTP is the library, plus the same body
through a bare ASGI handler that parses it and writes its first tensor back.
"""

import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import orjson
from web import HERE, SERVE, free_port, running

from asynctriton import Server, Spec, Step, ensemble, model
from asynctriton.blocking import Client

ROUNDS, SLICE = 5, 0.08
ROW, TEXTS = Spec("float32", (-1,)), Spec(str, (-1,))
FLOATS = {"inputs": {"IN": ROW}, "outputs": {"OUT": ROW}}


def echo(IN):
    return {"OUT": IN}


@model(**FLOATS)
async def awaiting(IN):
    return {"OUT": IN}


@model(**FLOATS, processes=True)
def worker(IN):
    return {"OUT": IN}


@model(inputs={"IN": ROW} | {f"x{n}": ROW for n in range(39)}, outputs={"OUT": ROW})
def forty(IN, **others):
    return {"OUT": IN}


plain = model(name="plain", **FLOATS)(echo)
texts = model(name="texts", inputs={"IN": TEXTS}, outputs={"OUT": TEXTS})(echo)
halves = [Step(plain, outputs={"OUT": "half"}), Step(plain, inputs={"IN": "half"})]
pair = ensemble("pair", halves, **FLOATS)
MODELS = plain, texts, forty, awaiting, worker, pair


def requests(size):
    """By name: the model, its inputs and its parameters."""
    x = np.random.default_rng(0).random(size, np.float32)
    words = np.array([f"text number {n}" for n in range(size // 4)], object)
    return {
        "floats": ("plain", {"IN": x}, None),
        "a list": ("plain", {"IN": x.tolist()}, None),
        "strided": ("plain", {"IN": x.repeat(2)[::2]}, None),
        "strings": ("texts", {"IN": words}, None),
        "forty inputs": ("forty", dict.fromkeys(forty.inputs, x[: size // 10]), None),
        "parameters": ("plain", {"IN": x}, {"a": 1, "b": 0.5, "c": "text"}),
        "async def": ("awaiting", {"IN": x}, None),
        "worker": ("worker", {"IN": x}, None),
        "ensemble": ("pair", {"IN": x}, None),
    }


def body_of(inputs, parameters=None):
    def tensor(name, values):
        is_text = isinstance(values[0], str)
        data = list(values) if is_text else np.ascontiguousarray(values, np.float32)
        kind = "BYTES" if is_text else "FP32"
        return {"name": name, "datatype": kind, "shape": [len(values)], "data": data}

    request = {"inputs": [tensor(*each) for each in inputs.items()], "parameters": parameters}
    return orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)


class Poster:
    """The least HTTP client, so that its own time hides nothing."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.file = self.socket.makefile("rb")

    def __call__(self, name, body):
        head = f"POST /v2/models/{name}/infer HTTP/1.1\r\nHost: localhost"
        self.socket.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        assert b" 200 " in self.file.readline()
        while (line := self.file.readline()) != b"\r\n":
            if line.startswith(b"content-length"):
                length = int(line[15:])
        self.file.read(length)


def until(deadline):
    return (1 for _ in iter(lambda: time.perf_counter() < deadline, False))


def microseconds(call, *arguments, **keywords):
    began, done = time.perf_counter(), 0
    for _ in until(began + SLICE):
        call(*arguments, **keywords)
        done += 1
    return 1e6 * (time.perf_counter() - began) / done


async def awaited_microseconds(call, *arguments, **keywords):
    began, done = time.perf_counter(), 0
    for _ in until(began + SLICE):
        await call(*arguments, **keywords)
        done += 1
    return 1e6 * (time.perf_counter() - began) / done


def compare(client, ours, bare):
    print(f"{'':22}{'library, µs':>12}{'blocking':>12}{'HTTP':>12}   (times the floor)")
    for size in 40, 100_000:
        for title, (name, inputs, parameters) in requests(size).items():
            body, rounds = body_of(inputs, parameters), []
            for _ in range(ROUNDS):
                awaiting = awaited_microseconds(
                    client.server.infer, name, inputs, parameters=parameters
                )
                library = client.run(awaiting)
                blocking = microseconds(client.infer, name, inputs, parameters=parameters)
                http, floor = (microseconds(post, name, body) for post in (ours, bare))
                rounds.append((library, blocking / library, http / (library + floor)))
            library, blocking, http = np.median(rounds, axis=0)
            print(f"{title:14}{size:8,}{library:12,.0f}{blocking:12.1f}{http:12.1f}", flush=True)


def start_ups():
    def seconds(*arguments):
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    commands = {
        "import numpy, asyncio": ("-c", "import numpy, asyncio"),
        "import asynctriton": ("-c", "import asynctriton"),
        "asynctriton --help": ("-m", "asynctriton", "--help"),
    }
    rounds = [[seconds(*each) for each in commands.values()] for _ in range(2 * ROUNDS)]
    for title, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{title:22}{1e3 * statistics.median(times):8.0f} ms")


def main():
    ports, first = (free_port(), free_port()), body_of({"IN": [1.0]}).decode()
    names = [f"{__file__}:{each.name}" for each in MODELS]
    commands = (
        [*SERVE, *names, f"--port={ports[0]}"],
        [sys.executable, HERE / "web_peers.py", ports[1]],
    )
    with ExitStack() as stack:
        for command, port in zip(commands, ports, strict=True):
            url = f"http://127.0.0.1:{port}/v2/models/plain/infer"
            stack.enter_context(running(command, url, first, PEER="bare"))
        compare(stack.enter_context(Client(Server(models=MODELS))), *map(Poster, ports))
    start_ups()


if __name__ == "__main__":
    main()
