"""Parquet can't be appended to once a job has stopped, so the saved rows are Arrow streams.

A thread reads them back as they are written and makes the Parquet file, from the start in each run.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from asynctriton.scoring.checkpoint import RESULT
from asynctriton.scoring.chunks import Chunk
from asynctriton.scoring.writers import Writer

ROW_GROUP_ROWS = 1 << 17
ROW_GROUP_BYTES = 32 << 20
# pyarrow's limit suits groups of a million rows. In ours it would never give up on unique numbers.
DICTIONARY_BYTES = 1 << 16


class ParquetWriter(Writer):
    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        # Floats seldom repeat, and trying a dictionary on them is most of the cost of a write.
        self._repeating = [
            path for path, kind in _leaves(schema) if kind not in ("FLOAT", "DOUBLE")
        ]
        self._thread = ThreadPoolExecutor(1)
        self._working: Future[None] | None = None
        self._files = ExitStack()
        self._group: list[pa.RecordBatch] = []
        self._size = self._group_start = 0

    def encode(self, chunk: Chunk, scores: pa.RecordBatch) -> pa.Buffer:
        batch = pa.record_batch(chunk.table.columns + scores.columns, self._schema)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._schema) as stream:
            stream.write_batch(batch)
        return sink.getvalue()

    def follow(self, rows: Path, size: int) -> None:
        self._size = size
        if self._working is None:
            self._rows = self._files.enter_context(pa.OSFile(bytes(rows)))
            sink = self._files.enter_context(pa.OSFile(bytes(rows.with_name(RESULT)), "wb"))
            writer = pq.ParquetWriter(
                sink,
                self._schema,
                use_dictionary=self._repeating,
                dictionary_pagesize_limit=DICTIONARY_BYTES,
            )
            self._writer = self._files.enter_context(writer)
        elif self._working.done():
            self._working.result()
        else:
            return
        self._working = self._thread.submit(self._catch_up)

    def finish(self, rows: Path) -> Path:
        self.follow(rows, rows.stat().st_size)
        assert self._working is not None
        self._working.result()
        self._catch_up()
        self._write_group()
        self._files.close()
        return rows.with_name(RESULT)

    def close(self) -> None:
        self._size = 0
        self._thread.shutdown()
        with suppress(OSError, pa.ArrowException):  # The file is about to be deleted.
            self._files.close()

    def _catch_up(self) -> None:
        while self._rows.tell() < self._size:
            self._group += pa.ipc.open_stream(self._rows)
            if (
                sum(map(len, self._group)) >= ROW_GROUP_ROWS
                or self._rows.tell() - self._group_start >= ROW_GROUP_BYTES
            ):
                self._write_group()

    def _write_group(self) -> None:
        if self._group:
            self._writer.write_table(pa.Table.from_batches(self._group))
        self._group, self._group_start = [], self._rows.tell()


def _leaves(schema: pa.Schema) -> list[tuple[str, str]]:
    """The path and physical type of each column, as Parquet will have them."""
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, schema).close()
    return [(leaf.path, leaf.physical_type) for leaf in pq.ParquetFile(sink.getvalue()).schema]
