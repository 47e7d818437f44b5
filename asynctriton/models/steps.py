"""The loop of a stepwise model: one thread for each instance, which steps its active requests."""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, cast

from .._native import Job, current_jobs
from ..core.log import logger
from ..errors import InternalError
from ..forms import SEQUENCE_START
from .active import ActiveRequest, StepRequests
from .loading import LoadedDefinition

if TYPE_CHECKING:
    from .stepwise import StepwiseModel

_HANDOVER_SECONDS = 0.0001


class StepExecutor:
    """A request is waiting for a slot, active, or paused until its reader catches up."""

    def __init__(self, loaded: LoadedDefinition) -> None:
        self._loaded = loaded
        self._model = model = cast("StepwiseModel", loaded.model)
        self._function: Any = model.function() if model.is_class else model.function
        self._open: set[ActiveRequest] = set()
        self._waiting: OrderedDict[ActiveRequest, None] = OrderedDict()
        self._active: list[ActiveRequest] = []
        self._paused: set[ActiveRequest] = set()
        self._started: set[ActiveRequest] = set()
        self._is_running, self._has_newcomer = True, False
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()  # From other threads.
        self._thread = threading.Thread(target=self._run, name=loaded.name, daemon=True)
        self._thread.start()
        loaded.executors.append(self)

    def execute(self, jobs: list[Job]) -> None:
        for job in jobs:
            # Triton takes every instance for idle, since this returns at once.
            min(self._loaded.executors, key=lambda each: len(each._open))._accept(job)

    def close(self) -> None:
        self._loaded.executors.remove(self)
        self._calls.put(self._stop_running)
        self._thread.join()
        if inspect.isawaitable(closing := self._hook("close")):
            self._loaded.wait_for(closing)

    def _accept(self, job: Job) -> ActiveRequest:
        request = ActiveRequest(job)
        self._open.add(request)
        self._calls.put(functools.partial(self._queue, request))
        return request

    def _hook(self, name: str, *arguments: object) -> object:
        hook = getattr(self._function, name, None) if self._model.is_class else None
        return hook and hook(*arguments)

    def _run(self) -> None:
        while self._is_running:
            self._fill_slots()
            requests = self._due()
            if requests:
                self._step(requests)
            if not requests or not self._calls.empty():
                self._take_calls(0 if requests else None)
            # Triton needs the GIL to hand over each request, and steps that never release it would
            # let in one every 5 ms. So when one has come, leave a moment for the next.
            while self._has_newcomer and len(self._waiting) + len(self._active) < self._model.slots:
                self._has_newcomer = False
                self._take_calls(_HANDOVER_SECONDS)
        for request in self._open.copy():
            self._retire(request)

    def _take_calls(self, timeout: float | None) -> None:
        """Waits up to `timeout` for the first call, and makes those that are there by then."""
        with suppress(Empty):
            self._calls.get(timeout=timeout)()
            for _ in range(self._calls.qsize()):
                self._calls.get()()

    def _stop_running(self) -> None:
        self._is_running = False

    def _queue(self, request: ActiveRequest) -> None:
        self._waiting[request] = None
        self._has_newcomer = True
        request._job.must_pause()  # Tells the caller's side that this model can.
        request._job.watch(lambda: self._calls.put(functools.partial(self._review, request)))
        self._review(request)

    def _review(self, request: ActiveRequest) -> None:
        """It may have been cancelled, or its reader may have caught up."""
        if request._job.cancelled:
            self._retire(request)
        elif request in self._paused and not request._job.must_pause():
            self._paused.remove(request)
            self._waiting[request] = None
            self._waiting.move_to_end(request, last=False)

    def _fill_slots(self) -> None:
        staying = []
        for request in self._active:
            request._served = False
            if request._ended:
                self._retire(request)
            elif request._job.must_pause():
                self._paused.add(request)
                self._review(request)  # The reader may have caught up before we were listening.
            else:
                staying.append(request)
        self._active = staying
        while self._waiting and len(staying) < self._model.slots:
            request, _ = self._waiting.popitem(last=False)
            if request not in self._started:
                self._start(request)
            if request._ended:
                self._retire(request)
            else:
                request._served = False
                staying.append(request)

    def _start(self, request: ActiveRequest) -> None:
        token = current_jobs.set([request._job])
        with request:
            request.inputs = request._job.inputs()
            self._hook("start", request)
            self._started.add(request)
        current_jobs.reset(token)

    def _due(self) -> list[ActiveRequest]:
        return self._active

    def _step(self, requests: list[ActiveRequest]) -> None:
        batch = StepRequests(requests)
        token = current_jobs.set([request._job for request in requests])
        try:
            if self._function(batch) is not None:
                raise InternalError("a step returns nothing: it calls request.emit()")
        except BaseException as error:
            for request in batch.spoiled():
                request.fail(error)
        current_jobs.reset(token)

    def _retire(self, request: ActiveRequest) -> None:
        request.fail()
        self._open.discard(request)
        self._paused.discard(request)
        self._waiting.pop(request, None)
        if request in self._started:
            self._started.remove(request)
            try:
                self._hook("stop", request)
            except BaseException:
                logger.exception("stop() of model %r raised", self._loaded.name)
        request.inputs, request.state = {}, None


class IterativeExecutor(StepExecutor):
    """Hands each request back to Triton's sequence batcher after a step, and awaits its return."""

    def __init__(self, loaded: LoadedDefinition) -> None:
        self._by_sequence: dict[object, ActiveRequest] = {}
        self._away: set[ActiveRequest] = set()
        super().__init__(loaded)

    def execute(self, jobs: list[Job]) -> None:
        for job in jobs:  # Triton keeps a sequence on one instance.
            if job.flags & SEQUENCE_START or job.sequence_id is None:
                self._accept(job)
            else:
                self._calls.put(functools.partial(self._welcome_back, job))

    def _queue(self, request: ActiveRequest) -> None:
        self._by_sequence[request._job.sequence_id] = request
        super()._queue(request)

    def _welcome_back(self, job: Job) -> None:
        if (request := self._by_sequence.get(job.sequence_id)) in self._away:
            self._away.remove(request)
            request._ticket = job
        else:
            job.fail()

    def _due(self) -> list[ActiveRequest]:
        return [request for request in self._active if request not in self._away]

    def _step(self, requests: list[ActiveRequest]) -> None:
        super()._step(requests)
        for request in requests:
            if not request._ended and request._job.sequence_id:  # A warm-up has no sequence.
                self._away.add(request)
                with request:
                    request._ticket.reschedule()

    def _retire(self, request: ActiveRequest) -> None:
        self._by_sequence.pop(request._job.sequence_id, None)
        self._away.discard(request)
        super()._retire(request)
