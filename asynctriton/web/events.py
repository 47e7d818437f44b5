"""Server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.types import Send

from .exchange import Headers
from .json import dumps

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


def event(value: object, name: bytes = b"") -> bytes:
    """An event whose data is JSON, so that no text in it can end the event or forge another."""
    data = b"data: %b\n\n" % dumps(value)
    return b"event: %b\n%b" % (name, data) if name else data


async def send_events(
    events: AsyncIterator[bytes], start: Callable[[int, Headers], Awaitable[None]], send: Send
) -> None:
    """The status waits for the first event, so that a refused request gets its own."""
    first = await anext(events, b"")
    await start(200, HEADERS)
    await send({"type": "http.response.body", "body": first, "more_body": True})
    async for each in events:
        await send({"type": "http.response.body", "body": each, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
