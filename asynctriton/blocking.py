"""`infer` and `stream` for code that has no event loop: Flask, Django and scripts."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from ._native import Call, Response, block_until_answered
from .errors import AlreadyExistsError, InvalidArgumentError, UnavailableError, check_type
from .server import Inputs, Server

# How much of a stream is handed to the reader's thread before the loop waits for it to catch up.
_WINDOW_RESPONSES = 256
_WINDOW_BYTES = 1 << 20
_CLOSED = "the client closed before the call finished"


class Client:
    """Runs a server's coroutines on a loop of its own, for any number of threads.

    If the server has not been started, the client starts it, and closes it too.
    """

    def __init__(self, server: Server) -> None:
        check_type("server", server, Server, "a Server")
        self.server = server
        self._lock = threading.RLock()  # A dropped stream may be collected while it is held.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._portal = ExitStack()
        self._calls: set[Call] = set()  # Those that their own threads wait for.
        self._owns_server = False
        self._pid = os.getpid()

    def start(self) -> Self:
        with self._lock:
            if self._loop:
                raise AlreadyExistsError("this client has already been started")
            portal = self._portal.enter_context(start_blocking_portal(name="asynctriton-client"))
            self._loop = portal.call(asyncio.get_running_loop)
            self._pid = os.getpid()
        atexit.register(self.close, 0)  # Any later, the portal's thread could no longer answer.
        if self.server._engine is None:
            self._owns_server = True
            try:
                self.run(self.server.start())
            except BaseException:
                self.close(0)
                raise
        return self

    def close(self, timeout: float | None = None) -> None:
        """Closes a server that it started, as `Server.aclose` does, and fails calls that remain."""
        if self._pid != os.getpid():
            return
        timeout = self.server._timeout(timeout)
        try:
            if self._owns_server:
                with suppress(UnavailableError):  # It is closed already.
                    self.run(self.server.aclose(timeout))
        finally:
            atexit.unregister(self.close)
            with self._lock:
                self._loop = None
                portal = self._portal.pop_all()
            for call in self._calls.copy():
                call.cancel(UnavailableError(_CLOSED))
            portal.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(0 if kind and not issubclass(kind, Exception) else None)

    def infer(self, model: str, inputs: Inputs, **keywords: Any) -> Response:
        """`Server.infer`, with the same keywords."""
        call = self.server._dispatcher.call(model, inputs, **keywords)
        self._calls.add(call)
        try:
            self._check_caller()
            response = block_until_answered(call)
        finally:
            self._calls.discard(call)
        return self.run(_answer(call)) if response is None else response

    def stream(self, model: str, inputs: Inputs, **keywords: Any) -> Generator[Response]:
        """`Server.stream`. Closing or dropping the generator cancels the request."""
        queue: SimpleQueue[Any] = SimpleQueue()
        work = _Work(self._pump(queue.put, model, inputs, keywords), queue)
        try:
            self._submit(work)
            while not isinstance(item := _take(queue), asyncio.Task):
                if isinstance(item, asyncio.Event):
                    with suppress(UnavailableError):  # Then the task's end is on its way.
                        self._call_soon(item.set)
                else:
                    yield item
        except BaseException:
            self._cancel(work)
            raise
        _outcome(item)

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Waits for any other call, such as `server.load(...)`. Ctrl-C cancels it."""
        check_type("run", coroutine, Coroutine, "a coroutine")
        queue: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        work = _Work(coroutine, queue)
        try:
            self._submit(work)  # Inside, since Ctrl-C may come before it returns.
            task = _take(queue)
        except BaseException:
            self._cancel(work)
            raise
        return _outcome(task)

    async def _pump(
        self, put: Callable[[object], None], model: str, inputs: Inputs, keywords: dict[str, Any]
    ) -> None:
        count = size = 0
        async with self.server.stream(model, inputs, **keywords) as responses:
            async for response in responses:
                put(response)
                count += 1
                size += sum(map(_size_of, response.values()))
                if count >= _WINDOW_RESPONSES or size >= _WINDOW_BYTES:
                    count = size = 0
                    put(reached := asyncio.Event())
                    await reached.wait()

    def _check_caller(self) -> None:
        if asyncio._get_running_loop() is self._running_loop():
            raise InvalidArgumentError("this would block the client's own loop: use await")

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        if self._pid != os.getpid():
            raise UnavailableError("a client doesn't survive a fork: start it in the child")
        if (loop := self._loop) is None:
            raise UnavailableError("the client is not running: use `with Client(...)`")
        return loop

    def _submit(self, work: _Work) -> None:
        self._check_caller()
        self._call_soon(work.start)
        work.is_submitted = True

    def _cancel(self, work: _Work) -> None:
        try:
            self._call_soon(work.abandon)
        except UnavailableError:  # The loop has cancelled its tasks, or is about to.
            if not work.is_submitted:
                work.coroutine.close()

    def _call_soon(self, callback: Callable[[], object]) -> None:
        self._running_loop()  # Before the lock, which a forked child may find taken.
        with self._lock:
            self._running_loop().call_soon_threadsafe(callback)


class _Work:
    """A task on the portal's loop, which joins a queue when it is done.

    The portal's own calls would cost two more trips between the threads.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], queue: SimpleQueue[Any]) -> None:
        self.coroutine = coroutine
        self.is_submitted = False
        self._queue = queue
        self._task: asyncio.Task[Any] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self.coroutine, eager_start=True)
        self._task.add_done_callback(self._queue.put)

    def abandon(self) -> None:
        if self._task is None:
            self.coroutine.close()
        elif not self._task.cancel() and not self._task.cancelled():
            self._task.exception()  # Nobody is left to tell.


async def _answer(call: Call) -> Response:
    return await call


def _take[T](queue: SimpleQueue[T]) -> T:
    while True:
        try:
            # A signal that comes just before a wait begins is not handled until it ends.
            return queue.get(timeout=0.1)
        except Empty:
            pass


def _size_of(array: Any) -> int:
    size: int = array.nbytes
    return size + sum(map(len, array.flat)) if array.dtype == object else size


def _outcome[T](task: asyncio.Task[T]) -> T:
    if task.cancelled():
        raise UnavailableError(_CLOSED)
    return task.result()
