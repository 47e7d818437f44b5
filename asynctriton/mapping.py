"""`Server.map`: many requests through a bounded window, with no task for each."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from . import _native
from ._native import Response
from .errors import InvalidArgumentError, RequestCancelledError, TritonError, check_number, shorten
from .splitting import SplitCall, measure

type Requests = Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]
type Outcome = Response | TritonError | TimeoutError
type _Call = _native.Call | SplitCall | _Refused

# The default window is so many requests, or so many batches of single rows if that is more.
WINDOW_REQUESTS = 256
WINDOW_BATCHES = 8
# Large requests fill it sooner, though never fewer than four.
MOST_BATCHES = 64
MOST_BYTES = 128 << 20
FEWEST_REQUESTS = 4


class Results[T]:
    """The responses to many requests. Closing or dropping it cancels those that are left."""

    # The window never points back here, so that dropping this is noticed at once.
    _window: Window | None = None

    def __init__(self, window: Window, return_exceptions: bool) -> None:
        self._window, self._return_exceptions = window, return_exceptions

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        window = self._window
        if window is None:
            raise StopAsyncIteration
        outcome: Any = window.take()
        if outcome is None:
            outcome = await window.wait()
        if type(outcome) is not Response and not self._return_exceptions:
            await self.aclose()
            try:
                raise outcome
            finally:
                del outcome  # Or it would be in a cycle with its traceback.
        return outcome  # type: ignore[no-any-return]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        window, self._window = self._window, None
        if window and (feeder := window.close()):
            await asyncio.wait([feeder])

    def __del__(self) -> None:
        if self._window:
            self._window.close()


class Window:
    """The requests that have been read, until their outcomes are taken.

    Each takes up some of its `_room`: one unit, or more if it has many rows or bytes.
    """

    def __init__(
        self,
        dispatcher: _native.Dispatcher,
        model: str,
        requests: Requests,
        keywords: dict[str, Any],
        concurrency: int | None,
        ordered: bool,
        max_in_flight: int,
    ) -> None:
        if isinstance(requests, Mapping | str) or not isinstance(
            requests, Iterable | AsyncIterable
        ):
            raise InvalidArgumentError(
                f"expected an iterable with the inputs of each request, got {shorten(requests)}"
            )
        if concurrency is not None:
            check_number("concurrency", concurrency, least=1)
        self._dispatcher, self._model, self._keywords = dispatcher, model, keywords
        dispatcher.call(model, {}, **keywords)  # An unknown keyword raises here.
        self._requests: Requests | None = requests  # Until the first read.
        self._concurrency, self._ordered, self._max_in_flight = concurrency, ordered, max_in_flight
        self._source: Iterator[Mapping[str, Any]] | None = None
        self._feeder: asyncio.Task[None] | None = None
        self._running: dict[int, _Call] = {}
        self._finished: dict[int, tuple[Outcome, int]] = {}  # By turn, with the room that it takes.
        self._read = self._arrived = self._taken = self._room = 0
        self._in_hand = 0  # The room of the last outcome, freed when the next is asked for.
        self._ending: BaseException | None = None  # Raised after the last outcome.
        self._reader: asyncio.Future[None] | None = None
        self._has_room = asyncio.Event()

    def take(self) -> Outcome | None:
        """The next outcome, if it is there."""
        self._room += self._in_hand
        self._in_hand = 0
        if self._room > 0:
            self._refill()
        entry = self._finished.pop(self._taken, None)
        if entry is None:
            return None
        self._taken += 1
        outcome, self._in_hand = entry
        return outcome

    async def wait(self) -> Outcome:
        if self._reader:
            raise RuntimeError("another task is already waiting for this map")
        if self._requests is not None:
            self._open()
        while (outcome := self.take()) is None:
            if self._ending and self._taken == self._read:
                try:
                    raise self._ending
                finally:
                    self._ending = StopAsyncIteration()
            self._reader = self._loop.create_future()
            try:
                await self._reader
            except BaseException:
                # A later read raises, so that a map that was cut short never looks whole.
                self.close(RequestCancelledError(f"the map over {self._model!r} was cancelled"))
                raise
            finally:
                self._reader = None
        return outcome

    def close(self, ending: BaseException | None = None) -> asyncio.Task[None] | None:
        """Cancels what is left. Gives the task that reads an async source, if it has yet to end."""
        running, self._running = self._running, {}
        for call in running.values():
            call.cancel()
        self._finished.clear()
        self._taken, self._room, self._in_hand = self._read, 0, 0
        feeder, self._feeder = self._feeder, None
        self._end(ending)
        if feeder is None or feeder.done() or self._loop.is_closed():
            return None
        feeder.cancel()
        return feeder

    def _open(self) -> None:
        self._loop = asyncio.get_running_loop()
        signature = self._dispatcher.route_to(self._model).latest
        if (version := self._keywords.get("version")) is not None:
            check_number("version", version)
            signature = self._dispatcher.route_to(self._model).version(version)
        self._batch = signature.max_batch_size
        wanted = max(WINDOW_REQUESTS, WINDOW_BATCHES * self._batch)
        self._size = self._room = self._concurrency or min(wanted, self._max_in_flight)
        self._heaviest = 1 if self._concurrency else max(1, self._size // FEWEST_REQUESTS)
        requests, self._requests = self._requests, None
        if isinstance(requests, AsyncIterable):
            # A task of its own, or a source that waits would hold up finished responses.
            self._feeder = self._loop.create_task(self._feed(requests))
        elif requests is not None:
            self._source = iter(requests)

    def _refill(self) -> None:
        if self._source is None:
            self._has_room.set()
            return
        try:
            for request in self._source:
                self._submit(request)
                if self._room <= 0:
                    return
            self._end(None)
        except Exception as error:
            self._end(error)

    async def _feed(self, requests: AsyncIterable[Mapping[str, Any]]) -> None:
        try:
            async for request in requests:
                self._submit(request)
                while self._room <= 0:
                    self._has_room.clear()
                    await self._has_room.wait()
            self._end(None)
        except Exception as error:
            self._end(error)
        finally:
            if not self._ending:
                self._end(RequestCancelledError("the source of the requests was cancelled"))

    def _end(self, error: BaseException | None) -> None:
        self._source, self._ending = None, error or StopAsyncIteration()
        self._wake()

    def _submit(self, request: Mapping[str, Any]) -> None:
        position = self._read
        rows, size = measure(request)
        weight = 1
        if rows > 1 or size >> 16:
            by_rows = self._batch and rows * self._size // (MOST_BATCHES * self._batch)
            weight = min(max(1, by_rows, size * self._size // MOST_BYTES), self._heaviest)
        call: _Call
        try:
            if rows > self._batch > 0:
                call = SplitCall(
                    self._dispatcher, self._model, request, self._keywords, self._batch
                )
            else:
                call = self._dispatcher.call(self._model, request, **self._keywords)
                call.prepare(True)
            call.start()
        except TritonError as error:
            # Through the loop, or an endless source of bad requests would never let go of it.
            call = _Refused(error)
        self._running[position] = call
        call.on_done(partial(self._finish, position, weight))
        self._read += 1
        self._room -= weight

    def _finish(self, position: int, weight: int, _: object) -> None:
        call = self._running.pop(position, None)
        if call is None:
            return
        outcome: Any
        try:
            outcome = call.result()
        except (TritonError, TimeoutError) as error:
            outcome = error.with_traceback(None)
        outcome.position = position
        turn = position if self._ordered else self._arrived
        self._arrived += 1
        self._finished[turn] = outcome, weight
        if turn == self._taken:
            self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done() and not self._loop.is_closed():
            self._reader.set_result(None)


class _Refused:
    """A request that failed its checks, in the shape of a call."""

    def __init__(self, error: TritonError) -> None:
        self._errors = [error]

    def on_done(self, callback: Callable[[object], object]) -> None:
        asyncio.get_running_loop().call_soon(callback, None)

    def result(self) -> Response:
        raise self._errors.pop()

    def cancel(self) -> None:
        self._errors.clear()
