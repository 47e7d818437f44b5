"""One model of each kind. Each doubles its input, and fails on UNLUCKY."""

import asyncio
import os
import signal

import numpy as np

from asynctriton import Spec, Step, current_context, ensemble, model, stepwise

UNLUCKY, DEADLY = 13, 666
ROW, NUMBER = Spec("int64", (-1,)), Spec("int64")
BATCHES = {"inputs": {"x": ROW}, "outputs": {"y": ROW}, "max_batch_size": 16}
STREAMS = {"inputs": {"n": NUMBER}, "outputs": {"i": NUMBER}}

MODEL_PY = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        rows = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [
            pb.InferenceResponse(error=pb.TritonError("unlucky"))
            if x[0, 0] == 13 else pb.InferenceResponse([pb.Tensor("y", 2 * x)])
            for x in rows
        ]
"""
CONFIG = """
backend: "python" max_batch_size: 16
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: -1 }
"""


def double(x):
    if (x[:, 0] == UNLUCKY).any():
        raise ValueError("unlucky")
    return {"y": 2 * x}


plain = model(name="plain", **BATCHES, instances=2)(double)
cached = model(name="cached", **BATCHES, cache=True)(double)
same = model(name="same", **BATCHES)(lambda x: {"y": x})
chain = ensemble(
    "chain", [Step(same, outputs={"y": "mid"}), Step(plain, inputs={"x": "mid"})], **BATCHES
)


@model(**BATCHES)
async def awaiting(x):
    await asyncio.sleep(0)
    return double(x)


@model(**BATCHES)
def relaying(x):
    return current_context().infer("plain", {"x": x})


@model(**BATCHES, processes=True)
def in_worker(x):
    if (x[:, 0] == DEADLY).any():
        os.kill(os.getpid(), signal.SIGKILL)
    return double(x)


def count(n):
    for i in range(n):
        if i == n - 1 == UNLUCKY:
            raise ValueError("unlucky")
        yield {"i": i}


generator = model(name="generator", **STREAMS)(count)


@model(**STREAMS)
async def async_generator(n):
    for item in count(n):
        yield item


@stepwise(**STREAMS, slots=4)
def steps(requests):
    for request in requests:
        with request:
            request.state = request.state or count(int(request.inputs["n"]))
            if item := next(request.state, None):
                request.emit(item)
            else:
                request.finish()


@model(inputs={"x": NUMBER}, outputs={"sum": NUMBER}, stateful=True, max_sequences=2)
def total(x):
    state = current_context().state
    state["sum"] = state.get("sum", np.int64(0)) + x
    return {"sum": state["sum"]}


DOUBLERS = [plain, cached, chain, awaiting, relaying, in_worker]
COUNTERS = [generator, async_generator, steps]
RELOADED = [plain, cached, awaiting, same, *COUNTERS]
