"""The ASGI app behind `asynctriton serve`."""

import asyncio
from typing import Any

from starlette.types import Receive, Scope, Send

from asynctriton import Server

from .access import Access
from .errors import HttpError, for_client
from .events import event
from .exchange import GONE, Exchange, Traffic
from .openai.protocol import error_body
from .routes import HEALTH_CHECKS, NEVER_REFUSED, find_route
from .settings import Settings


class App:
    """Serves a `Server`'s models to KServe v2 and OpenAI clients. `Settings` lists the keywords.

    Run on its own, it starts and closes the server. Mounted, it leaves that to the outer app.
    """

    def __init__(self, server: Server, **settings: Any) -> None:
        self.server = server
        self.settings = Settings(**settings)
        self._access = Access(self.settings)
        self._traffic = Traffic(self.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        exchange = Exchange(scope, receive, send, self._traffic)
        path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            self._access.check_caller(exchange)
            if scope["method"] == "OPTIONS":
                return await _allow_preflight(exchange)
            handler, exchange.model, exchange.version = find_route(scope["method"], path)
            if handler not in HEALTH_CHECKS:
                self._access.check_key(exchange)
            if handler in NEVER_REFUSED:
                return await handler(self.server, exchange)
            self._traffic.enter(exchange)
            try:
                return await handler(self.server, exchange)
            finally:
                self._traffic.leave(exchange)
        except asyncio.CancelledError:
            if not (exchange.interruption and exchange.task and exchange.task.uncancel() == 0):
                raise
            await _report(exchange, exchange.interruption, path)
        except Exception as error:
            await _report(exchange, for_client(error), path)

    def interrupt(self) -> None:
        """Ends every running request and stream with an error that says to retry."""
        for exchange in self._traffic.exchanges:
            exchange.interrupt(HttpError(503, "the server is shutting down"))

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.server.start()
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        try:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            await self.server.aclose()
        await send({"type": "lifespan.shutdown.complete"})


async def _allow_preflight(exchange: Exchange) -> None:
    """A browser goes on only if `check_caller` has also named its origin."""
    asked = exchange.headers.get(b"access-control-request-headers", b"")
    exchange.add_header(b"access-control-allow-headers", asked)
    exchange.add_header(b"access-control-max-age", b"600")
    await exchange.answer(b"")


async def _report(exchange: Exchange, error: HttpError, path: str) -> None:
    body = error_body(error) if path.startswith("/v1/") else {"error": error.message}
    if not exchange.has_answered:
        for name, value in error.headers.items():
            exchange.add_header(name.encode(), value.encode())
        await exchange.answer_json(body, error.status)
    elif exchange.is_streaming and error.status != GONE:
        await exchange.send({"type": "http.response.body", "body": event(body)})
