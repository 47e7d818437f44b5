"""Requests: those that a `model.py` receives, and those that it makes of other models."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..._native import InferenceResponse, InferenceResponseSender, Job, Responder
from ..._native import ModelTensor as Tensor
from ...errors import shorten
from ...forms import SEQUENCE_END, SEQUENCE_START, SequenceStep
from . import scripting
from .errors import TritonModelException, as_text

RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2
MEMORY_GPU, MEMORY_CPU = 0, 1


@dataclass
class PreferredMemory:
    """Where the numeric outputs of a call to another model arrive."""

    preferred_memory_type: int = MEMORY_CPU
    preferred_device_id: int = 0


class InferenceTrace:
    def get_context(self, mode: str = "opentelemetry") -> None:
        """There is no context to pass on, as when NVIDIA's server is not tracing."""


class InferenceRequest:
    """A call to another model. A failure comes back in the response, and is not raised."""

    _flags = _timeout = 0
    _device = "cpu"

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._id = as_text(request_id)
        self._correlation_id = (
            as_text(correlation_id) if isinstance(correlation_id, bytes) else correlation_id
        )
        self._tensors = list(inputs)
        self._outputs = list(map(as_text, requested_output_names))
        self._model = as_text(model_name)
        self._version = model_version
        self._flags = flags
        self._timeout = timeout
        self._parameters = dict(parameters or ())
        if preferred_memory and preferred_memory.preferred_memory_type == MEMORY_GPU:
            self._device = f"cuda:{preferred_memory.preferred_device_id}"
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TritonModelException(f"expected a pb_utils.Tensor, got {shorten(tensor)}")

    def inputs(self) -> list[Tensor]:
        return self._tensors

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def exec(self, decoupled: bool = False) -> InferenceResponse | scripting.ResponseIterator:
        call = self._call()
        return scripting.ResponseIterator(call) if decoupled else call.run_blocking()

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """The request starts now, whether or not the result is awaited."""
        loop = asyncio.get_running_loop()
        if not decoupled:
            return asyncio.Task(self._call().run(), loop=loop, eager_start=True)
        future = loop.create_future()
        future.set_result(self.exec(decoupled=True))
        return future

    def _call(self) -> scripting.Call:
        keywords: dict[str, Any] = {
            "outputs": self._outputs or None,
            "parameters": self._parameters or None,
            "timeout": self._timeout / 1e6 or None,
            "version": None if self._version == -1 else self._version,
            "request_id": self._id or None,
            "device": None if self._device == "cpu" else self._device,
        }
        if self._correlation_id:
            start, end = self._flags & SEQUENCE_START, self._flags & SEQUENCE_END
            keywords["sequence"] = SequenceStep(self._correlation_id, bool(start), bool(end))
        inputs = {tensor._name: tensor._array for tensor in self._tensors}
        return scripting.Call(self._model, inputs, keywords)


class ReceivedRequest(InferenceRequest):
    """One of the requests that `execute` is given. Its tensors are the model's to keep."""

    _sender: InferenceResponseSender | None = None
    _is_rescheduled = False

    def __init__(self, job: Job, responder: Responder) -> None:
        self._job = job
        self._responder = responder
        self._flags = job.flags
        self._tensors = [Tensor(name, array) for name, array in job.inputs().items()]

    def request_id(self) -> str:
        return self._job.id

    def correlation_id(self) -> int | str:
        return self._job.sequence_id or 0

    def requested_output_names(self) -> list[str]:
        return self._job.requested_outputs

    def parameters(self) -> str:
        return json.dumps(self._job.parameters)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled() if self._sender else self._job.cancelled

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            self._sender = InferenceResponseSender(self._job, self._responder)
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags == RELEASE_RESCHEDULE and not self._responder.is_iterative:
            raise TritonModelException(
                "rescheduling needs `sequence_batching { iterative_sequence: true }` in the config"
            )
        self._is_rescheduled = flags == RELEASE_RESCHEDULE

    def _call(self) -> scripting.Call:
        raise TritonModelException("to call a model, make a new pb_utils.InferenceRequest")
