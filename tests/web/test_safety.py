"""Who is kept out, what is kept in, and the limits."""

import asyncio
import gzip
import time
import tracemalloc

import numpy as np
import pytest
from support import eventually, write_model
from web.served import FLOATS, Held, connection, double, in_memory, listening, post, request

from asynctriton import InvalidArgumentError, Server, Spec, model
from asynctriton.web import Settings
from asynctriton.web.errors import without_paths

INFER = "/v2/models/double/infer"
SLOW = "/v2/models/slow/infer"


@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "LOCALHOST"}, 200),
        ({"Host": "models.example:80"}, 200),
        ({"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
    ids=str,
)
async def test_only_our_own_hosts_and_origin_are_answered(headers, status):
    async with in_memory(double, allowed_hosts=["models.example"]) as client:
        response = await client.post(INFER, json=request(), headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


async def test_an_allowed_origin_passes_a_browsers_preflight_without_the_key():
    origin = {"Origin": "https://app.example"}
    async with in_memory(double, allowed_origins="https://app.example/", api_key="k") as client:
        asking = origin | {"Access-Control-Request-Headers": "authorization"}
        preflight = await client.options(INFER, headers=asking)
        keyed = origin | {"Authorization": "Bearer k"}
        response = await client.post(INFER, json=request(), headers=keyed)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    for each in preflight, response:
        assert each.status_code == 200
        assert each.headers["access-control-allow-origin"] == "https://app.example"


async def test_the_key_guards_everything_but_the_health_checks():
    async with in_memory(double, api_key="sécret") as client:
        for path in "/v2", "/metrics", "/v1/models", "/v2/models/double/ready":
            for given in "", "Bearer ", "Bearer sécre", "Basic sécret", "sécret":
                response = await client.get(path, headers={"Authorization": given.encode()})
                assert response.status_code == 401
            response = await client.get(path, headers={"Authorization": "Bearer sécret".encode()})
            assert response.status_code == 200
        assert (await client.get("/v2/health/ready")).status_code == 200


@pytest.mark.parametrize(
    "wrong", [{"api_key": ""}, {"max_requests": 0}, {"allowed_origins": ["app.example"]}], ids=str
)
def test_a_wrong_setting_is_refused_by_name(wrong):
    with pytest.raises(InvalidArgumentError, match=next(iter(wrong))):
        Settings(**wrong)


async def test_loading_and_unloading_are_off_by_default():
    async with in_memory(double) as client:
        for action in "load", "unload":
            response = await client.post(f"/v2/repository/models/double/{action}")
            assert (response.status_code, "--allow-loading" in response.text) == (403, True)
        assert (await client.get("/v2/models/double/ready")).status_code == 200


@pytest.mark.one_loop
async def test_a_load_stays_inside_the_repository_and_tells_no_path(tmp_path, caplog):
    config = 'backend: "python"'
    marker = tmp_path / "ran"
    write_model(tmp_path, "outside", config, files={"model.py": f"open({str(marker)!r}, 'w')"})
    (repository := tmp_path / "models").mkdir()
    async with in_memory(repository=repository, allow_loading=True) as client:
        for name in "..%2Foutside", "%2E%2E", "..%5Coutside", "outside%00":
            response = await client.post(f"/v2/repository/models/{name}/load")
            assert response.status_code in (400, 404)
        write_model(repository, "broken", config, files={"model.py": "open(__file__ + '.gone')"})
        failed = await client.post("/v2/repository/models/broken/load")
        index = await client.post("/v2/repository/index")
    assert not marker.exists()
    assert failed.is_error and "No such file" in failed.text
    assert tmp_path.name not in failed.text + index.text
    assert "model.py.gone" in caplog.text
    caplog.clear()


async def test_a_models_traceback_goes_to_the_log_and_its_message_to_the_client(caplog):
    @model(inputs={"x": FLOATS}, outputs={"y": FLOATS})
    def broken(x):
        raise KeyError("vocabulary")

    async with in_memory(broken) as client:
        response = await client.post("/v2/models/broken/infer", json=request([1]))
    assert response.status_code == 500
    assert response.json() == {"error": "model 'broken' raised KeyError: 'vocabulary'"}
    assert f'File "{__file__}"' in caplog.text


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ("boom\n\nAt:\n  /models/m/1/model.py(3): execute", "boom"),
        ('bad Traceback (most recent call last): File "m.py"', "bad "),
        ("[Errno 2] No such file: 'weights.bin'", "[Errno 2] No such file: <path>"),
        ("can't read '/home/a b/w.bin': short", "can't read '<path>': short"),
        ("can't read /home/a b/w.bin: short", "can't read <path>: short"),
        ("</b> see ~/secret, ./here", "</b> see <path>, <path>"),
        ("no models/private/w.onnx here", "no <path> here"),
        ("no model 'Xenova/MiniLM' and/or 3 / 4", "no model 'Xenova/MiniLM' and/or 3 / 4"),
    ],
)
def test_paths_and_tracebacks_are_cut_from_messages(message, told):
    assert without_paths(message) == told


async def test_a_large_body_is_refused_however_it_is_sent():
    async def unannounced():
        for _ in range(1000):
            yield b" " * 1000

    bomb = gzip.compress(b" " * 50_000_000, 1)
    async with in_memory(double, max_body_size=500_000) as client:
        tracemalloc.start()
        responses = [
            await client.post(INFER, content=b" " * 500_001),
            await client.post(INFER, content=unannounced()),
            await client.post(INFER, content=bomb, headers={"Content-Encoding": "gzip"}),
        ]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert [each.status_code for each in responses] == [413] * 3
    assert "after decompression" in responses[2].text
    assert peak < 5_000_000


@pytest.mark.parametrize("limit", [{"max_requests": 2}, {"max_total_size": 150}], ids=str)
async def test_overload_gets_503_while_health_checks_answer_and_then_recovers(limit):
    held = Held()
    async with in_memory(*held.models, **limit) as client:
        running = asyncio.gather(*(client.post(SLOW, json=request([1])) for _ in range(2)))
        await eventually(lambda: held.started == 2)
        refused = await client.post(SLOW, json=request([1]))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert next(iter(limit)) in refused.text
        for path in "/v2/health/live", "/v2/health/ready", "/v2/models/slow/ready", "/metrics":
            assert (await client.get(path)).status_code == 200
        held.let_go.set()
        assert [each.status_code for each in await running] == [200, 200]
        assert (await client.post(SLOW, json=request([1]))).status_code == 200


async def test_a_client_that_disconnects_cancels_its_request():
    held = Held()
    requests = [
        post(SLOW, request([1])),
        post("/v2/models/drip/generate", {"prompt": "silent"}),
        post("/v2/models/drip/generate_stream", {"prompt": "silent"}),
        post("/v2/models/drip/generate_stream", {"prompt": "a"}),
        post("/v1/completions", {"model": "drip", "prompt": "a"}),
        post("/v1/completions", {"model": "drip", "prompt": "a", "stream": True}),
    ]
    async with listening(Server(models=held.models)) as port:
        for count, sent in enumerate(requests, start=1):
            async with connection(port, sent):
                await eventually(lambda: held.started == count)  # noqa: B023
            await eventually(lambda: held.cancelled == count)  # noqa: B023


async def until_closed(reader):
    try:
        return await asyncio.wait_for(reader.read(), 10)
    except ConnectionResetError:
        return b""


async def test_clients_that_stall_are_dropped_but_a_slow_model_is_not():
    held = Held()
    async with (
        listening(Server(models=held.models), client_timeout=0.2) as port,
        connection(port) as (silent, _),
        connection(port, b"POST /v2 HTTP/1.1\r\nHo") as (half_head, _),
        connection(port, b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\nGE") as (second, writer),
        connection(port, post(SLOW, b"{", length=99)) as (half_body, _),
        connection(port, post(SLOW, request([1]))) as (patient, _),
    ):
        await second.readuntil(b"]}")
        writer.write(b"T")
        assert [await until_closed(each) for each in (silent, half_head, second)] == [b""] * 3
        assert (await until_closed(half_body)).startswith(b"HTTP/1.1 408")
        held.let_go.set()
        assert await patient.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_a_client_that_stops_reading_a_stream_is_dropped():
    ended = []

    @model(inputs={"x": FLOATS}, outputs={"y": Spec("uint8", (-1,))})
    async def flood(x):
        try:
            for _ in range(2000):
                yield {"y": np.zeros(100_000, np.uint8)}
        except GeneratorExit, asyncio.CancelledError:
            ended.append(time.monotonic())
            raise

    async with (
        listening(Server(models=[flood], stream_buffer=1 << 20), client_timeout=0.2) as port,
        connection(port, post("/v2/models/flood/generate_stream", {"x": 1})),
    ):
        await eventually(lambda: ended)


async def test_endless_headers_are_cut_off():
    sent = b"GET /v2 HTTP/1.1\r\nHost: localhost\r\nX: " + b"a" * 1_000_000
    async with listening(Server()) as port, connection(port, sent) as (reader, _):
        assert (await until_closed(reader))[:12] in (b"HTTP/1.1 400", b"")
