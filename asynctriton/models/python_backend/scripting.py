"""Business logic scripting: what a `model.py` asks of the server that runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ... import errors
from ..._native import InferenceResponse, Response, Stream
from ..._native import ModelTensor as Tensor
from .errors import TritonError, TritonModelException
from .imports import calling_scope, newest_scope

if TYPE_CHECKING:
    from .backend import LoadedPython

_FAILURES = errors.TritonError, TimeoutError


def calling_model() -> LoadedPython:
    """On a thread with no model code, any model will do: they all have the same server."""
    scope = calling_scope() or newest_scope()
    if scope is None:
        raise TritonModelException("this works only in a model.py that a server has loaded")
    model: LoadedPython = scope.owner
    return model


@dataclass
class Call:
    model: str
    inputs: Mapping[str, NDArray[Any]]
    keywords: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.host = calling_model().host

    async def run(self) -> InferenceResponse:
        try:
            return _answer(await self.host.call(self.model, self.inputs, **self.keywords))
        except _FAILURES as error:
            return _failure(error)

    def stream(self) -> Stream:
        # The model goes on meanwhile, and may reuse its arrays.
        inputs = {
            name: array.copy() if isinstance(array, np.ndarray) else array
            for name, array in self.inputs.items()
        }
        return self.host.stream(self.model, inputs, **self.keywords)

    def run_blocking(self) -> InferenceResponse:
        """An async `execute` may block too: the loop that it stalls is its own."""
        try:
            return _answer(self.host.blocking_infer(self.model, self.inputs, **self.keywords))
        except _FAILURES as error:
            return _failure(error)


class ResponseIterator:
    """The responses of a decoupled call. Dropping it cancels the request."""

    def __init__(self, call: Call) -> None:
        self._wait_for = call.host.wait_for
        self._stream: Stream | None = None
        self._last: InferenceResponse | None = None
        self._wait_for(self._open(call))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if response := self._wait_for(self._read()):
            return response
        raise StopIteration

    def cancel(self) -> None:
        self._wait_for(self._cancel())

    async def _open(self, call: Call) -> None:
        try:
            self._stream = await call.stream().__aenter__()
        except _FAILURES as error:
            self._last = _failure(error)

    async def _read(self) -> InferenceResponse | None:
        try:
            if self._stream:
                return _answer(await anext(self._stream))
        except StopAsyncIteration:
            pass
        except _FAILURES as error:
            self._last = _failure(error)
        last, self._last, self._stream = self._last, None, None
        return last

    async def _cancel(self) -> None:
        if stream := self._stream:
            self._stream = None
            self._last = _failure(errors.RequestCancelledError("the request was cancelled"))
            await stream.aclose()


def _answer(response: Response) -> InferenceResponse:
    tensors = [Tensor(name, array) for name, array in response.items()]
    return InferenceResponse(tensors, parameters=response.parameters)


def _failure(error: Exception) -> InferenceResponse:
    code = getattr(error, "code", TritonError.UNAVAILABLE)
    return InferenceResponse(error=TritonError(str(error), code))
