"""One request and its response, and the watch kept over all that are under way."""

import asyncio
import time
from collections.abc import Callable, Iterable

from starlette.types import Receive, Scope, Send

from asynctriton.errors import shorten

from .compression import decompress
from .errors import HttpError
from .json import dumps
from .settings import Settings

type Headers = Iterable[tuple[bytes, bytes]]

JSON = b"application/json"
LARGE = 1 << 18
"""Work on this many bytes goes to a thread, so that the loop goes on answering."""
SLOWEST_UPLOAD = 1 << 16
"""Each this many bytes received give the client another second."""
GONE = 499
ANSWER_AT_ONCE = "asynctriton.answer_at_once"
"""In the scope, on our own listener: a function that tries to send a whole response."""
_TICK = 0.025


class Exchange:
    # Class attributes are the defaults, since most requests never change them.
    model = ""
    version: int | None = None
    interruption: HttpError | None = None
    extra_headers: tuple[tuple[bytes, bytes], ...] = ()
    size = 0
    """Bytes that it is charged for."""
    is_reading = False
    first_seen: float | None = None
    listener: asyncio.Task[None] | None = None
    has_answered = False
    is_streaming = False

    def __init__(self, scope: Scope, receive: Receive, send: Send, traffic: Traffic) -> None:
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.answer_at_once = scope.get(ANSWER_AT_ONCE)
        self.receive = receive
        self.send = send
        self.traffic = traffic
        self.task = asyncio.current_task()

    async def read(self) -> bytes:
        """The whole body, decompressed."""
        limit = self.traffic.settings.max_body_size
        declared = self.headers.get(b"content-length", b"")
        if declared.isdigit() and (len(declared) > 30 or int(declared) > limit):
            raise _too_large(limit)
        self.is_reading = True
        chunks = []
        while True:
            message = await self.receive()
            if message["type"] != "http.request":
                raise HttpError(GONE, "the client disconnected")
            chunks.append(chunk := message.get("body", b""))
            self.charge(len(chunk))
            if self.size > limit:
                raise _too_large(limit)
            if not message.get("more_body"):
                break
        self.is_reading = False
        body = b"".join(chunks)
        if b"content-encoding" in self.headers:
            return await self._decompressed(body, limit)
        return body

    async def _decompressed(self, body: bytes, limit: int) -> bytes:
        coding = self.headers[b"content-encoding"].decode("latin-1").lower()
        if coding == "identity":
            return body
        if coding not in ("gzip", "deflate"):
            raise HttpError(415, f"Content-Encoding {shorten(coding)} is not gzip or deflate")
        pieces, size = [], 0
        for piece in decompress(body, coding):
            if (size := size + len(piece)) > limit:
                raise _too_large(limit, " after decompression")
            self.charge(len(piece))
            pieces.append(piece)
            await asyncio.sleep(0)
        return b"".join(pieces)

    def charge(self, size: int) -> None:
        """Counts memory that the request is about to take, or refuses it."""
        traffic = self.traffic
        self.size += size
        traffic.size += size
        if traffic.size > traffic.settings.max_total_size and traffic.size > self.size:
            raise HttpError(503, "the server is overloaded with request bodies (max_total_size)")

    def charge_for_tensors(self, size: int) -> None:
        """A few bytes of JSON can declare a tensor of any size."""
        if size > (limit := self.traffic.settings.max_body_size):
            raise HttpError(
                413, f"the inputs' shapes need more than {limit:,} bytes (max_body_size)"
            )
        if size > self.size:
            self.charge(size - self.size)

    def add_header(self, name: bytes, value: bytes) -> None:
        self.extra_headers += ((name, value),)

    async def start(self, status: int, headers: Headers) -> None:
        """Begins a response whose body comes in pieces."""
        self.has_answered = self.is_streaming = True
        headers = [*headers, *self.extra_headers]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def answer(self, body: bytes, kind: bytes = JSON, status: int = 200) -> None:
        self.has_answered = True
        if self.answer_at_once and self.answer_at_once(status, kind, self.extra_headers, body):
            return
        headers = (b"content-type", kind), (b"content-length", b"%d" % len(body))
        await self.send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": headers + self.extra_headers,
            }
        )
        await self.send({"type": "http.response.body", "body": body})

    async def answer_json(self, value: object, status: int = 200) -> None:
        await self.answer(dumps(value), JSON, status)

    def interrupt(self, reason: HttpError) -> None:
        if self.interruption is None and self.task:
            self.interruption = reason
            self.task.cancel()

    async def listen(self) -> None:
        await wait_for_disconnect(self.receive)
        self.interrupt(HttpError(GONE, "the client disconnected"))


class Traffic:
    """The exchanges under way.

    A timer and a listening task for each would cost a quick request as much as its inference. So
    one timer looks at them all, and only those that outlive a tick get a listener.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.exchanges: set[Exchange] = set()
        self.size = 0
        self._ticks_on: asyncio.AbstractEventLoop | None = None

    def enter(self, exchange: Exchange) -> None:
        if len(self.exchanges) >= self.settings.max_requests:
            raise HttpError(
                503, f"the server is overloaded with {len(self.exchanges)} requests (max_requests)"
            )
        self.exchanges.add(exchange)
        if (loop := asyncio.get_running_loop()) is not self._ticks_on:
            self._ticks_on = loop
            loop.call_later(_TICK, self._tick, loop)

    def leave(self, exchange: Exchange) -> None:
        self.exchanges.remove(exchange)
        self.size -= exchange.size
        if exchange.listener:
            exchange.listener.cancel()

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self.exchanges:
            self._ticks_on = None
            return
        loop.call_later(_TICK, self._tick, loop)
        now, timeout = time.monotonic(), self.settings.client_timeout
        for exchange in self.exchanges:
            if exchange.first_seen is None:
                exchange.first_seen = now
            elif not exchange.is_reading:
                exchange.listener = exchange.listener or loop.create_task(exchange.listen())
            elif now - exchange.first_seen > timeout + exchange.size / SLOWEST_UPLOAD:
                message = f"the body did not arrive in {timeout:g} s (client_timeout)"
                exchange.interrupt(HttpError(408, message, headers={"connection": "close"}))


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def sized[*A, T](size: int, work: Callable[[*A], T], *arguments: *A) -> T:
    """Does work on `size` bytes where it holds up nobody."""
    return work(*arguments) if size < LARGE else await asyncio.to_thread(work, *arguments)


def _too_large(limit: int, when: str = "") -> HttpError:
    return HttpError(413, f"the body is over the limit of {limit:,} bytes{when} (max_body_size)")
