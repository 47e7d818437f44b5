"""What the function of a stepwise model is given."""

from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, overload

from .._native import Job
from ..core.log import logger
from .context import JobView


class ActiveRequest(JobView):
    """One request, from its first step to its last.

    An exception inside `with request:` fails this request, and the step goes on with the others.
    """

    __slots__ = "_ended", "_served", "_ticket", "inputs", "state"

    inputs: dict[str, Any]
    """An optional input that the caller left out is missing here."""
    state: Any
    """The model's own, None at first. It is dropped when the request ends."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # The job that holds Triton's request. An iterative sequence sends a new one for each step.
        self._ticket = job
        self._served = self._ended = False
        self.state = None

    @property
    def ended(self) -> bool:
        """Whether it has finished or failed in this step. It is in no later one."""
        return self._ended

    def emit(self, outputs: Mapping[str, Any]) -> None:
        """Sends a response now. Outputs that don't fit the model's specs fail this request."""
        self._served = True
        try:
            self._job.send(outputs)
        except Exception as error:
            self.fail(error)

    def finish(self) -> None:
        """Ends the request, and frees its slot."""
        if not self._ended:
            self._ticket.response_parameters = self._job.response_parameters
            with self:
                self._ticket.finish()
            self._let_go()

    def fail(self, error: BaseException | None = None) -> None:
        """Ends the request. Its caller gets `error`, after the responses already sent."""
        if not self._ended:
            self._ticket.fail(error)
            self._let_go()
        elif error is not None:
            logger.error("a step raised after its request had ended", exc_info=error)

    def _let_go(self) -> None:
        self._ended = self._served = True
        if self._job is not self._ticket:
            self._job.fail()  # The caller has had its last answer, so this only frees the job.

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is not None:
            self.fail(error)
        return True


class StepRequests(Sequence[ActiveRequest]):
    """The requests of one step. It notes how far the function got, to know whom an error hit."""

    def __init__(self, requests: list[ActiveRequest]) -> None:
        self._requests = requests
        self._current: int | None = None
        self._reached_all = False

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[ActiveRequest]:
        self._reached_all |= self._current is not None
        for self._current, request in enumerate(self._requests):  # noqa: B020
            yield request
        self._current, self._reached_all = None, True

    @overload
    def __getitem__(self, index: int) -> ActiveRequest: ...
    @overload
    def __getitem__(self, index: slice) -> list[ActiveRequest]: ...
    def __getitem__(self, index: int | slice) -> ActiveRequest | list[ActiveRequest]:
        self._reached_all = True
        return self._requests[index]

    def spoiled(self) -> list[ActiveRequest]:
        """After an exception: the request that a loop was at, and any whose step may be half done.

        Running those again could skip or repeat an item with no sign of it.
        """
        reached = self._requests if self._reached_all else self._requests[: self._current]
        spoiled = [request for request in reached if not request._served]
        if self._current is not None:
            spoiled.append(self._requests[self._current])
        return spoiled or self._requests
