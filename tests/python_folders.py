"""Writes `backend: "python"` folders for tests."""

import textwrap

from support import write_model

DECOUPLED = "model_transaction_policy { decoupled: true }"
ITERATIVE = "sequence_batching { iterative_sequence: true }"
PROCESSES = 'parameters { key: "processes" value { string_value: "true" } }'
HEADER = """\
import asyncio, json, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def x(request):
    return pb.get_input_tensor_by_name(request, "x").as_numpy()

def y(value, **keywords):
    return pb.InferenceResponse([pb.Tensor("y", np.asarray(value))], **keywords)

def text(value):
    return y(np.array([json.dumps(value)], object))

class TritonPythonModel:
"""


def write_python(repository, name, methods, extra="", kind="INT64", files=None, **keywords):
    """A model from `x` to `y`, whose class has these methods."""
    config = f"""
        backend: "python"
        input {{ name: "x" data_type: TYPE_{kind} dims: -1 }}
        output {{ name: "y" data_type: TYPE_{kind} dims: -1 }}
        {extra}
    """
    source = HEADER + textwrap.indent(textwrap.dedent(methods), "    ")
    return write_model(
        repository, name, config, files={"model.py": source} | (files or {}), **keywords
    )


def answering(expression):
    """An `execute` that gives this expression of `request` for each request."""
    return f"def execute(self, requests): return [{expression} for request in requests]"


async def values(stream):
    return [response["y"].item() async for response in stream]
