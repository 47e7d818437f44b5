"""What a server costs to import, start, keep and close, and what each request costs."""

import asyncio
import os
import statistics
import time
from pathlib import Path

import numpy as np
from compare import PEERS

X = {"IN": np.arange(16, dtype=np.float32)}


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


async def microseconds_each(server, in_flight, requests):
    """Processor time, so that the waits at low concurrency don't count."""

    async def worker():
        for _ in range(requests // in_flight):
            await server.infer("echo", X)

    began = time.process_time()
    await asyncio.gather(*(worker() for _ in range(in_flight)))
    return 1e6 * (time.process_time() - began) / requests


async def main():
    memory, began = resident_mib(), time.perf_counter()
    from asynctriton import Server

    print(f"import              {1e3 * (time.perf_counter() - began):7.1f} ms after numpy")
    async with Server():
        await asyncio.sleep(0.5)
        began = time.process_time()
        await asyncio.sleep(2)
        print(f"idle                {100 * (time.process_time() - began) / 2:7.2f} % of a core")
        print(f"idle                {resident_mib() - memory:7.1f} MiB above Python with numpy")

    starts, closes = [], []
    for _ in range(20):
        began = time.perf_counter()
        async with Server():
            starts.append(time.perf_counter() - began)
        closes.append(time.perf_counter() - began - starts[-1])
    print(f"start               {1e3 * statistics.median(starts):7.1f} ms")
    print(f"close               {1e3 * statistics.median(closes):7.1f} ms")

    async with Server(
        PEERS / "native/models", backend_directory=PEERS / "native/backends"
    ) as server:
        for in_flight in 1, 10, 100, 1000, 10_000:
            cost = await microseconds_each(server, in_flight, max(20 * in_flight, 30_000))
            print(f"{in_flight:6,} in flight    {cost:7.1f} µs of processor time for each request")


if __name__ == "__main__":
    asyncio.run(main())
