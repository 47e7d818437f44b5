"""Between numpy and Arrow.

Values go by their buffers where they can: `pa.array`, `pa.scalar` and `to_numpy` import pandas
wherever it is installed, which takes longer than scoring a million rows.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from asynctriton import Spec

type Array = npt.NDArray[Any]
type Rows = npt.NDArray[np.intp]


def is_text(spec: Spec) -> bool:
    return spec.dtype is str or spec.dtype is bytes


def is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: pa.DataType) -> bool:
    variable = (pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in variable or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def plain(column: pa.Array) -> pa.Array:
    """The same values, without a dictionary or another encoding."""
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary_decode())
    if column.type == pa.string_view():
        return column.cast(pa.large_string())
    return column


def literal(text: str | bytes) -> pa.Scalar:
    data = text.encode() if isinstance(text, str) else text
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), 1, buffers)[0]


def to_numpy(column: pa.Array) -> Array:
    """A column of numbers or booleans, with no nulls."""
    if pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8())).view(bool)
    return np.from_dlpack(column)


def list_lengths(column: pa.Array) -> Array:
    """A null list has length 0."""
    lengths = column.value_lengths()
    return to_numpy(lengths.fill_null(0) if lengths.null_count else lengths)


def to_arrow(values: Array) -> pa.Array:
    """An array of numbers, booleans or text, with a list for each axis after the first."""
    if values.ndim > 1:
        rows, width, *rest = values.shape
        items = to_arrow(values.reshape(rows * width, *rest))
        return pa.ListArray.from_arrays(
            to_arrow(np.arange(rows + 1, dtype=np.int32) * width), items
        )
    if values.dtype.kind in "OSTU":
        return pa.array(values.tolist())
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    if values.dtype.kind not in "iu" and values.itemsize < 4:
        values = values.astype(np.float32)  # Few readers of tables know the 16-bit floats.
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])
