"""The models that these tests serve, and the ways to reach them."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress

import httpx2
import numpy as np
import uvicorn

from asynctriton import Server, Spec, current_context, model
from asynctriton.web import App, serve

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DATATYPES = ["BOOL", *INTEGERS, "FP16", "BF16", "FP32", "FP64", "BYTES"]
FLOATS = Spec("float32", (-1,))


@model(
    inputs={name: Spec(name, (-1, -1), optional=True) for name in DATATYPES},
    outputs={name: Spec(name, (-1, -1), optional=True) for name in DATATYPES},
)
def mirror(**tensors):
    return {name: value for name, value in tensors.items() if value is not None}


@model(inputs={"x": FLOATS}, outputs={"y": FLOATS, "total": Spec("float32")}, max_batch_size=4)
def double(x):
    context = current_context()
    context.set_response_parameters(**context.parameters)
    return {"y": 2 * x, "total": x.sum(axis=1)}


@model(inputs={"text": Spec(str)}, outputs={"word": Spec(str)})
async def words(text):
    for word in text.split(" "):
        if word == "fail":
            raise RuntimeError("it broke in /srv/private/model.py")
        yield {"word": word}


class Held:
    """Models that run until they are let go, and count what happens to them."""

    def __init__(self):
        self.started = self.cancelled = 0
        self.let_go = asyncio.Event()

        @model(inputs={"x": FLOATS}, outputs={"y": FLOATS})
        async def slow(x):
            await self._wait()
            return {"y": x}

        @model(inputs={"prompt": Spec(str)}, outputs={"text": Spec(str)})
        async def drip(prompt):
            if prompt != "silent":
                yield {"text": "first"}
            await self._wait()
            yield {"text": "last"}

        self.models = [slow, drip]

    async def _wait(self):
        self.started += 1
        try:
            await self.let_go.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise


def tensor(data=(1, 2), name="x", datatype="FP32", **changes):
    shape = list(np.shape(data)) if "shape" not in changes else None
    return {"name": name, "datatype": datatype, "shape": shape, "data": data} | changes


def request(data=((1, 2),), **fields):
    return {"inputs": [tensor(data)], **fields}


def client_of(app):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")


@asynccontextmanager
async def in_memory(*models, repository=None, **settings):
    """A client that calls the app with no socket."""
    async with (
        Server(repository, models=models) as server,
        client_of(App(server, **settings)) as client,
    ):
        yield client


@asynccontextmanager
async def listening(server, **settings):
    """The port on which `serve` answers."""
    port = asyncio.Future()

    async def on_ready(url):
        port.set_result(int(url.rpartition(":")[2]))

    serving = asyncio.create_task(serve(App(server, **settings), port=0, on_ready=on_ready))
    await asyncio.wait([port, serving], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield port.result()
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


@asynccontextmanager
async def on_uvicorn(app):
    """The port of any ASGI app, run as its users would."""
    with socket.create_server(("127.0.0.1", 0)) as bound:
        listener = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        serving = asyncio.create_task(listener.serve([bound]))
        while not (listener.started or serving.done()):
            await asyncio.sleep(0.005)
        try:
            yield bound.getsockname()[1]
        finally:
            listener.should_exit = True
            await serving


def post(path, body, length=None):
    """A request's bytes."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n"
    return f"{head}Content-Type: application/json\r\n\r\n".encode() + body


@asynccontextmanager
async def connection(port, sent=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def events_in(response):
    """Each event's name and data."""
    assert response.headers["content-type"].startswith("text/event-stream")
    blocks = response.text.removesuffix("\n\n").split("\n\n")
    fields = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [(each.get("event"), json.loads(each["data"])) for each in fields]
