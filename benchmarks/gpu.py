"""The pool on a GPU, beside the bare driver. With no GPU it says why and ends."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

from asynctriton import Server, Spec, TritonError, model, to_device

type Work = Callable[[], Awaitable[object]]

BATCH = 100  # Allocations for each timing, since one is too short for the clock.


def call(name: str, *arguments: object) -> Any:
    from cuda.bindings import driver

    result, *values = getattr(driver, name)(*arguments)
    if result:
        raise RuntimeError(f"{name} failed with {result.name}")
    return values[0] if values else None


async def compare(title: str, target: float, ours: Work, other: Work, seconds: float) -> None:
    """Times the two in turns, and prints how many times faster ours is."""
    times: dict[Work, list[float]] = {ours: [], other: []}
    deadline = time.monotonic() + seconds
    while len(times[ours]) < 5 or time.monotonic() < deadline:
        for work, taken in times.items():
            started = time.perf_counter()
            await work()
            taken.append(time.perf_counter() - started)
    mine, theirs = (statistics.median(taken[2:]) * 1e6 for taken in times.values())
    print(f"{title}: {mine:,.0f} us to {theirs:,.0f} us, {theirs / mine:.2f}x (target {target}x)")


async def main(seconds: float, size: int) -> None:
    made: dict[str, Any] = {}

    @model(inputs={"x": Spec("int64")}, outputs={"y": Spec("uint8", (-1,))}, device="cuda")
    def large(x: object) -> dict[str, Any]:
        return made

    async with Server() as server:
        try:
            made["y"] = on_gpu = server.pool.empty(size, "uint8", "cuda")
        except TritonError as error:
            return print(f"skipped: {error}")
        await server.load(large)
        pinned = server.pool.empty(size, "uint8", "pinned")
        call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", 0))
        stream, bare = call("cuStreamCreate", 1), call("cuMemAlloc", size)

        async def from_pool() -> None:
            for _ in range(BATCH):
                server.pool.empty(size, "uint8", "cuda")

        async def from_driver() -> None:
            for _ in range(BATCH):
                call("cuMemFree", call("cuMemAlloc", size))

        async def copy(target: Any, source: Any) -> None:
            call("cuMemcpyAsync", int(target), int(source), size, stream)
            call("cuStreamSynchronize", stream)

        await compare(f"{BATCH} cached blocks, to cuMemAlloc", 20, from_pool, from_driver, seconds)
        await compare(
            "an output kept on the GPU, to one in pageable memory",
            10,
            lambda: server.infer("large", {"x": 0}, device="cuda"),
            lambda: server.infer("large", {"x": 0}, device="cpu"),
            seconds,
        )
        await compare(
            "pinned to GPU, to cuMemcpyAsync",
            0.9,
            lambda: to_device(pinned, "cuda"),
            lambda: copy(bare, pinned.ctypes.data),
            seconds,
        )
        await compare(
            "GPU to pinned, to cuMemcpyAsync",
            0.9,
            lambda: on_gpu.to("pinned"),
            lambda: copy(pinned.ctypes.data, bare),
            seconds,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each comparison")
    parser.add_argument("--mebibytes", type=int, default=64, help="the size of each array")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.seconds, arguments.mebibytes << 20))
