"""A model's outputs, which arrive in pieces and in any order, to columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from asynctriton import Spec
from asynctriton.scoring.arrays import Array, Rows, is_text, to_arrow


def column_type(spec: Spec) -> pa.DataType:
    if is_text(spec):
        kind = pa.string() if spec.dtype is str else pa.binary()
    else:
        kind = to_arrow(np.empty(0, spec.dtype)).type
    for _ in _axes(spec):
        kind = pa.list_(kind)
    return kind


def output_columns(
    specs: Mapping[str, Spec],
    pieces: Sequence[tuple[Rows, Mapping[str, Array]]],
    errors: dict[int, str],
    count: int,
) -> list[pa.Array]:
    """A column of `count` rows for each output, and then the errors. Failed rows are null."""
    columns = [
        _column(
            name,
            spec,
            [(rows, arrays[name]) for rows, arrays in pieces if name in arrays],
            errors,
            count,
        )
        for name, spec in specs.items()
    ]
    if not errors:
        return [*columns, pa.nulls(count, pa.string())]
    reasons = pa.array([_storable(reason) for reason in errors.values()], pa.string())
    return [*columns, _placed(reasons, np.fromiter(errors, np.intp), count)]


def _column(
    name: str, spec: Spec, pieces: list[tuple[Rows, Array]], errors: dict[int, str], count: int
) -> pa.Array:
    kind = column_type(spec)
    by_shape = defaultdict(list)
    for rows, values in pieces:
        by_shape[values.shape[1:]].append((rows, values))
    all_rows, arrays = [], []
    for group in by_shape.values():
        rows, values = (np.concatenate(parts) for parts in zip(*group, strict=True))
        if not _axes(spec):
            values = values.reshape(len(rows))
        if spec.dtype is str:
            rows, values = _decodable(name, rows, values, errors)
        all_rows.append(rows)
        array = to_arrow(values)
        arrays.append(array if array.type == kind else array.cast(kind))
    if not arrays:
        return pa.nulls(count, kind)
    return _placed(pa.concat_arrays(arrays), np.concatenate(all_rows), count)


def _decodable(name: str, rows: Rows, values: Array, errors: dict[int, str]) -> tuple[Rows, Array]:
    good = np.ones(len(rows), bool)
    for index, item in enumerate(values.flat):
        try:
            item.decode()
        except UnicodeDecodeError:
            at = index // (values.size // len(rows))
            good[at] = False
            errors[int(rows[at])] = (
                f"output {name!r} is not UTF-8 text (see --binary): {item[:80]!r}"
            )
    return rows[good], values[good]


def _placed(values: pa.Array, rows: Rows, count: int) -> pa.Array:
    """A column with each value at its row, and nulls elsewhere."""
    if len(rows) == count and (rows[:-1] < rows[1:]).all():
        return values
    sources = np.full(count, len(rows))
    sources[rows] = np.arange(len(rows))
    return pa.concat_arrays([values, pa.nulls(1, values.type)]).take(to_arrow(sources))


def _axes(spec: Spec) -> tuple[int, ...]:
    """Shape (1,) is how Triton says "one value", so it makes no list."""
    return () if tuple(spec.shape) == (1,) else tuple(spec.shape)


def _storable(reason: str) -> str:
    return reason.encode(errors="backslashreplace").decode()
