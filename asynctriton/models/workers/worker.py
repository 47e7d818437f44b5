"""The jobs that one worker process has, and what its messages do to them."""

import enum
import functools
import itertools
import threading
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from ..._native import Job, gather, scatter
from ...errors import InternalError, TritonError
from ...forms import SEQUENCE_END, SEQUENCE_START
from ..loading import LoadedModel
from .failures import Failure
from .services import ServingProcess

if TYPE_CHECKING:
    from .executor import WorkerExecutor

_STUCK_SECONDS = 0.25

type Parameters = dict[str, Any] | None


class Kind(enum.Enum):
    FUNCTION = enum.auto()
    COROUTINE = enum.auto()
    GENERATOR = enum.auto()
    MODEL_PY = enum.auto()

    @property
    def takes_batches(self) -> bool:
        """Whether it gets the rows of a group of jobs together, and answers them together."""
        return self in (Kind.FUNCTION, Kind.COROUTINE)


@dataclass(slots=True)
class _Lent:
    job: Job
    group: list[Job]
    message: int  # The number of the one that carried it.
    asked: int = 0  # How often its generator has asked whether it may go on.
    is_rescheduled: bool = False


class Worker(ServingProcess):
    owner: WorkerExecutor | None = None  # From the end of its set-up until it dies.

    def __init__(self, loaded: LoadedModel, kind: Kind, *, is_replacement: bool = False) -> None:
        self.jobs: dict[int, _Lent] = {}
        self.is_needed = False  # Whether another should start as soon as it dies.
        self._kind = kind
        self._takes_batches = kind.takes_batches
        sequencing = loaded.config.get("sequence_batching")
        self._is_stateful = sequencing is not None
        self._is_iterative = sequencing and sequencing.get("iterative_sequence")
        self._sequences: set[object] | None = set() if is_replacement else None
        self._keys = itertools.count()
        self._lock = threading.Lock()
        self._executing = 0
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        super().__init__(loaded)

    def lent_jobs(self) -> list[Job]:
        return [lent.job for lent in self.jobs.copy().values()]

    def submit(self, jobs: list[Job]) -> bool:
        """Lends the worker a group of jobs. Says whether it was alive to take them."""
        if self._sequences is not None and self._is_stateful and self.death is None:
            jobs = [job for job in jobs if self._has_state(job, self._sequences)]
        if not (jobs := [job for job in jobs if not job.finished]):
            return True
        inputs = self._inputs(jobs)
        with self._lock:
            if self.death is not None:
                return False
            lent = {next(self._keys): _Lent(job, jobs, self.work.sent) for job in jobs}
            self.jobs |= lent
            self.is_needed = True
            self._executing += 1
            self.work.send("run", list(map(_describe, lent, jobs, inputs, strict=True)))
        # A watched job lives as long as its request, and an iterative one has a job for each step.
        for key, each in () if self._is_iterative else lent.items():
            each.job.watch(functools.partial(self._review, key))
            if each.job.cancelled:
                self._review(key)
        return True

    def wait_until_free(self) -> None:
        """Triton fills the next batch for as long as an instance is busy."""
        while self._is_busy():
            self._wakeups.get()

    def on_send(self, key: int, outputs: Any, final: bool, parameters: Parameters) -> None:
        if lent := self.jobs.get(key):
            lent.job.response_parameters = parameters
            try:
                lent.job.send(outputs, final)
            except Exception as error:
                lent.job.fail(error.with_traceback(None))
                self.control.send("cancel", key)
                final = True
            if final:
                self._take(key)

    def on_finish(self, key: int, parameters: Parameters) -> None:
        if lent := self._take(key):
            lent.job.response_parameters = parameters
            try:
                lent.job.finish()
            except TritonError as error:
                lent.job.fail(error)

    def on_fail(self, key: int, failure: Failure | None) -> None:
        if lent := self._take(key):
            lent.job.fail(failure.rebuild() if failure else None)

    def on_reschedule(self, key: int) -> None:
        if lent := self.jobs.get(key):
            lent.is_rescheduled = True
            lent.job.reschedule()

    def on_drop(self, key: int) -> None:
        if (lent := self._take(key)) and not lent.is_rescheduled:
            lent.job.fail(InternalError(f"model {self.name!r} dropped the request unanswered"))

    def on_batch(self, keys: list[int], outcome: Any, parameters: list[Parameters]) -> None:
        if not (open_jobs := [self.jobs[key] for key in keys if key in self.jobs]):
            return
        jobs = open_jobs[0].group
        error = outcome.rebuild() if isinstance(outcome, Failure) else None
        if error is None:
            for job, each in zip(jobs, parameters, strict=True):
                job.response_parameters = each
            try:
                scatter(jobs, outcome)
            except Exception as refusal:
                error = refusal.with_traceback(None)
        if error is not None and self.owner:
            self.owner.retry(jobs, error)
        for key in keys:
            self._take(key)

    def on_activity(self, key: int, name: str) -> None:
        if lent := self.jobs.get(key):
            try:
                lent.job.report_activity(name)
            except (TritonError, TypeError) as error:
                lent.job.fail(error)

    def on_room(self, key: int, asked: int) -> None:
        if lent := self.jobs.get(key):
            lent.asked = asked
            self._review(key)

    def on_returned(self) -> None:
        self._executing -= 1
        self._wakeups.put(None)

    def after_exit(self) -> None:
        super().after_exit()
        with self._lock:
            lent, self.jobs = self.jobs, {}
        unseen: dict[int, list[Job]] = {}
        for each in lent.values():
            if each.message >= self.work.received and self.owner:
                unseen[each.message] = each.group
            else:
                each.job.fail(InternalError(self.death))
        self._wakeups.put(None)
        owner, self.owner = self.owner, None
        if owner:
            owner.replace(self, list(unseen.values()))

    def _inputs(self, jobs: list[Job]) -> list[dict[str, Any] | None]:
        if self._kind is Kind.GENERATOR:
            jobs[0].must_pause()  # Tells the caller's side that this model can.
        if self._takes_batches:
            return [gather(jobs), *[None] * (len(jobs) - 1)]
        return [job.inputs() for job in jobs]

    def _has_state(self, job: Job, sequences: set[object]) -> bool:
        if job.flags & SEQUENCE_START or job.sequence_id is None:
            sequences.add(job.sequence_id)
        if job.sequence_id not in sequences:
            job.fail(InternalError("the sequence's state was lost when its worker process died"))
            return False
        if job.flags & SEQUENCE_END:
            sequences.discard(job.sequence_id)
        return True

    def _take(self, key: int) -> _Lent | None:
        lent = self.jobs.pop(key, None)
        self.work.end_loans()
        if self._kind is Kind.FUNCTION and not self.jobs:
            self._wakeups.put(None)
        return lent

    def _is_busy(self) -> bool:
        if self._kind is Kind.MODEL_PY:
            return self._executing > 0 and self.death is None
        return self._kind is Kind.FUNCTION and bool(self.jobs)

    def _review(self, key: int) -> None:
        """The job may have been cancelled, or its reader may have caught up."""
        if not (lent := self.jobs.get(key)):
            return
        if lent.job.cancelled:
            self.control.send("cancel", key)
            if lent.job.finished and self._is_busy():  # An unload or a close has given up on it.
                timer = threading.Timer(_STUCK_SECONDS, self._kill_if_stuck, [key])
                timer.daemon = True
                timer.start()
        elif lent.asked and not lent.job.must_pause():
            self.control.send("grant", key, lent.asked)

    def _kill_if_stuck(self, key: int) -> None:
        if key in self.jobs and self._is_busy():
            self.is_needed = False
            self.kill()


def _describe(key: int, job: Job, inputs: dict[str, Any] | None) -> tuple[object, ...]:
    """The arguments of a RemoteJob."""
    return (
        *(key, inputs, job.id, job.rows, job.flags, job.sequence_id, job.parameters),
        *(job.requested_outputs, job.only_ends_sequence, job.cancelled),
    )
