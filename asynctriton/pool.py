"""The memory that outputs lie in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from . import _native

DEFAULT_HOST_CACHE = 512 << 20
DEFAULT_PINNED_LIMIT = 4 << 30


@dataclass(frozen=True, slots=True)
class PoolStats:
    in_use: int
    """Bytes that arrays and running requests hold."""
    cached: int
    """Bytes kept for reuse."""
    peak: int
    """The most that `in_use` has been since the server started."""
    hits: int
    """Blocks taken from the cache."""
    misses: int
    """Blocks taken from the system."""


class Pool:
    """Blocks in size classes, which are reused as soon as the last array on one is dropped."""

    def stats(self) -> dict[str, PoolStats]:
        """The figures for each kind of memory that has been used, by device name."""
        return {device: PoolStats(**stats) for device, stats in _native.pool_stats().items()}

    def empty(self, shape: int | Iterable[int], dtype: DTypeLike, device: str = "cpu") -> Any:
        """An uninitialised buffer for inputs: a `Tensor` on a GPU, and otherwise a numpy array."""
        return _native.empty(shape, dtype, device)

    def trim(self) -> None:
        """Gives all cached memory back to the system, once no GPU can still be using it."""
        _native.trim_pool(0)
