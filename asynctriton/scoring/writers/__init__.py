"""Scored chunks as bytes to append to a file of rows, for each format."""

from abc import ABC, abstractmethod
from collections.abc import Buffer
from pathlib import Path

import pyarrow as pa

from asynctriton.scoring.chunks import Chunk


class Writer(ABC):
    """A text format needs only `encode`, since its file of rows is the result."""

    header = b""

    @abstractmethod
    def encode(self, chunk: Chunk, scores: pa.RecordBatch) -> Buffer: ...

    def follow(self, rows: Path, size: int) -> None:  # noqa: B027
        """Hears that the first `size` bytes of `rows` are whole chunks."""

    def finish(self, rows: Path) -> Path:
        """Gives the finished file."""
        return rows

    def close(self) -> None:  # noqa: B027
        """Stops any work, finished or not."""
