"""A torch network on a GPU, one row a request, beside `asyncio.to_thread`. It needs torch."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import torch

from asynctriton import Server, Spec, model

WIDTH, LAYERS, ROUNDS, SECONDS = 1024, 8, 5, 0.4
ROW = np.random.default_rng(0).random((1, WIDTH), np.float32)
PORTS = {"inputs": {"x": Spec("float32", (WIDTH,))}, "outputs": {"y": Spec("float32", (WIDTH,))}}
layers = [each for _ in range(LAYERS) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
net = torch.nn.Sequential(*layers).requires_grad_(False).cuda()


@model(**PORTS, max_batch_size=64, device="cuda")
def on_gpu(x: Any) -> dict[str, Any]:
    return {"y": net(torch.from_dlpack(x))}


def by_hand(x: Any) -> Any:
    return net(torch.from_numpy(x).cuda()).cpu().numpy()


@model(**PORTS, max_batch_size=64)
def on_host(x: Any) -> dict[str, Any]:
    return {"y": by_hand(x)}


async def rate(ask: Callable[[], Awaitable[object]], callers: int) -> float:
    started, answered = time.perf_counter(), 0

    async def caller() -> None:
        nonlocal answered
        while time.perf_counter() < started + SECONDS:
            await ask()
            answered += 1

    await asyncio.gather(*(caller() for _ in range(callers)))
    return answered / (time.perf_counter() - started)


async def main() -> None:
    async with Server(models=[on_gpu, on_host]) as server:
        ways: dict[str, Callable[[], Awaitable[Any]]] = {
            'device="cuda"': lambda: server.infer("on_gpu", {"x": ROW}),
            "copies by torch": lambda: server.infer("on_host", {"x": ROW}),
            "to_thread": lambda: asyncio.to_thread(by_hand, ROW),
        }
        np.testing.assert_allclose((await server.infer("on_gpu", {"x": ROW}))["y"], by_hand(ROW))
        for callers in 1, 64:
            rounds = [[await rate(ask, callers) for ask in ways.values()] for _ in range(ROUNDS)]
            rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
            for name, each in zip(ways, rates, strict=True):
                print(f"{callers:2} callers, {name}: {each:,.0f}/s, {each / rates[-1]:.2f}x")


if __name__ == "__main__":
    asyncio.run(main())
