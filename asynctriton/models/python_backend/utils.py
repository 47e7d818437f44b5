"""What a `model.py` imports as `triton_python_backend_utils`."""

import logging
from collections.abc import Buffer, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ... import forms
from ..._native import InferenceResponse as InferenceResponse
from ..._native import InferenceResponseSender as InferenceResponseSender
from ..._native import ModelTensor
from ...logs import get_logger
from ...spec import datatype_of, dtype_of
from . import requests
from .config import ModelConfig as ModelConfig
from .control import is_model_ready as is_model_ready
from .control import load_model as load_model
from .control import unload_model as unload_model
from .errors import TritonError as TritonError
from .errors import TritonModelException as TritonModelException
from .metrics import Metric as Metric
from .metrics import MetricFamily as MetricFamily
from .requests import InferenceRequest as InferenceRequest
from .requests import InferenceTrace as InferenceTrace
from .requests import PreferredMemory as PreferredMemory
from .scripting import ResponseIterator as ResponseIterator
from .scripting import calling_model

Tensor = ModelTensor
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = forms.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = forms.SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = requests.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = requests.RELEASE_RESCHEDULE
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_MEMORY_CPU = requests.MEMORY_CPU
TRITONSERVER_MEMORY_GPU = requests.MEMORY_GPU

_LENGTH_PREFIX = 4

logger = get_logger("asynctriton.models")


class Logger:
    """Writes to the `asynctriton.models` logger."""

    VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        logger.log(level, message, stacklevel=2)

    @staticmethod
    def log_verbose(message: str) -> None:
        logger.debug(message, stacklevel=2)

    @staticmethod
    def log_info(message: str) -> None:
        logger.info(message, stacklevel=2)

    @staticmethod
    def log_warn(message: str) -> None:
        logger.warning(message, stacklevel=2)

    @staticmethod
    def log_error(message: str) -> None:
        logger.error(message, stacklevel=2)


def get_model_dir() -> str:
    """The folder of the calling model's version."""
    return str(calling_model().version_folder)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request._tensors:
        if tensor._name == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Any:
    return next((each for each in inference_response.output_tensors() if each._name == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _named(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _named(model_config.get("output", ()), name)


def _named(tensors: Iterable[dict[str, Any]], name: str) -> dict[str, Any] | None:
    return next((tensor for tensor in tensors if tensor["name"] == name), None)


def triton_to_numpy_type(data_type: int) -> type:
    kind: type = dtype_of(data_type).type
    return kind


def numpy_to_triton_type(data_type: DTypeLike) -> int:
    return datatype_of(data_type)


def triton_string_to_numpy(triton_type_string: str) -> type:
    name = triton_type_string.removeprefix("TYPE_").replace("STRING", "BYTES")
    return triton_to_numpy_type(datatype_of(name))


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    """Each string after its length, as Triton lays them out."""
    items = (item if isinstance(item, bytes) else str(item).encode() for item in input_tensor.flat)
    return b"".join(len(item).to_bytes(_LENGTH_PREFIX, "little") + item for item in items)


def deserialize_bytes_tensor(encoded_tensor: Buffer) -> NDArray[Any]:
    data, items, end = bytes(encoded_tensor), [], 0
    while end < len(data):
        start = end + _LENGTH_PREFIX
        end = start + int.from_bytes(data[end:start], "little")
        items.append(data[start:end])
    if end > len(data):
        raise TritonModelException("the last string of the tensor is cut short")
    return np.array(items, object)
