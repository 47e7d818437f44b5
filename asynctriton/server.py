"""The server, as its users see it."""

import asyncio
import os
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, Unpack, overload

from . import _native
from ._native import Response, Signature, Stream
from .control import ModelControl
from .core.library import PathLike
from .core.log import logger
from .devices import Devices
from .engine import Engine
from .errors import AlreadyExistsError, InvalidArgumentError, shorten, suggest
from .forms import SequenceStep
from .inspection import Inspection
from .mapping import Outcome, Requests, Results, make_window
from .models.definition import Definition
from .options import Options, ServerOptions
from .pool import Pool
from .repository import GRACE
from .sequence import Sequence
from .tracing import Tracing

type Inputs = Mapping[str, Any]
type Parameters = Mapping[str, str | int | float | bool]


class Server(ModelControl, Inspection):
    """Triton's core, inside this process. Any thread and any event loop may use it.

    `repository` is a folder of models in Triton's layout, `models` are made in code, and
    `backend_directory` holds native backends. `Options` lists the other keywords.
    """

    def __init__(
        self,
        repository: PathLike | Iterable[PathLike] | None = None,
        *,
        models: Iterable[Definition] = (),
        backend_directory: PathLike | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        known = [field.name for field in fields(Options)]
        for name in options.keys() - known:
            raise TypeError(f"Server has no option {name!r}: {suggest(name, known)}")
        self.options = Options(**options)
        self.pool = Pool()
        folders = [repository] if isinstance(repository, str | os.PathLike) else repository or ()
        self._repositories = list(dict.fromkeys(Path(folder).absolute() for folder in folders))
        self._backend_directory = Path(backend_directory).absolute() if backend_directory else None
        self._definitions = _by_name(models)
        self._dispatcher = _native.Dispatcher()

    async def start(self) -> None:
        """Starts the core and loads every model. If one fails, closes and raises."""
        if self._engine:
            raise AlreadyExistsError("this server has already been started; make a new Server")
        self._engine = engine = Engine(
            self._dispatcher, self._repositories, self._backend_directory, self.options
        )
        try:
            await asyncio.wrap_future(engine.started)
            await self._load_at_start(self._definitions)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise

    async def aclose(self, timeout: float | None = None) -> None:
        """Lets running requests finish for `timeout` seconds, fails the rest, and frees everything.

        If the task is cancelled meanwhile, it fails them at once, and still frees everything.
        """
        timeout = self._timeout(timeout)
        engine = self._engine
        if engine is None or engine.is_forked:
            return
        engine.close(timeout)
        try:
            await _wait_until_stopped(engine)
        except asyncio.CancelledError:
            import anyio  # Only its own shield keeps a cancel scope from cancelling every await.

            engine.close(0)
            with anyio.CancelScope(shield=True):
                await _wait_until_stopped(engine)
            raise
        finally:
            engine.step_aside()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_interrupted = kind is not None and not issubclass(kind, Exception)
        await self.aclose(0 if is_interrupted else None)

    def __del__(self) -> None:
        engine = self._engine
        if engine and engine.deadline == float("inf") and not engine.is_forked:
            engine.close(self.options.close_timeout)
            engine.step_aside()
            warnings.warn("a Server was never closed", ResourceWarning, stacklevel=2, source=self)

    async def infer(
        self,
        model: str,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        parameters: Parameters | None = None,
        timeout: float | None = None,
        priority: int | None = None,
        version: int | None = None,
        request_id: str | None = None,
        device: Devices | None = None,
        sequence: SequenceStep | None = None,
        trace: Tracing | None = None,
    ) -> Response:
        """Runs one request. Contiguous inputs are read in place, so don't change them meanwhile.

        Cancelling the task, or `timeout` seconds passing, cancels the request and returns at once.
        """
        return await self._dispatcher.call(
            model,
            inputs,
            outputs,
            parameters,
            timeout,
            priority,
            version,
            request_id,
            device,
            sequence,
            trace,
        )

    def stream(
        self,
        model: str,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        parameters: Parameters | None = None,
        timeout: float | None = None,
        priority: int | None = None,
        version: int | None = None,
        request_id: str | None = None,
        device: Devices | None = None,
        sequence: SequenceStep | None = None,
        trace: Tracing | None = None,
    ) -> Stream:
        """The responses to one request, which is submitted on first use.

        Leaving the `async for` cancels the request. `timeout` covers the whole stream.
        """
        return Stream(
            self._dispatcher.call(
                model,
                inputs,
                outputs,
                parameters,
                timeout,
                priority,
                version,
                request_id,
                device,
                sequence,
                trace,
            )
        )

    @overload
    def map(
        self,
        model: str,
        requests: Requests,
        *,
        return_exceptions: Literal[False] = False,
        **keywords: Any,
    ) -> Results[Response]: ...

    @overload
    def map(
        self, model: str, requests: Requests, *, return_exceptions: bool, **keywords: Any
    ) -> Results[Outcome]: ...

    def map(
        self,
        model: str,
        requests: Requests,
        *,
        concurrency: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
        **keywords: Any,
    ) -> Results[Any]:
        """The response to each request, reading at most `concurrency` requests ahead.

        It takes `infer`'s keywords, and splits a request that is over `max_batch_size`. Each
        response or error has the request's `position`. Leaving the `async for` cancels the rest.
        """
        limit = self.options.max_in_flight
        window = make_window(self._dispatcher, model, keywords, concurrency, ordered, limit)
        return Results(window, requests, return_exceptions)

    def sequence(self, model: str, id: int | str | None = None) -> Sequence:
        """A series of requests to a stateful model, for use with `async with`."""
        return Sequence(self._dispatcher, model, id)

    @property
    def models(self) -> list[str]:
        """The names of the loaded models."""
        return sorted(self._dispatcher.routes)

    def signature(self, model: str, version: int | None = None) -> Signature:
        """What a loaded model takes and gives."""
        route = self._dispatcher.route_to(model)
        return route.latest if version is None else route.version(version)


def _by_name(models: Iterable[Definition]) -> dict[str, Definition]:
    by_name: dict[str, Definition] = {}
    for model in [models] if isinstance(models, Definition) else models:
        if not isinstance(model, Definition):
            raise InvalidArgumentError(
                f"models: expected what @model returns, got {shorten(model)}"
            )
        if by_name.setdefault(model.name, model) is not model:
            raise AlreadyExistsError(f"two of the models are named {model.name!r}")
    return by_name


async def _wait_until_stopped(engine: Engine) -> None:
    """A model stuck in its own code can't be stopped, so the engine is left to finish alone."""
    stopped = asyncio.wrap_future(engine.stopped)
    await asyncio.wrap_future(engine.drained)
    try:
        await asyncio.wait_for(stopped, max(engine.deadline - time.monotonic(), 0) + GRACE)
    except TimeoutError:
        logger.warning(
            "the server has closed, but a model is still running; it is freed when it returns"
        )
