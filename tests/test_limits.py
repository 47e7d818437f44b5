"""Input far past each stated limit is refused by a process that has little memory and time."""

import pytest
from support import run_python

# The cap on memory is what the process has after its set-up, and 256 MiB.
PROGRAM = """
import asyncio, gzip, json, resource, sys, numpy as np
from pathlib import Path
from asynctriton import *

def cap():
    [used] = [line for line in open_lines("/proc/self/status") if line.startswith("VmData")]
    limit = (int(used.split()[1]) << 10) + (256 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 20
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

def open_lines(path):
    return Path(path).read_text().splitlines()

async def refuses(says, call):
    try:
        answer = await call
    except TritonError as error:
        answer = error
    assert says in str(answer), (says, answer)

ROW = Spec("float32", (-1,))

@model(inputs={"x": ROW}, outputs={"y": ROW}, max_batch_size=4)
def m(x):
    return {"y": x}

async def main():
    async with Server(models=[m], max_waiting=10, max_in_flight=10) as server:
        await check(server)
        assert (await server.infer("m", {"x": [[1]]}))["y"] == 1
"""

LIBRARY = """
    deep = doubled = [0.0]
    for _ in range(10_000):
        deep = [deep]
    for _ in range(60):
        doubled = [doubled, doubled]
    endless = np.broadcast_to(np.float32(0), (10**6, 10**6))
    cap()
    await refuses("nested more than 64", server.infer("m", {"x": deep}))
    await refuses("input 'x'", server.infer("m", {"x": doubled}))
    await refuses("the limit is 32", server.infer("m", {"x": np.zeros((1,) * 64, np.float32)}))
    await refuses("1 to 4 rows", server.infer("m", {"x": endless}))
    await refuses("out of host memory", server.infer("m", {"x": endless.reshape(1, -1)}))
    await refuses("out of host memory", server.infer("m", {"x": range(10**12)}))
    await refuses("no model", server.infer("m" * 10**7, {}))
    await refuses("128 bytes", server.infer("m", {"x": 1}, sequence=SequenceStep("s" * 10**7)))
    await refuses("32 deep", server.load("f", files={"a/" * 10**6 + "b": ""}))
    crowd = [server.stream("m", {"x": 1}).__aenter__() for _ in range(20_000)]
    streams = [await each for each in crowd]
    outcomes = await asyncio.gather(*map(anext, streams), return_exceptions=True)
    assert any("max_waiting" in str(each) for each in outcomes)
"""

HTTP = """
    import httpx2
    from asynctriton.web import App

    async def post(body, path="/v2/models/m/infer", **headers):
        return (await client.post(path, content=body, headers=headers)).text

    async def without_end():
        while True:
            yield bytes(1 << 20)

    def tensor(**fields):
        x = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}
        return json.dumps({"inputs": [x | fields]})

    bomb = gzip.compress(bytes(400 << 20), 1)
    many = json.dumps({"inputs": [], "parameters": dict.fromkeys(map(str, range(10**5)), 1)})
    texts = json.dumps({"model": "m", "input": [""] * 10**6})
    transport = httpx2.ASGITransport(App(server))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        cap()
        await refuses("max_body_size", post(without_end()))
        await refuses("after decompression", post(bomb, **{"content-encoding": "gzip"}))
        await refuses("max_body_size", post(tensor(shape=[10**9, 10**9])))
        await refuses("length <= 64", post(tensor(shape=[1] * 10**6)))
        await refuses("more than 64 deep", post(b"[" * 10**7))
        await refuses("length <= 1024", post(many))
        await refuses("length <= 2048", post(texts, "/v1/embeddings"))
"""

IMAGES = """
    import io, struct, zlib
    from PIL import Image
    from asynctriton.vision import preprocess

    def claiming(width, height):
        Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
        head = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
        return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]

    await server.load(preprocess())
    cap()
    for size in (60_000, 60_000), (9000, 9000), (10**7, 1):
        await refuses("pixels", server.infer("preprocess", {"image": claiming(*size)}))
"""

TABLES = """
    from asynctriton.scoring.formats import open_source

    async def read(name):
        return list(open_source(Path(name), "utf-8", None, lambda names: True).chunks())

    with Path("long.csv").open("w") as file:
        file.write("x\\n")
        file.truncate(4 << 30)
    Path("keys.jsonl").write_text(json.dumps(dict.fromkeys(map(str, range(200_000)), 1)))
    cap()
    await refuses("line over 16 MiB", read("long.csv"))
    await refuses("over 10,000 different keys", read("keys.jsonl"))
"""


@pytest.mark.parametrize("area", ["LIBRARY", "HTTP", "IMAGES", "TABLES"])
def test_input_past_a_limit_is_refused_cheaply_and_the_server_goes_on(area, tmp_path):
    check = f"async def check(server):{globals()[area]}"
    result = run_python(f"{PROGRAM}\n{check}\nasyncio.run(main())", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
