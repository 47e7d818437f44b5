"""Text to numbers, and numbers to a model's dtype. A misfit raises `ValueError`."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from asynctriton.errors import InvalidArgumentError
from asynctriton.scoring.arrays import Array, to_numpy

# 1.234 is about one in London and over a thousand in Berlin.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WHOLE = r"^[+-]?(\d{1,20}(\.0{0,15})?|\d(\.\d{0,18})?[eE]\+?[01]?\d)$"
_COMMA_HINT = ". Remove thousands marks, or for decimal commas pass --decimal ,"
_SAMPLED_CELLS = 2000


def decimal_mark(columns: Iterable[pa.Array], default: str | None) -> str | None:
    """The mark that most of the first cells show beyond doubt, or else the default."""
    votes = {".": 0, ",": 0}
    doubtful = None
    for column in columns:
        for cell in map(str.strip, column[:_SAMPLED_CELLS].drop_null().to_pylist()):
            if re.match(_AMBIGUOUS, cell):
                doubtful = cell
            elif number := re.fullmatch(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?", cell):
                votes[number[1]] += 1
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if doubtful and default is None:
        raise InvalidArgumentError(_doubt(doubtful))
    return default


def parse(cells: pa.Array, dtype: np.dtype, decimal: str | None) -> Array:
    """Cells of trimmed text. With no `decimal`, either mark is read where it is beyond doubt."""
    import pyarrow.compute as pc  # Slow to import, and a table of numbers never gets here.

    def any_match(pattern: str) -> bool:
        return bool(pc.match_substring_regex(cells, pattern).true_count)

    first = cells[0].as_py()
    if decimal is None and any_match(_AMBIGUOUS):
        raise ValueError(_doubt(first))
    if decimal == "," and any_match(r"\."):
        raise ValueError("has a point, but the decimal mark is a comma (see --decimal)")
    if decimal != ".":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        if dtype.kind == "b":
            return to_numpy(cells.cast(pa.bool_()))
        if dtype.kind in "iu":
            # By way of decimals, since a float would round and Arrow's integers take "0xFF" as -1.
            if pc.match_substring_regex(cells, _WHOLE).false_count:
                raise ValueError(f"is not a whole number that fits {dtype}")
            return to_numpy(cells.cast(pa.decimal128(38)).cast(pa.from_numpy_dtype(dtype)))
        values = to_numpy(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        kinds = {"b": "true or false"} | dict.fromkeys("iu", f"a whole number that fits {dtype}")
        hint = _COMMA_HINT if re.fullmatch(r"[+-]?\d*,\d+", first) else ""
        raise ValueError(f"is not {kinds.get(dtype.kind, 'a number')}{hint}") from None
    infinite = np.count_nonzero(np.isinf(values))
    if infinite and infinite > pc.match_substring(cells, "inf", ignore_case=True).true_count:
        raise ValueError(f"does not fit {dtype}")
    return narrow(values, dtype)


def narrow(values: Array, dtype: np.dtype) -> Array:
    """Floats round to the nearest that `dtype` has. Anything else must fit exactly."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    changed = result != values if dtype.kind in "biu" else np.isinf(result) & np.isfinite(values)
    if changed.any():
        raise ValueError(f"does not fit {dtype}")
    return result


def _doubt(cell: str) -> str:
    return (
        f"the mark in {cell} may be a decimal or a thousands mark: pass --decimal . or --decimal ,"
    )
