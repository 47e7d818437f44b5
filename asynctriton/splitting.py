"""A request with more rows than its model's `max_batch_size`, run in parts and joined."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from . import _native
from ._native import Response
from .errors import InternalError, InvalidArgumentError, TritonError, UnsupportedError
from .forms import Chunks

PARTS_IN_FLIGHT = 64


def split(
    dispatcher: _native.Dispatcher,
    model: str,
    keywords: Mapping[str, Any],
    batch: int,
    request: object,
) -> SplitCall | None:
    """The call for a request with too many rows, or None for any other."""
    if not isinstance(request, Mapping):
        return None
    inputs = {name: _sliceable(value) for name, value in request.items() if value is not None}
    counts = {name: _rows_in(value) for name, value in inputs.items()}
    if (rows := max(counts.values(), default=0)) <= batch:
        return None
    if min(counts.values()) != rows:
        message = f"model {model!r}: expected as many rows in each input, got {counts}"
        raise InvalidArgumentError(message) from None
    parts = (
        {name: value[start : start + batch] for name, value in inputs.items()}
        for start in range(0, rows, batch)
    )
    return SplitCall(dispatcher, model, keywords, parts)


class SplitCall:
    """Stands in for a prepared `Call`. If one part fails, it cancels the others."""

    def __init__(
        self,
        dispatcher: _native.Dispatcher,
        model: str,
        keywords: Mapping[str, Any],
        parts: Iterable[Mapping[str, Any]],
    ) -> None:
        if (keywords.get("device") or dispatcher.default_device) not in (None, "cpu"):
            raise UnsupportedError(
                f"model {model!r}: the parts of a request over its max_batch_size "
                'are joined on the host, so pass device="cpu" or send fewer rows'
            )
        self._model, self._timeout = model, keywords.get("timeout")
        self._waiting: deque[tuple[int, _native.Call]] = deque()
        keywords = {**keywords, "device": "cpu"}
        for index, part in enumerate(parts):
            call = dispatcher.call(model, part, **keywords)
            call.prepare(snapshot=True)
            self._waiting.append((index, call))
        self._running: dict[int, _native.Call] = {}
        self._responses: dict[int, Response] = {}
        self._errors: list[Exception] = []
        self._callback: Callable[[object], object] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        try:
            self._send()
        except TritonError:
            self.cancel()
            raise
        if self._timeout is not None and self._waiting:  # Later parts start their own timers late.
            late = TimeoutError(f"model {self._model!r} did not finish in {self._timeout:g} s")
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._end, late)

    def on_done(self, callback: Callable[[object], object]) -> None:
        self._callback = callback

    def result(self) -> Response:
        responses, self._responses = self._responses, {}
        if self._errors:
            raise self._errors.pop()
        parts = [responses[index] for index in range(len(responses))]
        first, outputs = parts[0], {}
        for name in first:
            try:
                outputs[name] = np.concatenate([part[name] for part in parts])
            except (ValueError, KeyError) as error:
                raise InternalError(
                    f"output {name!r} of model {self._model!r}: "
                    f"the parts of a split request can't be joined: {error}"
                ) from None
        agreed = {
            name: value
            for name, value in first.parameters.items()
            if all(part.parameters.get(name) == value for part in parts)
        }
        return Response(outputs, first.model, first.version, first.id, agreed, like=first)

    def cancel(self) -> None:
        self._callback = None
        self._waiting.clear()
        while self._running:
            self._running.popitem()[1].cancel()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _send(self) -> None:
        while self._waiting and len(self._running) < PARTS_IN_FLIGHT:
            index, call = self._waiting.popleft()
            call.start()
            self._running[index] = call
            call.on_done(partial(self._finish, index))

    def _finish(self, index: int, _: object) -> None:
        if call := self._running.pop(index, None):
            try:
                self._responses[index] = call.result()
                self._send()
            except (TritonError, TimeoutError) as error:
                self._end(error)
            else:
                if not self._running:
                    self._end()

    def _end(self, *error: Exception) -> None:
        callback = self._callback
        self._errors += error
        self.cancel()
        if callback:
            callback(self)


def _rows_in(value: Any) -> int:
    """The length of an input's first axis. A scalar has none, and gives 0."""
    if not isinstance(value, str | bytes | bytearray | Mapping):
        with suppress(TypeError):
            return len(value)
    return 0


def _sliceable(value: Any) -> Any:
    if not hasattr(value, "__getitem__"):
        with suppress(Exception):  # The request's own checks have said what is wrong with it.
            if isinstance(value, Chunks):
                return np.concatenate(value.pieces)
            return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(value)
    return value
