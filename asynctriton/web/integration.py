"""A `Server` inside a Starlette or FastAPI app."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

from starlette import responses
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from asynctriton import Response, Server, TritonError

from .disconnects import CancelOnDisconnect
from .errors import HttpError, for_client
from .events import HEADERS, event, send_events
from .exchange import Headers, wait_for_disconnect
from .generation import flatten


def attach(app: Starlette, server: Server) -> Server:
    """Makes the server part of the app, and returns it.

    It starts before the app's own lifespan and closes after it. Its errors become HTTP statuses,
    and a route that waits for a model is cancelled when its client disconnects.
    """
    own_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with server, own_lifespan(app) as state:
            yield state

    app.router.lifespan_context = lifespan
    # Innermost, so that it runs in the route's own task.
    app.user_middleware.append(Middleware(CancelOnDisconnect))
    for kind in TritonError, TimeoutError:
        app.exception_handlers.setdefault(kind, _handle_error)
    return server


async def _handle_error(request: HTTPConnection, error: Exception) -> responses.Response:
    return _error_response(for_client(error))


def _error_response(error: HttpError) -> responses.Response:
    return responses.JSONResponse({"detail": error.message}, error.status, error.headers)


class EventStream(responses.Response):
    """Sends `server.stream(...)`, or any async iterable of JSON values, as server-sent events.

    A response becomes an object of its outputs and parameters. The last event is named `end`, or
    `error` if the stream failed. A failure before the first event gets its HTTP status instead.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        content: AsyncIterable[object],
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._content = content
        self._has_started = False
        self.status_code = status_code
        self.background = None
        self.init_headers({name.decode(): value.decode() for name, value in HEADERS})
        self.headers.update(headers or {})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        listening = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            sending.cancel()
        await asyncio.wait([sending])
        if not sending.cancelled():
            sending.result()
        if self.background:
            await self.background()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def start(status: int, headers: Headers) -> None:
            self._has_started = True
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})

        try:
            async with aclosing(self._events()) as events:
                await send_events(events, start, send)
        except HttpError as error:
            await _error_response(error)(scope, receive, send)

    async def _events(self) -> AsyncGenerator[bytes]:
        items = aiter(self._content)
        try:
            async for item in items:
                yield event(flatten(await item.to("cpu")) if isinstance(item, Response) else item)
        except Exception as error:
            if self._has_started:
                yield event({"detail": for_client(error).message}, b"error")
            elif isinstance(error, TritonError | TimeoutError):
                raise for_client(error) from None
            else:
                raise  # Such as an HTTPException, which the app's own handlers know.
        else:
            yield event({}, b"end")
        finally:
            if hasattr(items, "aclose"):
                await items.aclose()
