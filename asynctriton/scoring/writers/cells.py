"""Columns as the text of CSV cells and JSON values, a whole column at a time."""

import base64
from json.encoder import encode_basestring
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asynctriton.scoring.arrays import (
    is_binary,
    is_list,
    is_string,
    list_lengths,
    literal,
    plain,
    to_arrow,
)

# Spreadsheets run a cell that starts with one of these, in either width, even after blanks.
_FORMULA = r"^(?:[\t\r\n]|[\s\p{Z}\x00]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}


def joined(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Row by row. A null part makes the row null."""
    values = [literal(part) if isinstance(part, str) else part for part in (*parts, separator)]
    return pc.binary_join_element_wise(*values)


def as_bytes(texts: pa.Array) -> pa.Buffer:
    """All the texts, end to end."""
    whole = pa.ListArray.from_arrays(to_arrow(np.array([0, len(texts)], np.int32)), texts)
    return pc.binary_join(whole, literal(""))[0].as_buffer()


def csv_cells(column: pa.Array, delimiter: str) -> pa.Array:
    """Quoted only where they must be."""
    cells = _text(column).fill_null(literal(""))
    if not pa.types.is_primitive(column.type):
        data = as_bytes(cells).to_pybytes()
        if any(special in data for special in f'"\r\n{delimiter}'.encode()):
            special = pc.match_substring_regex(cells, f'["\r\n{delimiter}]')
            return pc.if_else(special, _quoted(cells), cells)
    return cells


def inert_csv_cells(column: pa.Array, delimiter: str) -> pa.Array:
    """Like `csv_cells`, but no spreadsheet takes the text for a formula, whatever it splits at."""
    if not (is_string(column.type) or is_binary(column.type)) or column.null_count == len(column):
        return csv_cells(column, delimiter)
    cells = _text(column)
    cells = pc.if_else(pc.match_substring_regex(cells, _FORMULA), joined("'", cells), cells)
    return _quoted(cells).fill_null(literal(""))


def json_values(column: pa.Array) -> pa.Array:
    return _json(column).fill_null(literal("null"))


def json_members(table: pa.RecordBatch | pa.Table) -> pa.Array:
    """Each row as the inside of a JSON object."""
    parts: list[pa.Array | str] = []
    for name, column in zip(table.schema.names, table.columns, strict=True):
        parts += [f"{',' * bool(parts)}{encode_basestring(name)}:", json_values(column)]
    return joined(*parts)


def _json(column: pa.Array) -> pa.Array:
    column = _storage(column)
    kind = column.type
    if pa.types.is_map(kind):
        return _json(column.view(pa.list_(kind.field(0))))
    if is_list(kind):
        lengths = list_lengths(column)
        offsets = to_arrow(np.cumulative_sum(lengths, dtype=np.int32, include_initial=True))
        items = json_values(column.flatten())
        lists = pa.ListArray.from_arrays(offsets, items, mask=column.is_null())
        return joined("[", pc.binary_join(lists, literal(",")), "]")
    if pa.types.is_struct(kind):
        members = json_members(pa.record_batch(column.flatten(), [field.name for field in kind]))
        return pc.if_else(column.is_valid(), joined("{", members, "}"), None)
    texts = _text(column)
    if pa.types.is_floating(kind):
        if pc.is_finite(column.cast(pa.float64())).false_count:  # JSON has no such numbers.
            return pa.array(
                [_NOT_FINITE.get(text, text) for text in texts.to_pylist()], pa.string()
            )
        return texts
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind):
        return texts
    if texts.null_count == len(texts):
        return texts
    values = [None if text is None else encode_basestring(text) for text in texts.to_pylist()]
    return pa.array(values, pa.string())


def _text(column: pa.Array) -> pa.Array:
    column = _storage(column)
    kind = column.type
    if pa.types.is_nested(kind):
        return _json(column)
    if is_binary(kind) or kind == pa.uuid():
        return pa.array(map(_printed, column.to_pylist()), pa.string())
    if pa.types.is_duration(kind):
        return joined(column.cast(pa.string()), kind.unit)
    texts = column.cast(pa.string())
    if pa.types.is_floating(kind):
        # Arrow writes 2.0 as 2, which a reader would take for an integer.
        whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        if whole.true_count:
            return pc.if_else(whole, joined(texts, ".0"), texts)
    return texts


def _storage(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray) and column.type != pa.uuid():
        return _storage(column.storage)
    return plain(column)


def _printed(value: Any) -> str | None:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if value is None else str(value)


def _quoted(cells: pa.Array) -> pa.Array:
    return joined('"', pc.replace_substring(cells, '"', '""'), '"')
