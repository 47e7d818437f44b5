"""What metrics cost: Triton's on small requests, and your own beside prometheus_client's."""

import asyncio
import functools
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
import prometheus_client

from asynctriton import Server, Spec, metrics, model
from asynctriton.blocking import Client

ROUNDS = 80
SECONDS = 0.05
IN_FLIGHT = 64
SETTINGS = {
    "metrics off": {"metrics": False},
    "metrics on": {"metrics": True},
    "latency_summaries": {"latency_summaries": True},
}


@model(
    inputs={"x": Spec("float32", (16,))},
    outputs={"y": Spec("float32", (16,))},
    max_batch_size=IN_FLIGHT,
)
def echo(x):
    return {"y": x}


@functools.cache
def client_for(setting):
    return Client(Server(models=[echo], **SETTINGS[setting])).start()


async def requests_per_second(server):
    inputs = {"x": np.arange(16, dtype=np.float32)[None]}

    async def call_until(deadline):
        done = 0
        while time.perf_counter() < deadline:
            assert (await server.infer("echo", inputs))["y"][0, -1] == 15
            done += 1
        return done

    start = time.perf_counter()
    counts = await asyncio.gather(*(call_until(start + SECONDS) for _ in range(IN_FLIGHT)))
    return sum(counts) / (time.perf_counter() - start)


def measure(setting):
    client = client_for(setting)
    return client.run(requests_per_second(client.server))


def compare_servers():
    # Triton's counters stay on for the life of a process. Short turns even out the noise.
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1)) for name in SETTINGS}
        rounds = [
            [pool.submit(measure, name).result() for name, pool in pools.items()]
            for _ in range(ROUNDS)
        ]
    for at, name in enumerate(SETTINGS):
        rate = statistics.median(each[at] for each in rounds)
        low, ratio, high = statistics.quantiles(each[at] / each[0] for each in rounds)
        print(f"{name:18} {rate:9,.0f} requests/s  {ratio:.2f}x (quartiles {low:.2f}, {high:.2f})")


def compare_updates():
    ours = metrics.Counter("a"), metrics.Counter("b"), metrics.Histogram("c")
    theirs = (
        prometheus_client.Counter("a", ""),
        prometheus_client.Counter("b", "", ["kind"]),
        prometheus_client.Histogram("c", "", buckets=ours[2].buckets),
    )
    for statement in "plain.inc()", "family.labels(kind='x').inc()", "histogram.observe(0.07)":
        scopes = [
            dict(zip(("plain", "family", "histogram"), each, strict=True))
            for each in (ours, theirs)
        ]
        mine, peers = (
            min(timeit.repeat(statement, globals=scope, number=50_000)) / 50_000 for scope in scopes
        )
        print(f"{statement:30} {mine * 1e9:5.0f} ns, {peers / mine:.2f}x prometheus_client's rate")


if __name__ == "__main__":
    compare_servers()
    compare_updates()
