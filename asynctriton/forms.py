"""The rarer forms that a request's parts and a response's can take."""

import math
from collections.abc import Buffer, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidArgumentError

SEQUENCE_START, SEQUENCE_END = 1, 2
"""Triton's flags on a request."""


@dataclass(frozen=True)
class Chunks:
    """One input in pieces along its first axis, which Triton reads without their being joined."""

    pieces: Sequence[Any]


@dataclass(frozen=True)
class PerHostPolicy:
    """An input with a copy for each host policy, such as one on each NUMA node."""

    default: Any
    copies: Mapping[str, Any]


@dataclass(frozen=True)
class Raw:
    """An input's bare bytes, as one row. Its one variable length follows from their number."""

    data: Buffer

    def to_array(self, dtype: np.dtype[Any], dims: tuple[int, ...], label: str) -> NDArray[Any]:
        if dtype.kind == "O":
            return np.array(bytes(self.data), object)
        try:
            return np.frombuffer(self.data, dtype).reshape(dims)
        except (TypeError, ValueError, BufferError) as error:
            message = f"{label}: raw bytes don't make shape {dims} of {dtype}: {error}"
            raise InvalidArgumentError(message) from None


class SequenceStep(NamedTuple):
    """A request's place in a sequence that the caller manages itself."""

    id: int | str
    start: bool = False
    end: bool = False


class Scored(NamedTuple):
    score: float
    index: int  # type: ignore[assignment]
    label: str | None


def top_k(scores: NDArray[Any], k: int, labels: Sequence[str], batched: bool) -> list[list[Scored]]:
    if scores.dtype.kind == "O" or isinstance(k, bool) or not isinstance(k, int) or k < 1:
        raise InvalidArgumentError(f"top_k needs numbers and k >= 1, got {scores.dtype} and {k!r}")
    count = len(scores) if batched else 1
    rows = scores.reshape(count, math.prod(scores.shape) // count)
    # Both reverse the order exactly, which keeps ties in place and NaN last.
    reversed_order = ~rows if rows.dtype.kind in "biu" else -rows.astype(np.float64)
    best = np.argsort(reversed_order, axis=1, kind="stable")[:, :k]
    return [
        [
            Scored(row[at].item(), at, labels[at] or None if at < len(labels) else None)
            for at in order
        ]
        for row, order in zip(rows, best.tolist(), strict=True)
    ]
