"""CSV and TSV files. Every cell is read as text, so that it can be written back unchanged.

pyarrow reads the blocks in which all is well. It would silently join rows at a stray quote, and
can't keep a bad row in its place, so any other block goes through `csv`, row by row.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from asynctriton.errors import InvalidArgumentError
from asynctriton.scoring.arrays import literal
from asynctriton.scoring.chunks import Chunk
from asynctriton.scoring.sources.header import find_header
from asynctriton.scoring.sources.text import LONGEST_ROW, UNDECODABLE, blocks, printable, undecoded

BROKEN_QUOTES = 'a quote in this row is not closed, or not doubled ("") inside a quoted cell'
MOST_REREADS = 50
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum)\s*:?\s*", re.IGNORECASE)


class DelimitedSource:
    def __init__(
        self, path: Path, encoding: str, delimiters: str, suits: Callable[[list[str]], bool]
    ) -> None:
        self._path, self._encoding = path, encoding
        csv.field_size_limit(4 * LONGEST_ROW)
        start, _ = next(blocks(path, encoding), ("", 0))
        header = find_header(start, delimiters, suits)
        if header is None:
            raise InvalidArgumentError(f"{path} is empty: it has not even a header")
        if undecoded(names := "".join(header.names)) or "\0" in names:
            raise InvalidArgumentError(f"{path} is not {encoding} text; pass its --encoding")
        self.header = header
        self.delimiter: str | None = header.delimiter
        self.schema = pa.schema([(name, pa.string()) for name in header.names])
        self.notes = [f"Left out {header.titles} line(s) above the header."] * bool(header.titles)

    def chunks(self) -> Iterator[Chunk]:
        rows, start, unfinished, last = 0, self.header.end, "", ""
        for block, share in chain(blocks(self._path, self._encoding), [("", 1.0)]):
            text, start = unfinished + block[start:], 0
            if not text:
                continue
            errors: dict[int, str] = {}
            if (table := self._read_regular(text)) is not None:
                unfinished = ""
            else:
                table, errors, unfinished = self._read_row_by_row(text, final=not block)
            if table.num_rows:
                rows += table.num_rows
                last = table.column(0)[-1].as_py() or ""
                yield Chunk(table, round(rows / share), errors)
        if _TOTAL.fullmatch(last):
            self.notes.append(f"The last row, {last!r}, may be a total. It was taken as data.")

    def _read_regular(self, text: str) -> pa.RecordBatch | None:
        """The block's rows, unless anything about it needs a closer look."""
        if self.header.spaced or text.startswith("\ufeff") or "\0" in text:
            return None
        try:
            data = text.encode()
            if b'"' in data and not _well_quoted(data, self.header.delimiter):
                return None
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=self.header.names, block_size=len(data) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(delimiter=self.header.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(default_column_type=pa.string(), check_utf8=False),
            )
        except UnicodeEncodeError, pa.ArrowInvalid:
            return None
        if not table.num_rows:
            return None
        batch = pa.concat_batches(table.to_batches())
        return None if _has_blank_row(batch) else batch

    def _read_row_by_row(
        self, text: str, final: bool
    ) -> tuple[pa.RecordBatch, dict[int, str], str]:
        """The rows, the faults of some, and the start of a row that ends in the next block."""
        lines = io.StringIO(text, newline="").readlines()
        width, delimiter = len(self.schema), self.header.delimiter
        rows: list[list[str | None]] = []
        errors = {}

        def keep(cells: list[str], fault: str | None = None) -> None:
            if undecoded("".join(cells)):
                cells, fault = list(map(printable, cells)), UNDECODABLE.format(self._encoding)
            if fault := fault or _count_fault(cells, width):
                surplus = delimiter.join(cells[width:])
                errors[len(rows)] = f"{fault}; left over: {surplus}" if surplus else fault
            rows.append([*cells[:width], *[None] * (width - len(cells))])

        done = rereads = 0
        while done < len(lines):
            first = done
            rest = map(lines.__getitem__, range(first, len(lines)))
            reader = csv.reader(
                rest, delimiter=delimiter, strict=True, skipinitialspace=self.header.spaced
            )
            try:
                for cells in reader:
                    # A quoted blank is the one way to write an empty cell in a single column.
                    if "".join(cells).strip() or (width == 1 and lines[done].startswith('"')):
                        keep(cells)
                    done = first + reader.line_num
            except csv.Error as error:
                ran_out = "end of data" in str(error)
                if ran_out and not final and sum(map(len, lines[done:])) < LONGEST_ROW:
                    break
                # This line alone fails. The lines that its quote swallowed are read again.
                rereads += first + reader.line_num - done
                if rereads > MOST_REREADS * len(lines):
                    raise InvalidArgumentError(f"{self._path} has broken quotes all over") from None
                cells = lines[done].rstrip("\r\n").split(delimiter)
                plain_tsv = delimiter == "\t" and len(cells) == width  # Most TSV has no quoting.
                keep(cells, None if plain_tsv else BROKEN_QUOTES)
                done += 1
        columns = zip(*rows, strict=True) if rows else [()] * width
        arrays = [pa.array(column, pa.string()) for column in columns]
        return pa.record_batch(arrays, self.schema), errors, "".join(lines[done:])


def _count_fault(cells: list[str], width: int) -> str | None:
    if len(cells) < width or any(map(str.strip, cells[width:])):
        return f"the row has {len(cells)} cell(s) and the header has {width}"
    return None


def _well_quoted(data: bytes, delimiter: str) -> bool:
    ends = rf"\x{ord(delimiter):02x}\r\n"
    cell = f'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*|)'
    pattern = rf"\A(?:{cell}[{ends}])*{cell}\z"
    return bool(pc.match_substring_regex(literal(data), pattern).as_py())


def _has_blank_row(table: pa.RecordBatch) -> bool:
    blank = None
    for column in table.columns:
        here = pc.equal(pc.utf8_trim_whitespace(column), literal(""))
        blank = here if blank is None else pc.and_(blank, here)
        if not blank.true_count:
            return False
    return True
