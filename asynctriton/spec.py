"""Tensor types, as numpy and as Triton name them."""

import importlib
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .errors import InvalidArgumentError, shorten

# Triton's name for each type and numpy's, in the order of Triton's codes, which start at 1.
_TYPES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    "BYTES": "object",
    "BF16": "bfloat16",
}
_TRITON_NAMES = ("", *_TYPES)
_CODES = {name: code for code, name in enumerate(_TYPES.values(), start=1)}
STRING_KINDS = "OSUT"


def dtype_of(datatype: int) -> np.dtype[Any]:
    """The numpy type for one of Triton's codes."""
    name = _TYPES[_TRITON_NAMES[datatype]]
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # Teaches numpy the name. Slow, and seldom needed.
    return np.dtype(name)


def datatype_of(dtype: DTypeLike) -> int:
    """Triton's code for a numpy type, or for a name such as "float32" or "FP32"."""
    if isinstance(dtype, str) and dtype in _TYPES:
        return _TRITON_NAMES.index(dtype)
    if isinstance(dtype, str) and dtype in _CODES:
        return _CODES[dtype]
    try:
        if dtype is not None:
            known = np.dtype(dtype)
            return _CODES["object" if known.kind in STRING_KINDS else known.name]
    except KeyError, TypeError:
        pass
    raise InvalidArgumentError(
        f"Triton has no type {shorten(dtype)}: expected str, bytes or one of {', '.join(_CODES)}"
    )


@dataclass(frozen=True, init=False, repr=False, slots=True)
class Spec:
    """The type and shape of an input or output.

    The shape leaves out the batch axis, and has -1 where any length will do. Shape `()` is one
    value per row. A model gets `str` for a dtype of `str`, and `bytes` for one of `bytes`.
    """

    dtype: np.dtype[Any] | type[str] | type[bytes]
    shape: tuple[int, ...]
    optional: bool

    def __init__(self, dtype: DTypeLike, shape: Iterable[int] = (), optional: bool = False) -> None:
        kind: object = dtype_of(datatype_of(dtype))
        if kind == np.dtype(object):
            kind = str if dtype is str or dtype == "str" else bytes
        try:
            lengths = tuple(map(operator.index, shape))
        except TypeError:
            lengths = None
        if lengths is None or not all(-1 <= length < 2**63 and length for length in lengths):
            raise InvalidArgumentError(
                f"expected a shape such as (3, -1), of positive lengths or -1, got {shorten(shape)}"
            )
        object.__setattr__(self, "dtype", kind)
        object.__setattr__(self, "shape", lengths)
        object.__setattr__(self, "optional", optional)

    @classmethod
    def from_config(cls, tensor: dict[str, Any], *, reshaped: bool = False) -> Self:
        """Reads an input or output of Triton's config. A backend sees it `reshaped`."""
        name = tensor["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES")
        dims = tensor["reshape"]["shape"] if reshaped and "reshape" in tensor else tensor["dims"]
        return cls(name, map(int, dims), tensor.get("optional", False))

    def to_config(self, name: str) -> dict[str, Any]:
        data_type = "TYPE_" + self.triton_type.replace("BYTES", "STRING")
        return {"name": name, "data_type": data_type, "dims": list(self.shape or (1,))}

    @property
    def datatype(self) -> int:
        return datatype_of(self.dtype)

    @property
    def triton_type(self) -> str:
        """The type's name in Triton's protocols, such as "FP32" or "BYTES"."""
        return _TRITON_NAMES[self.datatype]

    def __repr__(self) -> str:
        dtype = self.dtype.__name__ if isinstance(self.dtype, type) else repr(self.dtype.name)
        return f"Spec({dtype}, {self.shape}{', optional=True' * self.optional})"
