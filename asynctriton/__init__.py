"""An asyncio-native inference runtime on NVIDIA Triton's core."""

import os

from ._native import Response, Signature, Stream, live_objects
from .cores import usable_cores
from .errors import (
    AlreadyExistsError,
    ErrorCode,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    RequestCancelledError,
    TritonError,
    UnavailableError,
    UnknownError,
    UnsupportedError,
)
from .mapping import Results
from .models.active import ActiveRequest
from .models.context import Context, Request, current_context
from .models.ensemble import Ensemble, Step, ensemble
from .models.model import Model, model
from .models.onnx_session import onnx_session
from .models.stepwise import stepwise
from .options import Options
from .pool import Pool, PoolStats
from .sequence import Sequence
from .server import Server
from .spec import Spec

# onnxruntime reads this when it is imported, and sends telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "ActiveRequest",
    "AlreadyExistsError",
    "Context",
    "Ensemble",
    "ErrorCode",
    "InternalError",
    "InvalidArgumentError",
    "Model",
    "NotFoundError",
    "Options",
    "Pool",
    "PoolStats",
    "Request",
    "RequestCancelledError",
    "Response",
    "Results",
    "Sequence",
    "Server",
    "Signature",
    "Spec",
    "Step",
    "Stream",
    "TritonError",
    "UnavailableError",
    "UnknownError",
    "UnsupportedError",
    "current_context",
    "ensemble",
    "live_objects",
    "model",
    "onnx_session",
    "stepwise",
    "usable_cores",
]
