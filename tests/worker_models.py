"""Models for the tests of worker processes, which have to import them by name."""

import asyncio
import ctypes
import os
import resource
import time
from pathlib import Path

import numpy as np

from asynctriton import NotFoundError, Spec, current_context, model
from asynctriton.metrics import Counter

NUMBERS = {"inputs": {"x": Spec("int64", (-1,))}, "outputs": {"y": Spec("int64", (-1,))}}
REMOTE = NUMBERS | {"processes": True}
FOURS = {"max_batch_size": 4, "config": {"dynamic_batching": {"preferred_batch_size": [4]}}}
FOURS["max_queue_delay"] = 5


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def note(event):
    """Leaves a file where the request says, for the test to see."""
    Path(current_context().parameters["folder"], event).touch()


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Actions:
    """Does what the request's parameter `do` names."""

    def __init__(self):
        self.kept = []
        self.calls = Counter("worker_calls")

    def __call__(self, x):
        return getattr(self, current_context().parameters.get("do", "pid"))(x)

    def pid(self, x):
        return {"y": [os.getpid()]}

    def crash(self, x):
        segfault()

    def exit(self, x):
        os._exit(3)

    def spin(self, x):
        note("started")
        ctypes.PyDLL(None).sleep(60)  # It keeps the GIL.

    def wait_for_cancel(self, x):
        note("started")
        while not current_context().cancelled:
            time.sleep(0.001)
        return {"y": x}

    def keep(self, x):
        x += 1
        self.kept.append(x)
        return {"y": np.array([each[-1] for each in self.kept])}

    def echo(self, x):
        return {"y": x[::-1][::-1]}

    def reverse(self, x):
        return {"y": x[::-1]}

    def describe(self, x):
        context = current_context()
        context.set_response_parameters(id=context.requests[0].id, **context.parameters)
        self.calls.inc()
        return {"y": [int(self.calls.value)]}

    def call(self, x):
        context = current_context()
        items = [response["y"].item() for response in context.stream("count_inside", {"x": x})]
        return {"y": context.infer("double_inside", {"x": items})["y"]}

    def call_absent(self, x):
        current_context().infer("absent", {"x": x})

    def value_error(self, x):
        raise ValueError("no good")

    def not_found(self, x):
        raise NotFoundError("no good")

    def system_exit(self, x):
        raise SystemExit("no good")

    def unpicklable(self, x):
        raise Unpicklable("no", "good")

    def none(self, x):
        return None

    def wrong_type(self, x):
        return {"y": x / 2}

    def wrong_name(self, x):
        return {"z": lambda: 0}

    def wrong_parameter(self, x):
        current_context().set_response_parameters(k=lambda: 0)
        return {"y": x}


actions = model(**REMOTE, name="actions")(Actions)


@model(**NUMBERS)
def double_inside(x):
    return {"y": 2 * x}


@model(**NUMBERS)
def count_inside(x):
    yield from ({"y": [number]} for number in range(x[0]))


def double_batch(x):
    if (x == -1).any():
        raise ValueError("negative")
    if (x == -2).any():
        segfault()
    for request in current_context().requests:
        request.response_parameters["first"] = int(x[request.rows][0, 0])
    x *= 2
    return {"y": x.astype("int8") if (x == -6).any() else x}


async def double_batch_later(x):
    await asyncio.sleep(0)
    return double_batch(x)


batches = [model(**REMOTE, **FOURS, name="m")(each) for each in (double_batch, double_batch_later)]


@model(**REMOTE, instances=2)
async def waiting(x):
    context = current_context()
    try:
        note(f"started{x[0]}")
        await asyncio.sleep(x[1])
    finally:
        note(f"ended{x[0]}")
    async with context.async_stream("count_inside", {"x": [3]}) as stream:
        items = [response["y"].item() async for response in stream]
    response = await context.async_infer("double_inside", {"x": items})
    return {"y": [os.getpid(), *response["y"]]}


def count(x):
    """Takes how many items, how long each is, and at which one to raise."""
    try:
        for number in range(x[0]):
            if number == x[2]:
                raise ValueError("no good")
            current_context().set_response_parameters(time=time.monotonic())
            yield {"y": np.full(x[1], number)}
    finally:
        note(f"closed{x[0]}")


async def count_later(x):
    items = count(x)
    try:
        for item in items:
            yield item
    finally:
        items.close()


counters = [model(**REMOTE, name="m")(each) for each in (count, count_later)]


@model(**REMOTE, stateful=True)
def total(x):
    if x[0] < 0:
        segfault()
    state = current_context().state
    state["total"] = state.get("total", 0) + x[0]
    return {"y": [state["total"], len(current_context()._model.states)]}


@model(inputs={"x": Spec(str, (-1,))}, outputs={"y": Spec(str, (-1,))}, processes=True, warmup=1)
def shout(x):
    return {"y": [text.upper() for text in x]}


class Fussy:
    """Starts only while its folder has a file `may_start`."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "may_start").read_text()

    def __call__(self, x):
        return {"y": [os.getpid()]}

    def close(self):
        (self.folder / "closed").touch()


@model(inputs={"x": Spec("int64")}, outputs={"y": Spec("int64")}, processes=True)
def circling(x):
    return current_context().infer("back", {"x": x})
