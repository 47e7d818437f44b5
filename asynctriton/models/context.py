"""What a running model can learn about its requests."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import _native
from .._native import Response, Stream
from ..errors import InvalidArgumentError
from .host import Host, refuse_to_block_a_loop


class JobView:
    """What any kind of model may read and set on a request."""

    __slots__ = ("_job",)

    _job: _native.Job

    @property
    def id(self) -> str:
        return self._job.id

    @property
    def parameters(self) -> dict[str, Any]:
        return self._job.parameters

    @property
    def cancelled(self) -> bool:
        return self._job.cancelled

    @property
    def response_parameters(self) -> dict[str, Any]:
        """What is put here goes out with the request's next response."""
        if self._job.response_parameters is None:
            self._job.response_parameters = {}
        return self._job.response_parameters


class Request(JobView):
    """One of the requests in a batch."""

    def __init__(self, job: _native.Job, rows: slice) -> None:
        self._job = job
        self.rows = rows
        """Which rows of the batch are this request's."""

    @property
    def sequence_id(self) -> int | str | None:
        return self._job.sequence_id

    @property
    def state(self) -> dict[str, Any]:
        """Kept from the first request of a sequence to its end."""
        if self._job.state is None:
            raise InvalidArgumentError("only a model with stateful=True has state")
        state: dict[str, Any] = self._job.state
        return state


class Context:
    """The call that a model is serving, and its way to other models."""

    def __init__(self, jobs: Sequence[_native.Job]) -> None:
        self.requests: list[Request] = []
        start = 0
        for job in jobs:
            self.requests.append(Request(job, slice(start, start + job.rows)))
            start += job.rows
        self._model = jobs[0].model
        self._host: Host = self._model.host

    @property
    def parameters(self) -> dict[str, Any]:
        """Requests share a call only if their parameters are equal."""
        return self.requests[0].parameters

    @property
    def cancelled(self) -> bool:
        """Whether every request has been cancelled, so that the work can stop."""
        return all(request.cancelled for request in self.requests)

    @property
    def state(self) -> dict[str, Any]:
        """The sequence's state. A model that batches reads each request's instead."""
        if self._model.signature.max_batch_size > 1:
            raise InvalidArgumentError("a batch has a state for each of context.requests")
        return self.requests[0].state

    def set_response_parameters(self, **parameters: str | int | float | bool) -> None:
        """Sets them on every request's next response."""
        for request in self.requests:
            request.response_parameters.update(parameters)

    def report_activity(self, name: str) -> None:
        """Marks this moment in the traces of the requests that have one."""
        for request in self.requests:
            request._job.report_activity(name)

    def infer(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Response:
        """Calls another model, and blocks this instance until it answers."""
        refuse_to_block_a_loop()
        return self._host.blocking_infer(model, inputs, **keywords)

    def stream(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Iterator[Response]:
        return self._host.blocking_stream(model, inputs, **keywords)

    async def async_infer(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Response:
        return await self._host.call(model, inputs, **keywords)

    def async_stream(self, model: str, inputs: Mapping[str, Any], **keywords: Any) -> Stream:
        return self._host.stream(model, inputs, **keywords)


def current_context() -> Context:
    """The context of the model that calls this."""
    jobs = _native.current_jobs.get()
    if not jobs:
        raise RuntimeError("current_context() works only inside a model that a server is running")
    return Context(jobs)
