"""Runs an ONNX graph on a GPU, with its inputs and outputs left in that GPU's memory."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._native import Tensor, finished_tensor, to_device_blocking
from ..spec import Spec

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

ONNX_BFLOAT16 = 16


def run_on_gpu(
    session: InferenceSession,
    gpu: int,
    outputs: Mapping[str, Spec],
    feed: Mapping[str, Any],
    options: Any,
) -> dict[str, Any]:
    binding = session.io_binding()
    for name, value in feed.items():
        if isinstance(value, Tensor):
            kind = ONNX_BFLOAT16 if value.dtype.name == "bfloat16" else value.dtype.type
            binding.bind_input(name, "cuda", gpu, kind, value.shape, value._address)
        else:
            binding.bind_cpu_input(name, value)  # A sequence's control inputs.
    for name in outputs:
        binding.bind_output(name, "cuda", gpu)
    try:
        session.run_with_iobinding(binding, options)
    finally:
        binding.synchronize_outputs()  # Also after an error: the inputs are about to be reused.
    return {
        name: finished_tensor(value, value.data_ptr(), gpu, spec.datatype, tuple(value.shape()))
        for (name, spec), value in zip(outputs.items(), binding.get_outputs(), strict=True)
    }


def can_bind(outputs: Mapping[str, Spec], feed: Mapping[str, Any]) -> bool:
    """onnxruntime binds no strings."""
    return all(isinstance(spec.dtype, np.dtype) for spec in outputs.values()) and not any(
        value.dtype.hasobject for value in feed.values()
    )


def on_host(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_device_blocking(value, "cpu") for name, value in feed.items()}
