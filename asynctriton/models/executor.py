"""What every way of running a `@model` shares: set-up, tear-down, and who gets to run."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._native import Job
from ..errors import InvalidArgumentError
from ..forms import SEQUENCE_END, SEQUENCE_START
from .loading import LoadedDefinition


class FunctionExecutor:
    """Holds one instance's callable: the model's function, or an object of its class."""

    def __init__(self, loaded: LoadedDefinition) -> None:
        self.loaded = loaded
        self.model = model = loaded.model
        self._object: Any = model.function() if model.is_class else model.function
        try:
            self.function = _accepting_inputs(self._object, loaded)
        except BaseException:
            FunctionExecutor.close(self)
            raise

    def close(self) -> None:
        has_close = self.model.is_class and hasattr(self._object, "close")
        if has_close and inspect.isawaitable(closing := self._object.close()):
            self.loaded.wait_for(closing)

    def runnable(self, jobs: list[Job]) -> list[Job]:
        """Answers the jobs that the function is not to see, and gives the others their state."""
        kept = []
        for job in jobs:
            if self.model.stateful and not self._attach_state(job):
                continue
            if job.cancelled:
                job.fail()
            else:
                kept.append(job)
        return kept

    def retries(self, jobs: list[Job], error: BaseException) -> list[list[Job]]:
        """Halves a failed batch until the request at fault is alone. State can't be run twice."""
        if len(jobs) == 1 or self.model.stateful:
            for job in jobs:
                job.fail(error)
            return []
        for job in jobs:
            job.response_parameters = None
        half = len(jobs) // 2
        return [jobs[:half], jobs[half:]]

    def _attach_state(self, job: Job) -> bool:
        states = self.loaded.states
        if job.flags & SEQUENCE_START:
            states[job.sequence_id] = {}
        job.state = states.setdefault(job.sequence_id, {})
        if job.flags & SEQUENCE_END or job.sequence_id is None:
            del states[job.sequence_id]
        if job.only_ends_sequence:
            job.finish()
        return not job.finished


def _accepting_inputs(function: Callable[..., Any], loaded: LoadedDefinition) -> Callable[..., Any]:
    """An optional input that is absent takes its parameter's default, or else None."""
    inputs = loaded.model.inputs
    signature = inspect.signature(function)
    try:
        signature.bind(**inputs)
    except TypeError as error:
        raise InvalidArgumentError(
            f"model {loaded.name!r} can't be called with its inputs {list(inputs)}: {error}"
        ) from None
    absent = {
        name: None
        for name, parameter in signature.parameters.items()
        if name in inputs and inputs[name].optional and parameter.default is parameter.empty
    }
    return functools.partial(function, **absent) if absent else function
