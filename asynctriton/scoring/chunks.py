"""A run of rows, the unit in which a table is read, scored and saved."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True)
class Chunk:
    table: pa.RecordBatch
    expected_rows: int = 0
    """How many rows the whole file seems to have."""
    errors: dict[int, str] = field(default_factory=dict)
    """Why a row could not be read, by its index in `table`."""
    lines: pa.Array | None = None
    """The rows of a JSON Lines file, as they were written."""

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def slice(self, start: int, stop: int) -> Chunk:
        return Chunk(
            self.table[start:stop],
            self.expected_rows,
            {row - start: why for row, why in self.errors.items() if start <= row < stop},
            None if self.lines is None else self.lines[start:stop],
        )


def recut(chunks: Iterable[Chunk], skip: int, size: Callable[[Chunk], int]) -> Iterator[Chunk]:
    """The rows after the first `skip`, in chunks of at most the `size` that is asked for."""
    for chunk in chunks:
        start = min(skip, len(chunk))
        skip -= start
        while start < len(chunk):
            stop = start + size(chunk)
            yield chunk.slice(start, stop)
            start = stop
