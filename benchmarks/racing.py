"""Times contenders in turns, so that a machine whose speed drifts favours none."""

import asyncio
import time
from functools import partial

import numpy as np

_TICK = 0.001


def with_callers(contenders, callers):
    """Turns each `await serve(item)` into an `await run(items)` with that many at once."""

    async def run(serve, items):
        remaining = iter(items)

        async def caller():
            for item in remaining:
                await serve(item)

        await asyncio.gather(*(caller() for _ in range(callers)))

    return {name: partial(run, serve) for name, serve in contenders.items()}


async def race(title, contenders, items, rounds):
    """Prints median rates, and the median ratio of the first contender's to each other's."""
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            await asyncio.sleep(0.06)  # A default session's threads spin on after a run.
            started = time.perf_counter()
            await run(items)
            rates[name].append(len(items) / (time.perf_counter() - started))
    print(title)
    first = next(iter(rates))
    for name, each in rates.items():
        ratios = np.divide(rates[first], each)
        versus = f"{first} is {np.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:14} {np.median(each):8.0f} a second  {versus * (name != first)}")


async def report_stalls(contenders, items):
    """Prints how late a timer on the loop fires while each contender runs."""
    print("Loop stall in ms")
    for name, run in contenders.items():
        running, stalls = asyncio.create_task(run(items)), []
        while not running.done():
            due = time.perf_counter() + _TICK
            await asyncio.sleep(_TICK)
            stalls.append(time.perf_counter() - due)
        await running
        p50, p99, worst = 1000 * np.percentile(stalls, [50, 99, 100])
        print(f"  {name:14} p50 {p50:.1f}, p99 {p99:.1f}, worst {worst:.1f}")
