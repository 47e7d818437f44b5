"""A series of requests that a stateful model treats as one conversation."""

import asyncio
import secrets
from collections import deque
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from . import _native
from ._native import Response
from .errors import AlreadyExistsError, InvalidArgumentError, RequestCancelledError, TritonError
from .models.host import Host

_open: dict[tuple[_native.Dispatcher, str, int | str], Sequence] = {}
_BROKEN = "one of its requests was cancelled, so its state is unknown"


class Sequence:
    """Requests run one at a time, in the order of the calls to `infer`.

    Leaving the block frees the sequence's slot and state, however it is left.
    """

    def __init__(self, dispatcher: _native.Dispatcher, model: str, id: int | str | None) -> None:
        self.model = model
        # Some models take their ids as 32-bit integers.
        self.id = 1 + secrets.randbelow(2**31 - 1) if id is None else id
        self._has_own_id = id is None
        self._dispatcher = dispatcher
        self._queue: deque[tuple[_native.Call, asyncio.Future[Response], bool]] = deque()
        self._last_sent: _native.Call | None = None  # While Triton has the sequence open.
        self._refusal: str | None = "use `async with server.sequence(...)`"

    async def __aenter__(self) -> Self:
        route = self._dispatcher.route_to(self.model)
        if not route.is_stateful:
            raise InvalidArgumentError(
                f"model {self.model!r} is not stateful: call infer() instead"
            )
        if self._has_own_id and route.has_text_ids:
            self.id = str(self.id)
        if self._key in _open:
            raise AlreadyExistsError(f"model {self.model!r} has an open sequence {self.id!r}")
        _open[self._key] = self
        self._refusal = None
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        was_interrupted = kind is not None or self._refusal == _BROKEN
        self._refusal = "it has ended"
        try:
            if kind is None and self._queue:
                await asyncio.wait([future for _, future, _ in self._queue])
        finally:
            self._cancel_queued()
            _open.pop(self._key, None)
            ending = self._end()
        if ending and not was_interrupted:
            await ending.wait()

    def infer(
        self, inputs: Mapping[str, Any], *, end: bool = False, **keywords: Any
    ) -> Coroutine[None, None, Response]:
        """Queues a request now, with a copy of its inputs. It takes `Server.infer`'s keywords.

        `end` tells the model that this is the last one.
        """
        if self._refusal:
            raise InvalidArgumentError(f"sequence {self.id!r} of {self.model!r}: {self._refusal}")
        call = self._dispatcher.call(self.model, inputs, **keywords)
        call.join_sequence(self.id, start=False, end=end)
        call.prepare(snapshot=True)
        if end:
            self._refusal = "it has ended"
        future = asyncio.get_running_loop().create_future()
        self._queue.append((call, future, end))
        if len(self._queue) == 1:
            self._send_next()
        return self._wait(future)

    @property
    def _key(self) -> tuple[_native.Dispatcher, str, int | str]:
        return self._dispatcher, self.model, self.id

    async def _wait(self, future: asyncio.Future[Response]) -> Response:
        try:
            return await future
        except asyncio.CancelledError, TimeoutError:
            self._break()
            raise

    def _break(self) -> None:
        # The model may or may not have seen the request, so later answers could be wrong.
        self._refusal = _BROKEN
        self._cancel_queued()

    def _send_next(self) -> None:
        call, _, end = self._queue[0]
        call.join_sequence(self.id, start=self._last_sent is None, end=end)
        try:
            call.start()
        except TritonError as error:
            self._resolve(error)
        else:
            call.on_done(self._on_done)

    def _on_done(self, _: object) -> None:
        if self._queue:
            try:
                outcome: Response | Exception = self._queue[0][0].result()
            except (TritonError, TimeoutError) as error:
                outcome = error
            self._resolve(outcome)

    def _resolve(self, outcome: Response | Exception) -> None:
        future = self._pop()
        if not future.done():
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        if isinstance(outcome, TimeoutError) or future.cancelled():
            self._break()
        elif self._queue:
            asyncio.get_running_loop().call_soon(self._resume)

    def _resume(self) -> None:
        if self._queue and not self._queue[0][0].started:
            self._send_next()

    def _pop(self) -> asyncio.Future[Response]:
        call, future, end = self._queue.popleft()
        if call.reached_triton:
            self._last_sent = None if end else call
        return future

    def _cancel_queued(self) -> None:
        while self._queue:
            self._queue[0][0].cancel()
            future = self._pop()
            if not future.done():
                future.set_exception(RequestCancelledError(f"sequence {self.id!r} was cut short"))
                future.exception()  # Nobody need be waiting.

    def _end(self) -> asyncio.Event | None:
        """Triton frees a slot only for a request that is flagged as the last."""
        call, self._last_sent = self._last_sent, None
        if call is None and self._queue and self._queue[0][0].reached_triton:
            call = self._queue[0][0]
        if call is None:
            return None
        with suppress(TritonError):  # The server has closed, and the sequence with it.
            call = call.closing_call()
            call.start()
            ended = asyncio.Event()
            call.on_done(lambda _: ended.set())
            return ended
        return None


def end_sequences(host: Host, model: str | None = None) -> None:
    """Frees the slots of open sequences: the requests that wait for one pin their model."""
    sequences = [
        sequence
        for (dispatcher, name, _), sequence in _open.copy().items()
        if dispatcher is host.dispatcher and model in (None, name)
    ]
    loose = host.dispatcher.sequences.take_abandoned(0, model)

    async def end() -> None:
        _start_each(loose)
        for sequence in sequences:
            sequence._end()

    if sequences or loose:
        host.block_on(end())


def end_abandoned_sequences(host: Host, timeout: float) -> None:
    """A caller that manages its own sequence, such as an HTTP client, may go and never end it."""
    if calls := host.dispatcher.sequences.take_abandoned(timeout):
        host.loop.call_soon_threadsafe(_start_each, calls)


def _start_each(calls: list[_native.Call]) -> None:
    for call in calls:
        with suppress(TritonError):  # The server has closed, and the sequence with it.
            call.start()
