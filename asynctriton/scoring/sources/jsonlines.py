"""JSON Lines files.

A first pass finds every key and a type that holds all its values, since a table's columns are
fixed before its first row is written. pyarrow's own reader would turn some strings into times,
round large integers, and give up a whole block for one bad line.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from asynctriton.errors import InvalidArgumentError, shorten
from asynctriton.scoring.chunks import Chunk
from asynctriton.scoring.sources.text import UNDECODABLE, blocks, printable, undecoded

MOST_KEYS = 10_000
CHUNK_CELLS = 1 << 20
DEEPEST_LIST = 8

type Record = dict[str, Any]
type Kinds = set[tuple[int, str]]
"""What a key's values hold, as pairs of a depth of lists and the name of a type."""

_TYPES = {
    frozenset[str](): pa.string(),
    frozenset({"str"}): pa.string(),
    frozenset({"bool"}): pa.bool_(),
    frozenset({"int"}): pa.int64(),
    frozenset({"int", "long"}): pa.int64(),
    frozenset({"float"}): pa.float64(),
    frozenset({"int", "float"}): pa.float64(),
}
_decode = json.JSONDecoder().raw_decode


class JsonLinesSource:
    delimiter: str | None = None

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding = path, encoding
        self.notes: list[str] = []
        self._rows = 0
        kinds: dict[str, Kinds] = defaultdict(set)
        first_error = None
        for lines in self._lines():
            records, errors = self._parse(lines)
            self._rows += len(records)
            first_error = first_error or next(iter(errors.values()), None)
            for key in dict.fromkeys(chain.from_iterable(records)):
                kinds[key] |= _kinds([record.get(key) for record in records])
                if len(kinds) > MOST_KEYS:
                    raise InvalidArgumentError(f"{path} has over {MOST_KEYS:,} different keys")
        if not kinds:
            found = f": {shorten(first_error, 200)}" if first_error else ""
            raise InvalidArgumentError(f"{path} has no line that is a JSON object with keys{found}")
        self._types = {key: _type(found) for key, found in kinds.items()}
        self.schema = pa.schema(
            [(printable(key), kind or pa.string()) for key, kind in self._types.items()]
        )

    def chunks(self) -> Iterator[Chunk]:
        for block in self._lines():
            for part in batched(block, CHUNK_CELLS // len(self._types), strict=False):
                lines = list(part)
                records, errors = self._parse(lines)
                for row in errors:
                    lines[row] = "{}"
                arrays = [
                    _column(key, [record.get(key) for record in records], kind, errors)
                    for key, kind in self._types.items()
                ]
                table = pa.record_batch(arrays, self.schema)
                yield Chunk(table, self._rows, errors, pa.array(lines, pa.string()))

    def _lines(self) -> Iterator[list[str]]:
        for block, _ in blocks(self._path, self._encoding):
            yield list(filter(None, map(str.strip, block.replace("\r", "\n").split("\n"))))

    def _parse(self, lines: list[str]) -> tuple[list[Record], dict[int, str]]:
        """A record for each line. A bad line's is empty, and its error keeps the line's text."""
        records: list[Record] = []
        errors = {}
        for line in lines:
            try:
                if not line.isascii() and undecoded(line):
                    raise UnicodeError
                record, end = _decode(line)
                if type(record) is dict and end == len(line):
                    records.append(record)
                    continue
                fault = "the line is not one JSON object"
            except UnicodeError:
                fault = UNDECODABLE.format(self._encoding)
            except (ValueError, RecursionError) as error:
                fault = f"the line is not JSON ({getattr(error, 'msg', error)})"
            errors[len(records)] = f"{fault}: {printable(line)}"
            records.append({})
        return records, errors


def _kinds(values: list[Any], depth: int = 0) -> Kinds:
    types = set(map(type, values)) - {type(None)}
    kinds = {(depth, kind.__name__) for kind in types}
    if int in types:
        largest = max(abs(value) for value in values if type(value) is int)
        if largest > 2**53:  # More than a float holds exactly.
            kinds.add((depth, "long" if largest < 2**63 else "huge"))
    if list in types and depth < DEEPEST_LIST:
        items = chain.from_iterable(value for value in values if type(value) is list)
        kinds |= _kinds(list(items), depth + 1)
    return kinds


def _type(kinds: Kinds, depth: int = 0) -> pa.DataType | None:
    """The type that holds all these kinds exactly. Without one, values are kept as JSON text."""
    here = frozenset(name for level, name in kinds if level == depth)
    if here == {"list"} and depth < DEEPEST_LIST:
        item = _type(kinds, depth + 1)
        return None if item is None else pa.list_(item)
    return _TYPES.get(here)


def _column(
    key: str, values: list[Any], kind: pa.DataType | None, errors: dict[int, str]
) -> pa.Array:
    def convert(values: list[Any]) -> pa.Array:
        if kind is not None:
            return pa.array(values, kind)
        return pa.array(map(_as_text, values), pa.string())

    try:
        return convert(values)
    except UnicodeError, RecursionError:
        for row, value in enumerate(values):
            try:
                convert([value])
            except (UnicodeError, RecursionError) as error:
                values[row], errors[row] = None, f"the value of {key!r} can't be stored: {error}"
        return convert(values)


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
