"""A server inside the user's own FastAPI or Starlette app."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
from fastapi import BackgroundTasks, FastAPI, HTTPException, Request
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient
from support import eventually, run_python
from web.served import Held, client_of, connection, double, events_in, on_uvicorn, post, request
from web.served import words as words_model

import asynctriton
from asynctriton import Server
from asynctriton.web import App, EventStream, attach


@asynccontextmanager
async def running(app):
    async with app.router.lifespan_context(app), client_of(app) as client:
        yield client


def test_the_server_spans_the_apps_own_lifespan_and_keeps_its_state():
    seen = []

    @asynccontextmanager
    async def lifespan(app):
        yield {"first": (await server.infer("double", {"x": [[1]]}))["y"].item()}
        seen.append(await server.is_live())

    async def first(request):
        return JSONResponse(request.state.first)

    app = Starlette(routes=[Route("/", first)], lifespan=lifespan)
    server = attach(app, Server(models=[double]))
    with TestClient(app) as client:
        assert client.get("/").json() == 2
    assert seen == [True]
    assert not asyncio.run(server.is_live())


@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (asynctriton.InvalidArgumentError, 400),
        (asynctriton.NotFoundError, 404),
        (asynctriton.AlreadyExistsError, 409),
        (asynctriton.InternalError, 500),
        (asynctriton.UnknownError, 500),
        (asynctriton.UnsupportedError, 501),
        (asynctriton.UnavailableError, 503),
        (asynctriton.RequestCancelledError, 503),
        (TimeoutError, 504),
    ],
)
async def test_each_error_has_its_status(error, status):
    attach(app := FastAPI(), Server())

    @app.get("/")
    async def fail():
        raise error("no luck with /srv/models/a")

    async with running(app) as client:
        response = await client.get("/")
    assert (response.status_code, response.json()) == (status, {"detail": "no luck with <path>"})
    assert ("retry-after" in response.headers) == (status == 503)


async def test_a_stream_becomes_events_that_end_with_end_or_error():
    server = attach(app := FastAPI(), Server(models=[words_model]))

    @app.get("/{model}")
    async def words(model: str, text: str):
        return EventStream(server.stream(model, {"text": text}), headers={"x-mine": "1"})

    @app.get("/own/values")
    async def own(allowed: bool):
        async def values():
            if not allowed:
                raise HTTPException(403)
            yield "a\rb"

        return EventStream(values())

    async with running(app) as client:
        good = await client.get("/words?text=a+b")
        assert events_in(good) == [(None, {"word": "a"}), (None, {"word": "b"}), ("end", {})]
        assert good.headers["x-mine"] == "1"
        name, data = events_in(await client.get("/words?text=a+fail"))[-1]
        assert (name, data["detail"].endswith("it broke in <path>")) == ("error", True)
        assert (await client.get("/words?text=fail")).status_code == 500
        assert (await client.get("/none?text=a")).status_code == 404
        assert events_in(await client.get("/own/values?allowed=1"))[0] == (None, "a\rb")
        assert (await client.get("/own/values?allowed=0")).status_code == 403


@pytest.mark.parametrize("has_middleware", [False, True])
async def test_a_disconnect_cancels_the_request_however_the_route_waits(has_middleware, caplog):
    held = Held()
    server = attach(app := FastAPI(), Server(models=held.models))
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.post("/{way}")
    async def wait(way: str):
        inputs = {"x": [1.0]}
        match way:
            case "infer":
                await server.infer("slow", inputs)
            case "gather":
                await asyncio.gather(server.infer("slow", inputs))
            case "group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(server.infer("slow", inputs))
            case "map":
                return [each async for each in server.map("slow", [inputs])]
            case "collect":
                return [each async for each in server.stream("drip", {"prompt": "a"})]
            case _:
                return EventStream(server.stream("drip", {"prompt": way}))

    async with on_uvicorn(app) as port:
        ways = ["infer", "gather", "group", "map", "collect", "events", "silent"]
        for count, way in enumerate(ways, start=1):
            async with connection(port, post(f"/{way}", {})):
                await eventually(lambda: held.started == count)  # noqa: B023
            await eventually(lambda: held.cancelled == count, 3)  # noqa: B023
    assert "Exception" not in caplog.text


async def test_a_disconnect_interrupts_nothing_but_the_wait_for_a_model():
    held, steps = Held(), []
    server = attach(app := FastAPI(), Server(models=held.models))

    async def infer(step):
        await server.infer("slow", {"x": [1.0]})
        steps.append(step)

    @app.post("/payment")
    async def payment(request: Request):
        steps.append("charging")
        while not await request.is_disconnected():
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.1)
        steps.append("recorded")

    @app.post("/later")
    async def later(tasks: BackgroundTasks):
        tasks.add_task(infer, "background")

    @app.post("/shielded")
    async def shielded():
        await asyncio.shield(infer("shielded"))

    async with on_uvicorn(app) as port:
        async with (
            connection(port, post("/payment", {})),
            connection(port, post("/later", {})),
            connection(port, post("/shielded", {})),
        ):
            await eventually(lambda: steps and held.started == 2)
        await eventually(lambda: "recorded" in steps)
        held.let_go.set()
        await eventually(lambda: {"background", "shielded"} < set(steps))


async def test_the_app_can_be_mounted_under_a_prefix():
    server = Server(models=[double])
    attach(outer := Starlette(routes=[Mount("/triton", App(server))]), server)
    async with running(outer) as client:
        response = await client.post("/triton/v2/models/double/infer", json=request())
        assert response.json()["outputs"][0]["data"] == [2, 4]
        assert (await client.get("/triton/v1/models/none")).json()["error"]["param"] == "model"


async def test_the_app_starts_and_closes_its_server_on_any_asgi_server():
    server = Server(models=[double])
    async with on_uvicorn(App(server)) as port, httpx2.AsyncClient(trust_env=False) as client:
        assert (await client.get(f"http://127.0.0.1:{port}/v2/models/double/ready")).is_success
    assert not await server.is_live()


def test_an_app_preloaded_before_a_fork_works_in_each_worker():
    program = """
        import os, warnings
        from fastapi import FastAPI
        from fastapi.testclient import TestClient
        from asynctriton import Server, Spec, model
        from asynctriton.web import attach

        ports = {"x": Spec("int64")}
        echo = model(name="echo", inputs=ports, outputs=ports)(lambda x: {"x": x})
        server = attach(app := FastAPI(), Server(models=[echo]))

        @app.get("/")
        async def answer(x: int):
            return (await server.infer("echo", {"x": x}))["x"].item()

        warnings.simplefilter("ignore", DeprecationWarning)  # numpy has threads.
        for worker in range(2):
            if not os.fork():
                with TestClient(app) as client:
                    print(client.get(f"/?x={worker}").text, flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_python(program).stdout == "0\n1\n"
