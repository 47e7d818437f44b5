"""Runs an `App` on uvicorn, from the bound port to a graceful end."""

import asyncio
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import cast

import uvicorn

from .app import App
from .connection import Connection

_SIGNALS = signal.SIGINT, signal.SIGTERM


async def serve(
    app: App,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    on_ready: Callable[[str], Awaitable[None]] | None = None,
) -> None:
    """Starts the app's server, and serves it until Ctrl-C, SIGTERM or a cancellation.

    Running requests then get the server's `close_timeout` to finish, or until a second signal.
    `on_ready` is awaited with the address, which tells the port that `port=0` chose.
    """
    listener = _Listener(app)
    with _bind(host, port) as bound, _on_signals(listener.stop):
        try:
            await listener.unless_stopped(app.server.start())
            if listener.should_exit:
                return
            bound.listen(listener.config.backlog)
            if on_ready:
                await on_ready(_url(bound))
            serving = asyncio.create_task(listener.serve([bound]))
            try:
                await asyncio.shield(serving)
            finally:
                listener.should_exit = True
                await serving
        finally:
            await app.server.aclose(0)


class _Listener(uvicorn.Server):
    def __init__(self, app: App) -> None:
        self._app = app
        self._starting: asyncio.Future[None] | None = None
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
            )
        )

    async def unless_stopped(self, starting: Awaitable[None]) -> None:
        self._starting = asyncio.ensure_future(starting)
        try:
            await self._starting
        except asyncio.CancelledError:
            if not self.should_exit:
                raise

    def stop(self) -> None:
        if self.should_exit:
            self._cut_short()
        self.should_exit = True
        if self._starting:
            self._starting.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again, and the exit status would not be 0.

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            now = time.monotonic()
            for connection in self._connections():
                connection.drop_if_slow(now, self._app.settings.client_timeout)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timeout = self._app.server.options.close_timeout
        deadline = asyncio.get_running_loop().call_later(timeout, self._cut_short)
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    def _cut_short(self) -> None:
        def drop_all() -> None:
            for connection in self._connections():
                connection.transport.abort()

        self._app.interrupt()
        asyncio.get_running_loop().call_later(0.25, drop_all)  # Time to write the errors.

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))


@contextmanager
def _bind(host: str, port: int) -> Iterator[socket.socket]:
    """Takes the port before the models load, so that a port in use is reported at once."""
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    ) as bound:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind((host, port))
        except (OSError, OverflowError) as error:
            raise OSError(f"can't listen on {host} port {port}: {error}") from None
        yield bound


def _url(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _on_signals(handler: Callable[[], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {
        each: signal.signal(each, lambda *_: loop.call_soon_threadsafe(handler)) for each in signals
    }
    try:
        yield
    finally:
        for each, restored in previous.items():
            signal.signal(each, restored)
