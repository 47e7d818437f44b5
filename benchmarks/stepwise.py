"""Times a stepwise model on our own loop beside the same model as an iterative sequence.

python benchmarks/stepwise.py
"""

import asyncio
import statistics
import time

import numpy as np

from asynctriton import Server, Spec, stepwise

ITEM = {"item": np.zeros(1, np.int32)}
# Streams, items in each, and the seconds that a step spends outside Python whatever its size.
WORKLOADS = [(1, 10_000, 0), (32, 1000, 0), (256, 250, 0), (16, 50, 0.005)]


async def measure(streams, items, step_seconds, iterative):
    sizes = []

    @stepwise(
        inputs={"items": Spec("int64")},
        outputs={"item": Spec("int32", (1,))},
        slots=streams,
        iterative=iterative,
    )
    def step(requests):
        sizes.append(len(requests))
        if step_seconds:
            time.sleep(step_seconds)
        for request in requests:
            request.state = (request.state or int(request.inputs["items"])) - 1
            request.emit(ITEM)
            if not request.state:
                request.finish()

    async def read():
        seen = 0
        async for response in server.stream("step", {"items": items}):
            seen += len(response["item"])
        assert seen == items

    async with Server(models=[step]) as server:
        start = time.perf_counter()
        await asyncio.gather(*(read() for _ in range(streams)))
        return streams * items / (time.perf_counter() - start), statistics.mean(sizes)


async def main():
    for streams, items, step_seconds in WORKLOADS:
        print(f"{streams:3} streams, {step_seconds * 1000:g} ms a step:", end="")
        for name, iterative in ("own loop", False), ("iterative", True):
            rounds = [await measure(streams, items, step_seconds, iterative) for _ in range(3)]
            rate, size = statistics.median(rounds)
            print(f"   {name} {rate:9,.0f} items/s in steps of {size:5.1f}", end="")
        print()


if __name__ == "__main__":
    asyncio.run(main())
