"""What a worker has in place of a `Job`, and the two executors that need more than a job."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._native import Tensor, borrow_outputs, current_jobs
from ...errors import InternalError, InvalidArgumentError
from ...spec import dtype_of
from ...values import to_array
from ..coroutines import AsyncBatchExecutor, _is_our_cancel
from ..executor import FunctionExecutor
from .failures import Failure

# A generator asks for room after each window of responses, and pauses when two asks are open.
_WINDOW_BYTES = 512 * 1024
_RESPONSE_BYTES = 4096  # What each counts for, beside its size.


@dataclass(eq=False)
class RemoteJob:
    model: Any
    post: Callable[..., int]
    key: int
    arrays: dict[str, Any]
    id: str
    rows: int
    flags: int
    sequence_id: int | str | None
    parameters: dict[str, Any]
    requested_outputs: list[str]
    only_ends_sequence: bool
    is_unwanted: bool

    finished = False
    state = response_parameters = batch = _watcher = None  # type: Any
    _unasked = _asked = _granted = 0

    def __del__(self) -> None:
        if not self.finished:
            self.post("drop", self.key)

    @property
    def cancelled(self) -> bool:
        return self.is_unwanted or self.finished

    def inputs(self) -> dict[str, Any]:
        return self.arrays

    def watch(self, watcher: Callable[[], object]) -> None:
        self._watcher = watcher
        if self.cancelled:
            watcher()

    def must_pause(self) -> bool:
        return self._asked - self._granted >= 2 and not self.is_unwanted

    def send(self, outputs: Any, final: bool = False) -> None:
        if self.finished:
            return
        parameters = self.response_parameters
        size = self.post("send", self.key, self.plain(outputs), final, parameters or None)
        if parameters:
            parameters.clear()
        self._unasked += size + _RESPONSE_BYTES
        if final:
            self.let_go()
        elif self._unasked >= _WINDOW_BYTES and self._watcher:
            self._unasked = 0
            self._asked += 1
            self.post("room", self.key, self._asked)

    def send_from(self, generator: Iterator[Any]) -> bool:
        """A turn here is one item, which costs far more than the turn."""
        for outputs in generator:
            self.send(outputs)
            return True
        return False

    def finish(self) -> None:
        if not self.finished:
            self.post("finish", self.key, self.response_parameters)
            self.let_go()

    def fail(self, error: BaseException | None = None) -> None:
        if not self.finished:
            self.post("fail", self.key, None if error is None else Failure(error))
            self.let_go()

    def reschedule(self) -> None:
        self.post("reschedule", self.key)

    def report_activity(self, name: str) -> None:
        self.post("activity", self.key, name)

    def let_go(self) -> None:
        self.finished = True
        self._watcher = self.batch = None

    def cancel(self) -> None:
        self.is_unwanted = True
        self.grant(0)

    def grant(self, asked: int) -> None:
        self._granted = max(self._granted, asked)
        if watcher := self._watcher:
            watcher()

    def plain(self, outputs: Any) -> Any:
        """Outputs as numpy's own arrays, so that the server needs none of the model's libraries."""
        signature = self.model.signature
        if type(outputs) is not dict and not isinstance(outputs, Mapping):
            raise InternalError(
                f"model {signature.name!r}: expected a mapping with the outputs "
                f"{list(signature.outputs)}, got {type(outputs).__name__}"
            )
        arrays = dict(outputs)
        for name, value in arrays.items():
            if type(value) is np.ndarray or value is None:
                continue
            if not (spec := signature.outputs.get(name)):
                arrays[name] = None  # The server refuses the name.
                continue
            value = arrays[name] = borrow_outputs({name: value}, signature.name)[name]
            if type(value) is Tensor:
                continue
            label = f"output {name!r} of model {signature.name!r}"
            try:
                arrays[name] = to_array(value, dtype_of(spec.datatype), label)
            except InvalidArgumentError as error:
                raise InternalError(str(error)) from None
        return arrays


def _answer(jobs: list[RemoteJob], outcome: Any) -> None:
    """The server splits a batch's outputs, and decides what to try again."""
    parameters = [None if isinstance(outcome, Failure) else job.response_parameters for job in jobs]
    jobs[0].post("batch", [job.key for job in jobs], outcome, parameters)
    for job in jobs:
        job.let_go()


class RemoteBatchExecutor(FunctionExecutor):
    """The first job has the inputs of all."""

    def execute(self, jobs: list[Any]) -> None:
        if not self.runnable(jobs):
            return
        token = current_jobs.set(jobs)
        try:
            _answer(jobs, jobs[0].plain(self.function(**jobs[0].arrays)))
        except BaseException as error:
            _answer(jobs, Failure(error))
        current_jobs.reset(token)


class RemoteAsyncBatchExecutor(AsyncBatchExecutor):
    def execute(self, jobs: list[Any]) -> None:
        for job in jobs:
            job.batch = jobs
        if runnable := self.runnable(jobs):
            self._launch([runnable])

    async def _serve(self, jobs: list[Any], room: asyncio.Event) -> None:
        jobs = jobs[0].batch  # The rows of those that were cancelled are still in the inputs.
        current_jobs.set(jobs)
        try:
            _answer(jobs, jobs[0].plain(await self.function(**jobs[0].arrays)))
        except BaseException as error:
            if _is_our_cancel(error):
                raise
            _answer(jobs, Failure(error))
