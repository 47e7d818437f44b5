"""Generators, which take turns on one thread for each instance. A paused one holds no thread."""

import contextvars
import functools
import threading
from collections import deque
from collections.abc import Generator
from contextlib import closing
from queue import SimpleQueue

from .._native import Job, current_jobs
from .executor import FunctionExecutor
from .loading import LoadedDefinition

type Steps = Generator[bool]


class GeneratorExecutor(FunctionExecutor):
    def __init__(self, loaded: LoadedDefinition) -> None:
        super().__init__(loaded)
        self._arrivals: SimpleQueue[_Turn | None] = SimpleQueue()
        self._paused: dict[Job, _Turn] = {}
        self._open: set[Job] = set()
        self._thread = threading.Thread(target=self._take_turns, name=loaded.name, daemon=True)
        self._thread.start()
        loaded.executors.append(self)

    def execute(self, jobs: list[Job]) -> None:
        for job in self.runnable(jobs):
            # Triton takes every instance for idle, since this returns at once.
            executor = min(self.loaded.executors, key=lambda each: len(each._open))
            executor._open.add(job)
            job.watch(functools.partial(executor._resume, job))
            executor._arrivals.put(_Turn(job, executor._serve(job)))

    def close(self) -> None:
        self.loaded.executors.remove(self)
        self._arrivals.put(None)
        self._thread.join()
        super().close()

    def _resume(self, job: Job) -> None:
        if turn := self._paused.pop(job, None):
            self._arrivals.put(turn)

    def _take_turns(self) -> None:
        active: deque[_Turn] = deque()
        is_closing = False
        while active or not is_closing:
            if not active or not self._arrivals.empty():
                is_closing |= not self._take_arrival(active)
            elif self._step(active[0]):
                active.rotate(-1)
            else:
                active.popleft()

    def _take_arrival(self, active: deque[_Turn]) -> bool:
        if turn := self._arrivals.get():
            active.append(turn)
        return turn is not None

    def _step(self, turn: _Turn) -> bool:
        """Gives a generator a turn, and says whether it wants another."""
        if turn.job.must_pause():
            self._paused[turn.job] = turn
            if not turn.job.must_pause():  # The reader caught up before we were listening.
                self._resume(turn.job)
            return False
        return turn.context.run(next, turn.steps, False)

    def _serve(self, job: Job) -> Steps:
        current_jobs.set([job])
        try:
            if not job.cancelled:
                with closing(self.function(**job.inputs())) as generator:
                    while not job.cancelled and job.send_from(generator):
                        yield True
            job.finish()
        except BaseException as error:
            job.fail(error)
        finally:
            self._open.discard(job)


class _Turn:
    __slots__ = "context", "job", "steps"

    def __init__(self, job: Job, steps: Steps) -> None:
        self.job = job
        self.steps = steps
        self.context = contextvars.Context()
