"""`Server.map`: many requests through a bounded window, with no task for each."""

import asyncio
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from . import _native
from ._native import Response
from .errors import InvalidArgumentError, RequestCancelledError, TritonError, check_number, shorten
from .splitting import split

type Requests = Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]
type Outcome = Response | TritonError | TimeoutError

# The default window is so many requests, or so many batches of single rows if that is more.
WINDOW_REQUESTS = 128
WINDOW_BATCHES = 8
# Large requests fill it sooner, though never fewer than four.
MOST_BATCHES = 64
MOST_BYTES = 128 << 20
FEWEST_REQUESTS = 4


def make_window(
    dispatcher: _native.Dispatcher,
    model: str,
    keywords: dict[str, Any],
    concurrency: int | None,
    ordered: bool,
    max_in_flight: int,
) -> _native.Window:
    dispatcher.call(model, {}, **keywords)  # An unknown keyword raises here.
    route = dispatcher.route_to(model)
    batch = route.latest.max_batch_size
    if (version := keywords.get("version")) is not None:
        check_number("version", version)
        batch = route.version(version).max_batch_size
    if concurrency is None:
        room = min(max(WINDOW_REQUESTS, WINDOW_BATCHES * batch), max_in_flight)
        heaviest = max(1, room // FEWEST_REQUESTS)
    else:
        check_number("concurrency", concurrency, least=1)
        room, heaviest = concurrency, 1
    return _native.Window(
        dispatcher,
        model,
        keywords,
        partial(split, dispatcher, model, keywords, batch),
        ordered=ordered,
        batch=batch,
        room=room,
        heaviest=heaviest,
        rows_per_unit=MOST_BATCHES * batch // room,
        bytes_per_unit=MOST_BYTES // room,
    )


class Results[T]:
    """The responses to many requests. Closing or dropping it cancels those that are left."""

    def __init__(self, window: _native.Window, requests: Requests, return_exceptions: bool) -> None:
        # Neither of these points back here, so that dropping this is noticed at once.
        self._window, self._feed = window, _Feed(window, requests)
        self._return_exceptions = return_exceptions

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        window = self._window
        if window.release():
            self._feed.refill()
        outcome: Any = window.take()
        if outcome is None:
            outcome = await self._wait()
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
        if task := self._feed.close(StopAsyncIteration()):
            await asyncio.wait([task])

    def __del__(self) -> None:
        if hasattr(self, "_feed"):
            self._feed.close(StopAsyncIteration())

    async def _wait(self) -> Outcome:
        window, feed = self._window, self._feed
        while (outcome := window.take()) is None:
            if feed.ending and window.is_empty:
                try:
                    raise feed.ending
                finally:
                    feed.ending = StopAsyncIteration()
            if window.reader:
                raise RuntimeError("another task is already waiting for this map")
            window.reader = reader = asyncio.get_running_loop().create_future()
            if feed.is_behind:
                reader.get_loop().call_soon(window.wake)
            try:
                await reader
            except BaseException:
                # A later read raises, so that a map that was cut short never looks whole.
                feed.close(RequestCancelledError("this map was cancelled before its end"))
                raise
            if feed.is_behind:
                feed.refill()
        return outcome


class _Feed:
    """Moves requests from their source into the window, as far as it has room."""

    def __init__(self, window: _native.Window, requests: Requests) -> None:
        if isinstance(requests, Mapping | str) or not isinstance(
            requests, Iterable | AsyncIterable
        ):
            raise InvalidArgumentError(
                f"expected an iterable with the inputs of each request, got {shorten(requests)}"
            )
        self.ending: Exception | None = None
        """What to raise after the last outcome, once the source has ended."""
        self._window = window
        self._task: asyncio.Task[None] | None = None
        self._has_room = asyncio.Event()
        self._iterator: Iterator[Mapping[str, Any]] | None = None
        self._async_source: AsyncIterable[Mapping[str, Any]] | None = None
        if isinstance(requests, AsyncIterable):
            self._async_source = requests
        else:
            self._iterator = iter(requests)

    @property
    def is_behind(self) -> bool:
        """Whether a slow source was left before the window was full, to give the loop a turn."""
        return self._iterator is not None and self._window.room > 0

    def refill(self) -> None:
        if self._iterator is not None:
            try:
                if not self._window.fill(self._iterator):
                    self._end(StopAsyncIteration())
            except Exception as error:
                self._end(error)
        elif self._async_source is not None:
            # In a task of its own, or a source that waits would hold up finished responses.
            self._task = asyncio.create_task(self._pump(self._async_source))
            self._async_source = None
        else:
            self._has_room.set()

    def close(self, ending: Exception) -> asyncio.Task[None] | None:
        """Cancels what is left. Gives the task that reads an async source, if it has yet to end."""
        self._window.close()
        self._end(ending)
        task, self._task = self._task, None
        if task is None or task.done() or task.get_loop().is_closed():
            return None
        task.cancel()
        return task

    async def _pump(self, requests: AsyncIterable[Mapping[str, Any]]) -> None:
        window = self._window
        ending: Exception = RequestCancelledError("the source of the requests was cancelled")
        try:
            async for request in requests:
                if self.ending:  # The source swallowed its cancellation.
                    break
                if window.add(request):
                    asyncio.get_running_loop().call_soon(window.flush)
                while window.room <= 0:
                    self._has_room.clear()
                    await self._has_room.wait()
            ending = StopAsyncIteration()
        except Exception as error:
            ending = error
        finally:
            self._end(self.ending or ending)

    def _end(self, ending: Exception) -> None:
        self.ending, self._iterator, self._async_source = ending, None, None
        self._window.wake()
