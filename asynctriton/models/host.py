"""What the server hands its models, so that they can call other models."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _native
from .._native import Response, Stream
from ..errors import InvalidArgumentError
from .waits import Waits

if TYPE_CHECKING:
    from ..engine import Engine


class Host:
    """These calls skip admission, and take `Server.infer`'s keywords."""

    def __init__(self, dispatcher: _native.Dispatcher, engine: Engine | None = None) -> None:
        self.engine = engine  # None in a worker process.
        self.dispatcher = dispatcher
        self._waits = Waits()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def call(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> _native.Call:
        call = self.dispatcher.call(model, inputs, **keywords)
        call.is_internal = True
        if (jobs := _native.current_jobs.get()) and self.engine and isinstance(model, str):
            self._waits.add(jobs, call, self.engine.repository.catalog.steps(model))
        return call

    def stream(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Stream:
        return Stream(self.call(model, inputs, **keywords))

    def with_engine[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function(engine, *arguments)` in the server's process, and blocks."""
        assert self.engine
        return self.engine.use(function, self.engine, *arguments)

    def blocking_infer(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Response:
        """It blocks whatever loop this thread runs."""
        call = self.call(model, inputs, **keywords)
        response = _native.block_until_answered(call) if self.engine else None
        return self.wait_for(call) if response is None else response

    def blocking_stream(
        self, model: str, inputs: Mapping[str, Any], **keywords: Any
    ) -> Iterator[Response]:
        stream = self.stream(model, inputs, **keywords)
        while (response := self.block_on(anext(stream, None))) is not None:
            yield response

    def block_on[T](
        self, awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None = None
    ) -> T:
        refuse_to_block_a_loop()
        return self.wait_for(awaitable, loop)

    def wait_for[T](
        self, awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None = None
    ) -> T:
        """Waits on our own loop by default, which works whatever the caller's loop is doing."""

        async def wait() -> T:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), loop or self.loop).result()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """A loop on a thread of its own, started on first use."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=self._loop.run_forever, name="asynctriton-models", daemon=True
                )
                self._thread.start()
            return self._loop

    def close(self) -> None:
        self.engine = None
        if self._loop and self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


def refuse_to_block_a_loop() -> None:
    if asyncio._get_running_loop():
        raise InvalidArgumentError("this call would block the event loop: await its async form")
