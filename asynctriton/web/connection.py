"""uvicorn's HTTP connection, with limits on slow clients and a shorter way to a whole response."""

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from .exchange import ANSWER_AT_ONCE, Headers

_MAX_HEAD = 1 << 18
_MAX_PIPELINED = 256
_IDLE_TIMEOUT = 75
_JOINED_UP_TO = 1 << 16  # A larger body is not worth copying to save a write.


class Connection(HttpToolsProtocol):
    _head_size = 0
    _is_idle = False
    _progress: object = None
    _progress_time = 0.0

    def data_received(self, data: bytes | memoryview) -> None:
        self._is_idle = False
        super().data_received(data)
        if self.cycle is not None and self.cycle.scope is self.scope:
            self._head_size = 0
            if not self.pipeline:
                self.scope[ANSWER_AT_ONCE] = self._answer  # type: ignore[literal-required]
        else:
            self._head_size += len(data)
            if self._head_size > _MAX_HEAD:
                self.send_400_response(f"The request's headers are over {_MAX_HEAD} bytes.")
        if len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()

    def _answer(self, status: int, kind: bytes, headers: Headers, body: bytes) -> bool:
        """Sends a plain response in one write, where ASGI takes two. Says whether it could."""
        cycle = self.cycle
        if (
            headers
            or self.pipeline
            or self.flow.write_paused
            or self.transport.is_closing()
            or not cycle.keep_alive
            or cycle.scope["method"] == "HEAD"
            or len(body) > _JOINED_UP_TO
        ):
            return False
        head = STATUS_LINE[status]
        for header in cycle.default_headers:
            head += b"%b: %b\r\n" % header
        self.transport.write(
            b"%bcontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (head, kind, len(body), body)
        )
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        self.on_response_complete()
        return True

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:  # uvicorn would start a timer for each request. `drop_if_slow` needs none.
            self.flow.resume_reading()
            self._is_idle = self.cycle.scope is self.scope

    def drop_if_slow(self, now: float, timeout: float) -> None:
        """Drops a client that is long idle, does not finish its headers, or has stopped reading."""
        unsent = self.transport.get_write_buffer_size()
        is_clients_turn = self.cycle is None or self.cycle.response_complete
        progress = (self.cycle, unsent, self._is_idle) if unsent or is_clients_turn else None
        patience = _IDLE_TIMEOUT if self._is_idle and not unsent else timeout
        if progress is None or progress != self._progress:
            self._progress, self._progress_time = progress, now
        elif now - self._progress_time > patience:
            self.transport.abort()
