"""Times models in worker processes beside the same models inside the server, and a process pool."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from asynctriton import Server, Spec, model

TENSORS = {"inputs": {"x": Spec("float32", (-1,))}, "outputs": {"y": Spec("float32", (-1,))}}
ITEMS = 256
SECONDS = 0.25


def echo(x):
    return {"y": x}


def repeat(x):
    for _ in range(ITEMS):
        yield {"y": x}


def compute(x):
    sum(number * number for number in range(50_000))
    return {"y": x}


# The function, its options, the floats in a request, and the requests in flight.
WORKLOADS = {
    "64 B, 1 caller": (echo, {}, 16, 1),
    "64 B, 64 callers, batched": (echo, {"max_batch_size": 64}, 16, 64),
    "602 KB, 4 callers": (echo, {}, 3 * 224 * 224, 4),
    "64 MiB, 1 caller": (echo, {}, 16 << 20, 1),
    "streamed items, 8 callers": (repeat, {}, 16, 8),
    "pure Python, 2 instances": (compute, {"instances": 2}, 16, 4),
}


async def rate(operation, callers):
    async def work(deadline):
        done = 0
        while time.perf_counter() < deadline:
            done += await operation()
        return done

    await operation()
    start = time.perf_counter()
    counts = await asyncio.gather(*(work(start + SECONDS) for _ in range(callers)))
    return sum(counts) / (time.perf_counter() - start)


async def compare(function, options, floats, callers):
    x = np.ones((1, floats) if "max_batch_size" in options else floats, np.float32)
    inside = model(**TENSORS, **options, name="inside")(function)
    worker = model(**TENSORS, **options, name="worker", processes=True)(function)

    async def call(name):
        if function is repeat:
            return sum([1 async for _ in server.stream(name, {"x": x})])
        return len(await server.infer(name, {"x": x}))

    async def call_pool():
        return len(await asyncio.wrap_future(pool.submit(function, x)))

    operations = [lambda: call("inside"), lambda: call("worker")]
    if function is not repeat:
        operations.append(call_pool)
    with ProcessPoolExecutor(inside.instances) as pool:
        async with Server(models=[inside, worker]) as server:
            rounds = [[await rate(each, callers) for each in operations] for _ in range(3)]
    return np.median(rounds, axis=0)


async def main():
    print(f"{'per second':26}{'inside':>10}{'worker':>10}{'pool':>10}")
    for name, workload in WORKLOADS.items():
        print(f"{name:26}", *(f"{each:10,.0f}" for each in await compare(*workload)), sep="")


if __name__ == "__main__":
    asyncio.run(main())
