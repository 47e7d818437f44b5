"""Times `server.map` on the echo backend, beside 64 tasks and NVIDIA's binding with `gather`."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import workloads

DATA = np.arange(16, dtype=np.float32)
ROUNDS = 3


def check(out):
    assert len(out) == len(DATA) and out[-1] == DATA[-1]


async def rate_of(run, count):
    await run(count // 10)
    started = time.perf_counter()
    await run(count)
    return count / (time.perf_counter() - started)


async def ours(home):
    from asynctriton import Server

    def plain(count):
        return ({"IN": DATA} for _ in range(count))

    async def awaited(count):
        for _ in range(count):
            yield {"IN": DATA}

    async def consume(requests):
        async for response in server.map("echo", requests):
            check(response["OUT"])

    async def call(model, inputs):
        return (await server.infer(model, inputs))["OUT"]

    async def turn():
        return (
            await rate_of(lambda count: consume(plain(count)), 15_000),
            await rate_of(lambda count: consume(awaited(count)), 15_000),
            (await workloads.BINDING["unary_c64"](call, None))["rate"],
        )

    # Short turns, since the speed of a shared machine drifts within a second.
    workloads.SECONDS = 0.1
    async with Server(f"{home}/models", backend_directory=f"{home}/backends") as server:
        rates = np.median([await turn() for _ in range(9)], axis=0)
    return dict(zip(["map", "map, async source", "unary_c64"], rates.tolist(), strict=True))


async def official(home):
    import tritonserver

    quiet = dict.fromkeys(["log_error", "log_warn", "log_info"], False)
    server = tritonserver.Server(
        model_repository=f"{home}/models", backend_directory=f"{home}/backends", **quiet
    ).start(wait_until_ready=True)
    model, slots = server.model("echo"), asyncio.Semaphore(64)

    async def one():
        async with slots:
            response = await anext(model.async_infer(inputs={"IN": DATA}))
            check(np.from_dlpack(response.outputs["OUT"]))

    rate = await rate_of(lambda count: asyncio.gather(*(one() for _ in range(count))), 3000)
    server.stop()
    return {"tritonserver, gather": rate}


def compare():
    from compare import HERE, PEERS, as_a_peer, figures

    if not (PEERS / "env").exists():
        subprocess.run([HERE / "setup", PEERS], check=True)
    rounds = [
        figures(sys.executable, __file__, "ours") | as_a_peer("python", __file__, "official")
        for _ in range(ROUNDS)
    ]
    for name in rounds[0]:
        rate = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(each["map"] / each[name] for each in rounds)
        print(f"{name:22}{rate:9,.0f} a second; map has {ratio:5.2f} x its rate")


if __name__ == "__main__":
    if sys.argv[1:]:
        contender = {"ours": ours, "official": official}[sys.argv[1]]
        print(json.dumps(asyncio.run(contender(f"{os.environ['PEERS']}/native"))), flush=True)
    else:
        compare()
