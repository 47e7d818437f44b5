"""What a worker may ask of the server: other models' answers, logging and metrics."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..._native import Job, Response, Stream, current_jobs
from ...logs import get_logger
from ...threads import in_thread
from ..loading import LoadedModel
from .failures import Failure
from .process import Process


class ServingProcess(Process):
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._answering: dict[int, Future[None]] = {}
        self._streams: dict[int, Stream] = {}
        self._metrics: dict[bytes, tuple[Any, dict[str, Callable[[float], object]]]] = {}
        super().__init__(loaded.name)

    def lent_jobs(self) -> list[Job]:
        return []

    def on_ask(self, key: int, service: str, *arguments: object) -> None:
        answering = self._answer(key, getattr(self, f"_serve_{service}"), arguments)
        future = asyncio.run_coroutine_threadsafe(answering, self.loaded.host.loop)
        self._answering[key] = future
        future.add_done_callback(lambda _: self._answering.pop(key, None))

    def on_abort(self, key: int) -> None:
        if future := self._answering.get(key):
            future.cancel()

    def on_close_stream(self, key: int) -> None:
        # Through the loop, so that it can't overtake the opening.
        self.on_ask(-1 - key, "close_stream", key)

    def on_log(self, record: dict[str, Any]) -> None:
        if (logger := get_logger(record["name"])).isEnabledFor(record["levelno"]):
            logger.handle(logging.makeLogRecord(record))

    def on_metric(self, pickled: bytes, function: str, value: float) -> None:
        metric, updaters = self._metric(pickled)
        if function not in updaters:
            updaters[function] = metric._updater(function)
        updaters[function](value)

    def after_exit(self) -> None:
        for future in self._answering.copy().values():
            future.cancel()
        self._streams.clear()
        self._metrics.clear()

    def _metric(self, pickled: bytes) -> tuple[Any, dict[str, Callable[[float], object]]]:
        if pickled not in self._metrics:
            self._metrics[pickled] = pickle.loads(pickled), {}
        return self._metrics[pickled]

    async def _answer(self, key: int, serve: Callable[..., Any], arguments: Any) -> None:
        try:
            self.control.send("answer", key, await serve(*arguments))
        except Exception as error:
            self.control.send("answer", key, Failure(error.with_traceback(None)))

    def _name_the_caller(self) -> None:
        if self.loaded.blocks_on_calls:  # Then a call holds up all that the worker has.
            current_jobs.set(self.lent_jobs())

    async def _serve_infer(self, model: str, inputs: Any, keywords: dict[str, Any]) -> Response:
        self._name_the_caller()
        return await self.loaded.host.call(model, inputs, **keywords)

    async def _serve_open_stream(
        self, key: int, model: str, inputs: Any, keywords: dict[str, Any]
    ) -> None:
        self._name_the_caller()
        stream = self.loaded.host.stream(model, inputs, **keywords)
        self._streams[key] = await stream.__aenter__()

    async def _serve_read_stream(self, key: int) -> Response | None:
        return await anext(self._streams[key], None) if key in self._streams else None

    async def _serve_close_stream(self, key: int) -> None:
        if stream := self._streams.pop(key, None):
            await stream.aclose()

    async def _serve_metric_value(self, pickled: bytes) -> float:
        return float(self._metric(pickled)[0].value)

    async def _serve_with_engine(self, *arguments: object) -> Any:
        return await in_thread(self.loaded.host.with_engine, *arguments)
