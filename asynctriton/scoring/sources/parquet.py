"""Parquet files, a batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from asynctriton.errors import InvalidArgumentError
from asynctriton.scoring.chunks import Chunk

CHUNK_ROWS = 1 << 16
CHUNK_BYTES = 16 << 20


class ParquetSource:
    delimiter: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []
        with self._open() as file:
            self.schema = file.schema_arrow

    def chunks(self) -> Iterator[Chunk]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                rows = CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1)
                for batch in file.iter_batches(max(1, min(rows, CHUNK_ROWS)), [index]):
                    yield Chunk(batch, file.metadata.num_rows)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # With its defaults, pyarrow holds whole row groups in memory.
            with (
                pa.OSFile(bytes(self._path)) as stream,
                pq.ParquetFile(
                    stream, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True
                ) as file,
            ):
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InvalidArgumentError(f"can't read {self._path} as Parquet: {error}") from error
