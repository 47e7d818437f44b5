"""CSV, TSV and JSON Lines, in UTF-8."""

import csv
import io

import pyarrow as pa
import pyarrow.compute as pc

from asynctriton.scoring.chunks import Chunk
from asynctriton.scoring.writers import Writer
from asynctriton.scoring.writers.cells import (
    as_bytes,
    csv_cells,
    inert_csv_cells,
    joined,
    json_members,
)


class DelimitedWriter(Writer):
    def __init__(self, names: list[str], delimiter: str) -> None:
        self._delimiter = delimiter
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter).writerow(names)
        self.header = line.getvalue().removesuffix("\r\n").encode() + b"\n"

    def encode(self, chunk: Chunk, scores: pa.RecordBatch) -> pa.Buffer:
        cells = [csv_cells(column, self._delimiter) for column in chunk.table.columns]
        cells += [inert_csv_cells(column, self._delimiter) for column in scores.columns]
        cells[-1] = joined(cells[-1], "\n")
        return as_bytes(joined(*cells, separator=self._delimiter))


class JsonLinesWriter(Writer):
    def encode(self, chunk: Chunk, scores: pa.RecordBatch) -> pa.Buffer:
        if chunk.lines is None:
            start = joined("{", json_members(chunk.table), ",")
        else:
            # A line of JSON keeps its own text, up to the closing brace.
            start = pc.ascii_rtrim_whitespace(pc.binary_replace_slice(chunk.lines, -1, 2**31, ""))
            start = pc.if_else(pc.equal(start, "{"), start, joined(start, ","))
        return as_bytes(joined(start, json_members(scores), "}\n"))
