"""Responses, and their way from a `model.py` to the request's job."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ... import errors
from ..._native import Job
from ...errors import error_for, shorten
from .errors import TritonError, TritonModelException
from .tensors import Tensor

FINAL = 1


class InferenceResponse:
    __slots__ = "_error", "_parameters", "_tensors"

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        self._error = error
        self._parameters = parameters
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TritonModelException(f"expected a pb_utils.Tensor, got {shorten(tensor)}")
        if error is not None and not isinstance(error, TritonError):
            raise TritonModelException(f"expected a pb_utils.TritonError, got {shorten(error)}")

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(dict(self._parameters or ()))


class InferenceResponseSender:
    """Answers one request, from any thread. If it is dropped before FINAL, the request fails."""

    __slots__ = "_has_responded", "_is_closed", "_job", "_rules"

    def __init__(self, job: Job, rules: Rules) -> None:
        self._job = job
        self._rules = rules
        self._has_responded = self._is_closed = False

    def is_cancelled(self) -> bool:
        return self._job.cancelled and not self._is_closed

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        rules = self._rules
        if flags or self._is_closed or not rules.decoupled or response is None:
            self._check(response, flags)
        self._is_closed = flags == FINAL
        try:
            if response is not None:
                self._has_responded = True
                rules.respond(self._job, response, self._is_closed or not rules.decoupled)
            elif rules.decoupled and not rules.hands_back(self._job):
                self._job.finish()
        except errors.TritonError as error:
            self._job.fail(error)
            raise TritonModelException(str(error)) from None

    def _check(self, response: InferenceResponse | None, flags: int) -> None:
        if self._is_closed:
            raise TritonModelException("this request has already had its FINAL flag")
        if flags not in (0, FINAL):
            raise TritonModelException(f"expected flags of 0 or FINAL, got {shorten(flags)}")
        if response is None and not flags:
            raise TritonModelException("expected a response, the FINAL flag or both")
        if not self._rules.decoupled and self._has_responded == (response is not None):
            raise TritonModelException("a model that is not decoupled sends exactly one response")


class Rules:
    """What a model's config says about its responses."""

    __slots__ = "decoupled", "is_iterative", "outputs"

    def __init__(self, config: dict[str, Any]) -> None:
        self.decoupled = using_decoupled_model_transaction_policy(config)
        self.is_iterative = config.get("sequence_batching", {}).get("iterative_sequence", False)
        self.outputs = {output["name"] for output in config["output"]}

    def respond(self, job: Job, response: InferenceResponse, final: bool) -> None:
        if not isinstance(response, InferenceResponse):
            raise errors.InternalError(
                f"expected a pb_utils.InferenceResponse, got {shorten(response)}"
            )
        error = response._error
        if self.is_iterative and (final or error) and self.hands_back(job):
            return
        if error is not None:
            return job.fail(error_for(error.code(), error.message()))
        if response._parameters:
            job.response_parameters = dict(response._parameters)
        # As on NVIDIA's backend, a tensor that the config doesn't name is left out.
        known = self.outputs
        job.send({t._name: t._array for t in response._tensors if t._name in known}, final)

    def hands_back(self, job: Job) -> bool:
        """Triton frees a cancelled iterative request's slot only if it is rescheduled."""
        if self.is_iterative and job.cancelled:
            job.reschedule()
            return True
        return False


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))
