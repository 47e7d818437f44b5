"""When each stage of a request happened, as Triton saw it."""

import json
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from numpy.typing import NDArray

from ._native import TraceLog
from .errors import InvalidArgumentError, check_number, shorten
from .logs import get_logger

logger = get_logger("asynctriton")

# In the order of Triton's codes.
_ACTIVITIES = (
    "request_start",
    "queue_start",
    "compute_start",
    "compute_input_end",
    "compute_output_start",
    "compute_end",
    "request_end",
    "queue_input",
    "backend_input",
    "backend_output",
    "custom",
)


@dataclass
class Span:
    """One model's part in a request. Times are `time.monotonic_ns()`."""

    model: str = ""
    version: int = 0
    timestamps: dict[str, int] = field(default_factory=dict)
    """From "request_start", "queue_start", "compute_start" and so on to their times."""
    activities: list[tuple[str, int]] = field(default_factory=list)
    """What the model reported, and when."""
    inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    outputs: list[tuple[str, NDArray[Any]]] = field(default_factory=list)
    """A list, since a stream gives each output many times."""
    children: list[Span] = field(default_factory=list)
    """An ensemble's steps."""


class Trace:
    """A finished request. Nothing is decoded until `root` is read."""

    __slots__ = "_log", "_root"

    def __init__(self, log: TraceLog) -> None:
        self._log = log
        self._root: Span | None = None

    @property
    def request_id(self) -> str:
        return self._log.request_id

    @property
    def error(self) -> str | None:
        """Why the request failed, if it did."""
        error: str | None = self._log.error
        return error

    @property
    def root(self) -> Span:
        if self._root is None:
            self._root = _assemble(self._log)
        return self._root

    def __repr__(self) -> str:
        return f"Trace({self.root})"


@dataclass(frozen=True)
class Tracing:
    """Hands `handler` the trace of one request in `every`, on its caller's loop and context."""

    handler: Callable[[Trace], object]
    _: KW_ONLY
    every: int = 1
    tensors: bool = False
    """Also copies each model's inputs and outputs into the trace."""

    def __post_init__(self) -> None:
        check_number("every", self.every, least=1)
        if not callable(self.handler):
            raise InvalidArgumentError(f"handler: expected a function, got {shorten(self.handler)}")

    def deliver(self, log: TraceLog) -> None:
        try:
            self.handler(Trace(log))
        except Exception:
            logger.exception("a trace handler failed")


def _assemble(log: TraceLog) -> Span:
    spans: dict[int, Span] = {0: Span()}
    for id, parent, code, time, text, version, array in log.events():
        if id not in spans:
            spans[id] = Span()
            spans[parent].children.append(spans[id])
        span = spans[id]
        match activity := _ACTIVITIES[code] if code < len(_ACTIVITIES) else str(code):
            case "custom":
                span.activities.append((json.loads(text)[str(time)], time))
            case "backend_output":
                span.outputs.append((text, array))
            case "queue_input" | "backend_input":
                span.inputs[text] = array
            case _:
                span.timestamps[activity] = time
                if activity == "request_start":
                    span.model, span.version = text, version
    return next(iter(spans[0].children), spans[0])
