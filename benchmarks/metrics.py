"""What metrics cost: Triton's on small requests, and your own beside prometheus_client's."""

import asyncio
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import prometheus_client

from asynctriton import Server, metrics

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import ROOT, compile_backend, probe_config, write_model

ROUNDS = 9
SECONDS = 0.5
IN_FLIGHT = 64
SETTINGS = {
    "metrics off": {"metrics": False},
    "metrics on": {"metrics": True},
    "failure_reasons": {"failure_reasons": True},
    "latency_summaries": {"latency_summaries": True},
}


async def requests_per_second(folder, options):
    inputs = {"x": np.arange(16, dtype=np.float32)}

    async def call_until(deadline):
        done = 0
        while time.perf_counter() < deadline:
            assert (await server.infer("echo", inputs))["x_out"][-1] == 15
            done += 1
        return done

    async with Server(folder / "models", backend_directory=folder, **options) as server:
        start = time.perf_counter()
        counts = await asyncio.gather(*(call_until(start + SECONDS) for _ in range(IN_FLIGHT)))
        return sum(counts) / (time.perf_counter() - start)


def measure(folder, options):
    return asyncio.run(requests_per_second(folder, options))


def compare_servers(folder):
    compile_backend(ROOT / "tests/backends/probe.c", folder)
    write_model(folder / "models", "echo", probe_config())
    # Once on, Triton's metrics stay on for the life of the process.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rounds = [
            [pool.submit(measure, folder, options).result() for options in SETTINGS.values()]
            for _ in range(ROUNDS)
        ]
    for at, name in enumerate(SETTINGS):
        rate = statistics.median(each[at] for each in rounds)
        ratio = statistics.median(each[at] / each[0] for each in rounds)
        print(f"{name:24} {rate:9,.0f} requests/s  {ratio:.2f}x")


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
    with tempfile.TemporaryDirectory() as scratch:
        compare_servers(Path(scratch))
    compare_updates()
