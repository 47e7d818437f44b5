"""What each feature costs, as a ratio to the same request without it, with 64 callers."""

import asyncio
import statistics
import time

import numpy as np
from compare import PEERS

from asynctriton import Server, Spec, Step, Tracing, ensemble, model

CALLERS, ROUNDS, SLICE = 64, 7, 0.06
ROW = Spec("float32", (-1,))
TENSORS = {"inputs": {"IN": ROW}, "outputs": {"OUT": ROW}}
X = {"IN": np.arange(16, dtype=np.float32)}
FORTY = {f"x{n}": X["IN"] for n in range(40)}


def echo(IN):
    return {"OUT": IN}


async def async_echo(IN):
    return {"OUT": IN}


TWO_STEPS = [
    Step("echo", inputs={"IN": "IN"}, outputs={"OUT": "middle"}),
    Step("echo", inputs={"IN": "middle"}, outputs={"OUT": "OUT"}),
]
MODELS = [
    model(name="plain", **TENSORS)(echo),
    model(name="async", **TENSORS)(async_echo),
    model(name="cached", **TENSORS, cache=True)(echo),
    model(name="stateful", **TENSORS, stateful=True)(echo),
    model(name="forty", inputs=dict.fromkeys(FORTY, ROW), outputs={"OUT": ROW})(
        lambda **inputs: {"OUT": inputs["x0"]}
    ),
    ensemble("two", TWO_STEPS, **TENSORS),
]


def asking(name, inputs=X, **keywords):
    async def ask(server, deadline):
        done = 0
        while time.perf_counter() < deadline:
            assert len((await server.infer(name, inputs, **keywords))["OUT"]) == 16
            done += 1
        return done

    return ask


async def in_a_sequence(server, deadline):
    done = 0
    async with server.sequence("stateful") as sequence:
        while time.perf_counter() < deadline:
            assert len((await sequence.infer(X))["OUT"]) == 16
            done += 1
    return done


# The first of each group is what the others are compared with.
GROUPS = [
    {
        "native echo": asking("echo"),
        "traced": asking("echo", trace=Tracing(id)),
        "timeout": asking("echo", timeout=10),
        "three parameters": asking("echo", parameters={"a": 1, "b": 0.5, "c": "text"}),
        "strided input": asking("echo", {"IN": np.arange(32, dtype=np.float32)[::2]}),
        "list as input": asking("echo", {"IN": [n / 3 for n in range(16)]}),
        "ensemble of two": asking("two"),
    },
    {
        "@model echo": asking("plain"),
        "async def": asking("async"),
        "cache hit": asking("cached"),
        "forty inputs": asking("forty", FORTY),
        "sequence": in_a_sequence,
    },
]


async def rate(server, ask):
    began = time.perf_counter()
    counts = await asyncio.gather(*(ask(server, began + SLICE) for _ in range(CALLERS)))
    return sum(counts) / (time.perf_counter() - began)


async def main():
    native = PEERS / "native"
    async with Server(
        native / "models",
        models=MODELS,
        backend_directory=native / "backends",
        response_cache=2**20,
    ) as server:
        for group in GROUPS:
            rounds = [[await rate(server, ask) for ask in group.values()] for _ in range(ROUNDS)]
            for at, name in enumerate(group):
                typical = statistics.median(each[at] for each in rounds)
                ratio = statistics.median(each[at] / each[0] for each in rounds)
                print(f"{name:18}{typical:10,.0f} a second {ratio:6.2f}")


if __name__ == "__main__":
    asyncio.run(main())
