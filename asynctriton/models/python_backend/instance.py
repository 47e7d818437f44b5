"""One `TritonPythonModel` object, serving one of Triton's instances."""

import asyncio
import inspect
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from ..._native import Job, Responder, current_jobs
from .imports import Scope
from .requests import ReceivedRequest


class Instance:
    def __init__(
        self, scope: Scope, kind: type, responder: Responder, arguments: dict[str, str]
    ) -> None:
        self._responder = responder
        self._loop: _OwnLoop | None = None
        with ExitStack() as stack:
            stack.callback(scope.close)
            stack.callback(self._close_loop)
            self._model = kind()
            self._call("initialize", arguments)
            stack.callback(self._call, "finalize")
            self._closing = stack.pop_all()

    def close(self) -> None:
        try:
            self._closing.close()
        finally:
            del self._model

    def execute(self, jobs: list[Job]) -> None:
        requests = []
        for job in jobs:
            if job.cancelled:
                job.fail()
            elif job.only_ends_sequence:
                job.finish()
            else:
                requests.append(ReceivedRequest(job, self._responder))
        if not requests:
            return
        token = current_jobs.set(jobs)
        try:
            if responses := self._responder.serve(self._model.execute, requests):
                running = self._start(self._conclude_later(requests, responses))
                if not self._responder.decoupled:
                    running.result()
        except BaseException as error:
            for job in jobs:
                job.fail(error)
        finally:
            current_jobs.reset(token)

    async def _conclude_later(
        self, requests: list[ReceivedRequest], responses: Coroutine[Any, Any, Any]
    ) -> None:
        try:
            self._responder.conclude(requests.copy(), await responses)
        except BaseException as error:
            for request in requests:
                request._job.fail(error)

    def _call(self, method: str, *arguments: object) -> Any:
        if hasattr(self._model, method):
            result = getattr(self._model, method)(*arguments)
            return self._start(result).result() if inspect.iscoroutine(result) else result

    def _start[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        self._loop = self._loop or _OwnLoop()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop.loop)

    def _close_loop(self) -> None:
        if self._loop:
            self._loop.close()


class _OwnLoop:
    """These models are written for a loop that is theirs to block, so not the caller's."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopped = self.loop.create_future()
        self._thread = threading.Thread(target=self._run, name="asynctriton-model.py", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stopped.set_result, None)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            self._stopped.add_done_callback(lambda _: self.loop.stop())
            while not self._stopped.done():
                # A task's SystemExit leaves the loop, and whoever awaits that task gets it too.
                with suppress(SystemExit, KeyboardInterrupt):
                    runner.get_loop().run_forever()
