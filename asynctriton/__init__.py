"""An asyncio-native inference runtime on NVIDIA Triton's core."""

import os

from ._native import Response, Signature, Stream, Tensor, on_device, to_device
from .core.settings import HostPolicy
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
from .forms import Chunks, PerHostPolicy, Raw, Scored, SequenceStep
from .leaks import live_objects
from .mapping import Results
from .models.active import ActiveRequest
from .models.context import Context, Request, current_context
from .models.ensemble import Ensemble, Step, ensemble
from .models.model import Model, model
from .models.onnx_model import onnx_model
from .models.onnx_session import onnx_session
from .models.stepwise import stepwise
from .options import Options
from .pool import Pool, PoolStats
from .reports import (
    IndexEntry,
    ModelConfig,
    ModelMetadata,
    ModelState,
    ModelStatistics,
    ServerMetadata,
)
from .sequence import Sequence
from .server import Server
from .spec import Spec
from .tracing import Span, Trace, Tracing

# onnxruntime reads this when it is imported, and sends telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "ActiveRequest",
    "AlreadyExistsError",
    "Chunks",
    "Context",
    "Ensemble",
    "ErrorCode",
    "HostPolicy",
    "IndexEntry",
    "InternalError",
    "InvalidArgumentError",
    "Model",
    "ModelConfig",
    "ModelMetadata",
    "ModelState",
    "ModelStatistics",
    "NotFoundError",
    "Options",
    "PerHostPolicy",
    "Pool",
    "PoolStats",
    "Raw",
    "Request",
    "RequestCancelledError",
    "Response",
    "Results",
    "Scored",
    "Sequence",
    "SequenceStep",
    "Server",
    "ServerMetadata",
    "Signature",
    "Span",
    "Spec",
    "Step",
    "Stream",
    "Tensor",
    "Trace",
    "Tracing",
    "TritonError",
    "UnavailableError",
    "UnknownError",
    "UnsupportedError",
    "current_context",
    "ensemble",
    "live_objects",
    "model",
    "on_device",
    "onnx_model",
    "onnx_session",
    "stepwise",
    "to_device",
    "usable_cores",
]
