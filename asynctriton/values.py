"""Turns what users pass into an array of a model's type, exactly or not at all."""

import math
from collections.abc import Buffer
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidArgumentError, UnavailableError, shorten
from .spec import STRING_KINDS

_PLAIN = (list, tuple, range, str, int, float, np.generic)
_MAX_RANK = 64


def to_array(value: Any, dtype: np.dtype[Any], label: str) -> NDArray[Any]:
    """Arrays must have the type already. Lists and scalars take it, if their values fit."""
    wants_strings = dtype.kind == "O"
    try:
        if wants_strings and isinstance(value, bytes | bytearray):
            return np.array(bytes(value), dtype)
        if not isinstance(value, _PLAIN):
            return _with_type(_borrow(value), dtype)
        _check_depth(value)
        return np.array(value, dtype) if wants_strings else _fit(value, dtype)
    except MemoryError as error:
        raise UnavailableError(f"{label}: out of host memory: {error}") from None
    except Exception as error:
        raise InvalidArgumentError(f"{label}: {error}") from None


def _borrow(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise ValueError("a mask can't be sent; call filled() first")
        return np.asarray(value)
    if isinstance(value, Buffer):
        return np.asarray(memoryview(value))
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value.detach() if hasattr(value, "requires_grad") else value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    raise TypeError(f"expected an array, a list or a scalar, got {type(value).__name__}")


def _with_type(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "O":
        if array.dtype.kind not in STRING_KINDS:
            raise TypeError(f"expected strings, got an array of {array.dtype}")
    elif not np.can_cast(array.dtype, dtype, "equiv"):
        raise TypeError(f"expected {dtype}, got an array of {array.dtype}; cast it with astype()")
    return array.astype(dtype, copy=False)


def _check_depth(value: Any) -> None:
    # numpy takes exponential time over a list that contains itself twice.
    for _ in range(_MAX_RANK + 1):
        if not isinstance(value, list | tuple) or not value:
            return
        value = value[0]
    raise ValueError(f"lists are nested more than {_MAX_RANK} deep")


def _fit(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Floats may round, as they do when they are written down. Nothing else may change."""
    given = np.asarray(value)
    if given.dtype == dtype and dtype.kind != "f":
        return given
    if given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
        if given.size == 0 or _is_plainly_exact(given, array):
            return array
    # numpy's guess at a common type may itself have changed a value, so look at each original.
    items = np.array(value, object)
    fitted = [_fit_one(item, dtype) for item in items.flat]
    return np.array(fitted, dtype).reshape(items.shape)


def _is_plainly_exact(given: NDArray[Any], array: NDArray[Any]) -> bool:
    largest = max(-float(given.min()), float(given.max()))
    if array.dtype.kind in "biu":
        return (given.dtype.kind != "f" or largest < 2**53) and bool((array == given).all())
    # Below this, every integer has a float of its own.
    return bool(largest <= {2: 2**8, 4: 2**24, 8: 2**53 - 1}[array.dtype.itemsize])


def _fit_one(item: Any, dtype: np.dtype[Any]) -> Any:
    number = item.item() if isinstance(item, np.generic | np.ndarray) else item
    if not isinstance(number, int | float):
        raise TypeError(f"expected numbers of {dtype}, got {shorten(item)}")
    try:
        with np.errstate(all="ignore"):
            fitted = dtype.type(number).item()
    except OverflowError, ValueError, TypeError:
        pass
    else:
        may_round = isinstance(fitted, float) and isinstance(number, float)
        if fitted == number or (may_round and math.isinf(fitted) == math.isinf(number)):
            return fitted
    too_long = isinstance(number, int) and number.bit_length() > 128
    raise ValueError(f"{'an integer' if too_long else number} does not fit {dtype} exactly")
