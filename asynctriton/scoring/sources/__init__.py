"""Readers that stream a file as chunks of rows."""

from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa

from asynctriton.scoring.chunks import Chunk


class Source(Protocol):
    """Holds no open file between reads, so it can be read twice or in another process."""

    schema: pa.Schema
    delimiter: str | None
    notes: list[str]
    """What the user should know about how the file was understood."""

    def chunks(self) -> Iterator[Chunk]: ...
