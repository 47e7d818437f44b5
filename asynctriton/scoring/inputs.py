"""Columns to a model's inputs, with the rows that can't be converted set apart."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from asynctriton import Spec
from asynctriton.errors import InvalidArgumentError, shorten
from asynctriton.scoring import numbers
from asynctriton.scoring.arrays import (
    Array,
    Rows,
    is_binary,
    is_list,
    is_string,
    is_text,
    list_lengths,
    plain,
    to_arrow,
    to_numpy,
)

FAN_OUT = 16


@dataclass(frozen=True)
class Batch:
    """Rows whose inputs have equal shapes. Each array has one entry for each of `rows`."""

    rows: Rows
    arrays: dict[str, Array]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | Rows) -> Batch:
        return Batch(self.rows[which], {name: array[which] for name, array in self.arrays.items()})

    def split(self, size: int) -> Iterator[Batch]:
        return (self[start : start + size] for start in range(0, len(self), size))


class _Empty(ValueError):
    pass


@dataclass(frozen=True)
class Feed:
    """One input of the model, and the columns that it reads."""

    name: str
    spec: Spec
    columns: Sequence[int]
    decimal: str | None

    def check(self, schema: pa.Schema) -> None:
        """Refuses a type of column in which no row could be right."""
        for column in map(schema.field, self.columns):
            kind = getattr(column.type, "storage_type", column.type)
            while hasattr(kind, "value_type"):
                kind = kind.value_type
            is_bytes = is_binary(kind) and is_text(self.spec)
            if not (is_string(kind) or _is_number(kind) or is_bytes or kind == pa.null()):
                raise InvalidArgumentError(
                    f"the column {column.name!r} holds {column.type}, "
                    f"which the input {self.name!r} can't take"
                )

    def read(self, table: pa.RecordBatch, errors: dict[int, str]) -> list[Batch]:
        """A batch for each shape. Rows that leave an optional input out get one with no array."""
        cells = table.select(self.columns)
        by_shape: dict[tuple[int, ...] | None, list[Batch]] = defaultdict(list)
        # Whole columns convert fast. Where that fails, ever smaller parts find the rows at fault.
        parts = list(_similar_rows(cells))
        while parts:
            rows, part = parts.pop()
            try:
                values = self._convert(part)
            except ValueError as error:
                if len(rows) > 1:
                    size = math.ceil(len(rows) / FAN_OUT)
                    starts = reversed(range(0, len(rows), size))
                    parts += [(rows[at : at + size], part[at : at + size]) for at in starts]
                elif isinstance(error, _Empty) and self.spec.optional and len(self.columns) == 1:
                    by_shape[None].append(Batch(rows, {}))
                else:
                    errors.setdefault(int(rows[0]), str(error))
            else:
                by_shape[values.shape[1:]].append(Batch(rows, {self.name: values}))
        return [_joined(batches) for batches in by_shape.values()]

    def _convert(self, cells: pa.RecordBatch) -> Array:
        arrays = []
        for name, column in zip(cells.schema.names, cells.columns, strict=True):
            try:
                arrays.append(self._dense(column, self.decimal))
            except _Empty:
                raise _Empty(f"column {name!r} is empty") from None
            except ValueError as error:
                value = shorten(column[0].as_py()) if len(column) == 1 else "a value"
                raise ValueError(f"column {name!r}: {value} {error}") from None
        if len(arrays) > 1:
            return self._shaped(np.concatenate([a.reshape(len(a), -1) for a in arrays], axis=1))
        return self._shaped(arrays[0])

    def _dense(self, column: pa.Array, decimal: str | None) -> Array:
        column = plain(column)
        if column.null_count:
            raise _Empty
        if isinstance(column, pa.ExtensionArray):
            values = self._dense(column.storage, decimal)
            shape = getattr(column.type, "shape", None)  # Of Arrow's and Ray's tensor columns.
            return values.reshape(len(column), *shape) if shape else values
        if is_list(column.type):
            lengths = list_lengths(column)
            if (lengths != lengths[:1]).any():
                raise ValueError("has lists of unequal lengths")
            try:
                items = self._dense(column.flatten(), ".")
            except _Empty:
                raise ValueError("has an empty item") from None
            return items.reshape(len(column), lengths.max(initial=0), *items.shape[1:])
        if is_text(self.spec):
            if not (is_string(column.type) or is_binary(column.type)):
                column = column.cast(pa.string())
            return np.array(column.to_pylist(), object)
        dtype = np.dtype(self.spec.dtype)
        if not len(column):
            return np.empty(0, dtype)
        if is_string(column.type) or pa.types.is_decimal(column.type):
            return self._parsed(column.cast(pa.large_string()), dtype, decimal)
        return numbers.narrow(to_numpy(column), dtype)

    def _parsed(self, column: pa.Array, dtype: np.dtype, decimal: str | None) -> Array:
        import pyarrow.compute as pc  # Slow to import, and a table of numbers never gets here.

        cells = pc.utf8_trim_whitespace(column)
        if not (first := cells[0].as_py()):
            raise _Empty
        if not first.startswith("["):
            return numbers.parse(cells, dtype, decimal)
        try:
            items = np.array(list(map(_parse_list, cells.to_pylist())), object)
            if set(map(type, flat := items.ravel().tolist())) - {str, bool}:
                raise ValueError
        except ValueError, RecursionError:
            raise ValueError("is not a JSON list of numbers in a regular shape") from None
        if not flat:
            return np.empty(items.shape, dtype)
        return numbers.parse(pa.array(map(str, flat), pa.string()), dtype, ".").reshape(items.shape)

    def _shaped(self, values: Array) -> Array:
        """Gives each row the input's shape, where that only adds axes or folds a flat list."""
        wanted, found = tuple(self.spec.shape), values.shape[1:]
        if -1 not in wanted and len(found) <= 1 and math.prod(found) == math.prod(wanted):
            return values.reshape(len(values), *wanted)
        padded = (1,) * (len(wanted) - len(found)) + found
        if len(padded) == len(wanted) and all(
            size in (-1, given) for size, given in zip(wanted, padded, strict=True)
        ):
            return values.reshape(len(values), *padded)
        raise ValueError(f"input {self.name!r} takes shape {wanted}, and this row has {found}")


def batches(table: pa.RecordBatch, feeds: Sequence[Feed], errors: dict[int, str]) -> list[Batch]:
    """The good rows, grouped so that all inputs have one shape. The others go into `errors`."""
    by_feed = [feed.read(table, errors) for feed in feeds]
    if not errors and all(len(groups) == 1 for groups in by_feed):
        arrays = {name: array for [group] in by_feed for name, array in group.arrays.items()}
        return [Batch(np.arange(table.num_rows), arrays)]

    # For each input and row: which group the row is in, and where in that group.
    labels, places = np.zeros((2, len(feeds), table.num_rows), np.intp)
    for feed, groups in enumerate(by_feed):
        for label, group in enumerate(groups):
            labels[feed, group.rows], places[feed, group.rows] = label, np.arange(len(group))
    good = np.delete(np.arange(table.num_rows), list(errors))
    result = []
    for rows in _equal_runs(good, labels[:, good]):
        arrays = {}
        for feed, groups in enumerate(by_feed):
            arrays |= groups[labels[feed, rows[0]]][places[feed, rows]].arrays
        result.append(Batch(rows, arrays))
    return result


def _similar_rows(cells: pa.RecordBatch) -> Iterator[tuple[Rows, pa.RecordBatch]]:
    """Rows by the length of their lists, since lists of unequal lengths never convert together."""
    rows, column = np.arange(cells.num_rows), cells.column(0)
    runs = [rows] if len(rows) else []
    if is_list(column.type):
        runs = _equal_runs(rows, [list_lengths(column)])
    for run in runs:
        yield run, cells if len(runs) == 1 else cells.take(to_arrow(run))


def _equal_runs(rows: Rows, keys: Array | list[Array]) -> list[Rows]:
    """`rows`, divided into those whose keys are all equal, each in order."""
    order = np.lexsort(keys)
    edges = np.flatnonzero(np.diff(np.asarray(keys)[:, order]).any(axis=0)) + 1
    return np.split(rows[order], edges) if len(rows) else []


def _joined(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    rows = np.concatenate([part.rows for part in parts])
    arrays = {name: np.concatenate([p.arrays[name] for p in parts]) for name in parts[0].arrays}
    return Batch(rows, arrays)[np.argsort(rows, kind="stable")]


def _is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests)


# Numbers stay text here, so that they are read as exactly as any other cell.
_parse_list = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
