"""Async functions and generators, which run concurrently on the loop that loaded them."""

import asyncio
import contextvars
import functools
import threading
import time
from contextlib import aclosing, suppress

from .._native import Job, borrow_outputs, current_jobs, gather, scatter, split_into_groups
from ..devices import off_loop
from .executor import FunctionExecutor
from .loading import LoadedDefinition

_TURN_SECONDS = 0.0002


class _AsyncExecutor(FunctionExecutor):
    def __init__(self, loaded: LoadedDefinition, *, on_gpu: bool) -> None:
        super().__init__(loaded)
        self._on_gpu = on_gpu  # Then its copies block, so another thread makes them.
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_step = threading.RLock()  # A task takes it before it is in `_tasks`.

    def close(self) -> None:
        # Every job has ended, but the `finally` blocks of cancelled tasks may still be running.
        with self._first_step:
            tasks = self._tasks.copy()
        while any(not task.done() and task.get_loop().is_running() for task in tasks):
            time.sleep(0.001)
        super().close()

    def _launch(self, groups: list[list[Job]]) -> None:
        self.loaded.loop.call_soon_threadsafe(self._start, groups, context=contextvars.Context())

    def _start(self, groups: list[list[Job]]) -> None:
        for group in groups:
            with self._first_step:
                if jobs := [job for job in group if not self._dismiss_if_cancelled(job)]:
                    self._start_task(jobs)

    def _start_task(self, jobs: list[Job]) -> None:
        room = asyncio.Event()
        task = asyncio.create_task(self._serve(jobs, room), name=self.loaded.name, eager_start=True)
        if task.done():
            return self._finish(jobs, task)
        self._tasks.add(task)
        task.add_done_callback(functools.partial(self._finish, jobs))
        for job in jobs:
            job.watch(functools.partial(_notify, task, jobs, room))
        if any(job.cancelled for job in jobs):  # While nobody was watching.
            _notify(task, jobs, room)

    @staticmethod
    def _dismiss_if_cancelled(job: Job) -> bool:
        if job.cancelled:
            job.fail()
        return job.finished

    def _finish(self, jobs: list[Job], task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            for job in jobs:
                job.fail()

    async def _serve(self, jobs: list[Job], room: asyncio.Event) -> None:
        raise NotImplementedError


def _notify(task: asyncio.Task[None], jobs: list[Job], room: asyncio.Event) -> None:
    def react() -> None:
        room.set()
        if all(job.cancelled for job in jobs) and not task.cancelling():
            task.cancel()

    with suppress(RuntimeError):  # The loop has closed.
        task.get_loop().call_soon_threadsafe(react)


def _is_our_cancel(error: BaseException) -> bool:
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


class AsyncBatchExecutor(_AsyncExecutor):
    def execute(self, jobs: list[Job]) -> None:
        if jobs := self.runnable(jobs):
            self._launch(split_into_groups(jobs))

    async def _serve(self, jobs: list[Job], room: asyncio.Event) -> None:
        current_jobs.set(jobs)
        try:
            if self._on_gpu:
                outputs = await self.function(**await off_loop(gather, jobs))
                await off_loop(scatter, jobs, borrow_outputs(outputs, self.loaded.name))
            else:
                scatter(jobs, await self.function(**gather(jobs)))
        except BaseException as error:
            if _is_our_cancel(error):
                raise
            self._start(self.retries(jobs, error))


class AsyncGeneratorExecutor(_AsyncExecutor):
    def execute(self, jobs: list[Job]) -> None:
        self._launch([[job] for job in self.runnable(jobs)])

    async def _serve(self, jobs: list[Job], room: asyncio.Event) -> None:
        current_jobs.set(jobs)
        [job] = jobs
        job.must_pause()  # Tells the caller's side that this model can.
        turn_ends = time.monotonic() + _TURN_SECONDS
        try:
            async with aclosing(
                self.function(**(await off_loop(job.inputs) if self._on_gpu else job.inputs()))
            ) as generator:
                async for outputs in generator:
                    if self._on_gpu:
                        await off_loop(job.send, borrow_outputs(outputs, self.loaded.name))
                    else:
                        job.send(outputs)
                    while job.must_pause():
                        room.clear()
                        await room.wait()
                    if time.monotonic() > turn_ends:  # The generator itself may never wait.
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN_SECONDS
                    if job.cancelled:
                        break
            job.finish()
        except BaseException as error:
            if _is_our_cancel(error):
                raise
            job.fail(error)
