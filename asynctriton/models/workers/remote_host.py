"""A worker's way to the server, in place of the `Host` that a model has inside it."""

import asyncio
import itertools
import logging.handlers
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from ..._native import Dispatcher, Response
from ...metrics.custom import Metric
from ..host import Host
from .channel import Sender
from .failures import Failure


class RemoteHost(Host):
    def __init__(self, answers: Sender) -> None:
        super().__init__(Dispatcher())
        self.post = answers.send
        self.keys = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}

    def ask(self, service: str, *arguments: object) -> Future[Any]:
        """Calls one of the server's services. Cancelling the future cancels that."""
        key = next(self.keys)
        future = self._waiting[key] = Future()
        future.add_done_callback(lambda _: self._waiting.pop(key, None) and self.post("abort", key))
        try:
            self.post("ask", key, service, *arguments)
        except BaseException:
            del self._waiting[key]
            raise
        return future

    def answer(self, key: int, result: object) -> None:
        if future := self._waiting.pop(key, None):
            with suppress(InvalidStateError):  # It has just been cancelled.
                if isinstance(result, Failure):
                    future.set_exception(result.rebuild())
                else:
                    future.set_result(result)

    async def call(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Any:  # type: ignore[override]
        return await asyncio.wrap_future(self.ask("infer", model, dict(inputs), keywords))

    def stream(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Any:
        return RemoteStream(self, (model, dict(inputs), keywords))

    def with_engine(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self.ask("with_engine", function, *arguments).result()

    def relay_metric(self, metric: Metric, function: str, value: float | None) -> Any:
        if value is None:
            return self.ask("metric_value", pickle.dumps(metric)).result()
        return self.post("metric", pickle.dumps(metric), function, value)


class RemoteStream:
    """Stands for a `Stream` that the server holds."""

    def __init__(self, host: RemoteHost, call: tuple[object, ...]) -> None:
        self._host = host
        self._call: tuple[object, ...] | None = call
        self._key = next(host.keys)

    def __del__(self) -> None:
        self._host.post("close_stream", self._key)

    async def __aenter__(self) -> Self:
        if call := self._call:
            self._call = None
            await asyncio.wrap_future(self._host.ask("open_stream", self._key, *call))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._call = None
        self._host.post("close_stream", self._key)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        await self.__aenter__()
        reading = self._host.ask("read_stream", self._key)
        response: Response | None = await asyncio.wrap_future(reading)
        if response is None:
            raise StopAsyncIteration
        return response


class LogRelay(logging.handlers.QueueHandler):
    def __init__(self, host: RemoteHost) -> None:
        super().__init__(SimpleQueue())
        self._host = host

    def enqueue(self, record: logging.LogRecord) -> None:
        self._host.post("log", vars(record))
