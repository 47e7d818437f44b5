"""Tensors to and from the JSON and binary forms of KServe v2."""

import functools
import itertools
import math
import re
import struct
from collections.abc import Buffer, Iterator
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from asynctriton import Spec
from asynctriton.errors import shorten

from .errors import HttpError
from .json import NonFinite, numbers, read_part

type Array = NDArray[Any]

_LENGTH = struct.Struct("<I")
_PIECE = 1 << 16
_NAME = re.compile("BOOL|BYTES|BF16|FP(16|32|64)|U?INT(8|16|32|64)")
_OPENING = re.compile(rb"[\[\s]*")


class Datatype:
    """One of Triton's types."""

    def __init__(self, name: str) -> None:
        kind = Spec(name).dtype
        self.name = name
        self.is_bytes = kind is bytes
        self.dtype: np.dtype[Any] = np.dtype(object if self.is_bytes else kind)
        self.least_size = _LENGTH.size if self.is_bytes else self.dtype.itemsize
        self._flat = msgspec.json.Decoder(list[_element(self.dtype)])  # type: ignore[misc]

    def from_json(self, data: bytes, count: int | None, label: str) -> Array:
        """The elements of a JSON array, flat or nested. There must be `count`, if it is given."""
        if self.is_bytes:
            strings = _strings_from_json(data, label)
            _check_count(len(strings), count, label)
            return np.array(strings, object)
        if not data.startswith(b"["):
            raise HttpError(400, f"{label}: expected its data to be an array")
        flat = data[1:-1].strip()
        if b"[" in flat:
            flat = flat.translate(None, b"[] \t\r\n")
        _check_count(flat.count(b",") + bool(flat), count, label)
        if len(flat) < _PIECE:
            array = self._numbers(flat, label)
        else:
            # A Python number takes many times the room of its text, so few exist at a time.
            array = np.concatenate([self._numbers(piece, label) for piece in _pieces(flat)])
        _check_count(len(array), count, label)
        return array

    def _numbers(self, flat: bytes, label: str) -> Array:
        values = read_part(self._flat, b"[%b]" % flat, label)
        if self.name == "BF16":
            return np.fromiter(values, np.float64, len(values)).astype(self.dtype)
        try:
            return np.fromiter(values, self.dtype, len(values))
        except OverflowError:
            raise HttpError(400, f"{label} holds a number that does not fit {self.name}") from None

    def from_binary(self, data: memoryview, count: int, label: str) -> Array:
        if self.is_bytes:
            return _strings_from_binary(data, count, label)
        if len(data) != count * self.least_size:
            raise HttpError(
                400,
                f"{label}: its shape needs {count * self.least_size} bytes of {self.name}, "
                f"got {len(data)}",
            )
        array = np.frombuffer(data, self.dtype)
        # C code may assume that a bool is 0 or 1.
        return array.view(np.uint8) != 0 if self.name == "BOOL" else array


@functools.cache
def datatype_named(name: str) -> Datatype:
    if _NAME.fullmatch(name):
        return Datatype(name)
    raise HttpError(400, f"datatype {shorten(name)} is not one of Triton's, such as FP32 or BYTES")


@functools.cache
def datatype_for(dtype: np.dtype[Any] | type[str] | type[bytes]) -> Datatype:
    return datatype_named(Spec(dtype).triton_type)


def _element(dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "bO":
        return bool if dtype.kind == "b" else str
    if dtype.kind in "iu":
        return int
    if dtype == np.float64:
        return float | NonFinite
    # Anything nearer to zero than this rounds to a finite number.
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    bound = float(limits.max) + math.ldexp(float(limits.eps), limits.maxexp - 2)
    return Annotated[float, msgspec.Meta(gt=-bound, lt=bound)] | NonFinite


def _check_count(given: int, count: int | None, label: str) -> None:
    if given != count and count is not None:
        raise HttpError(400, f"{label}: its shape has {count} elements, and its data has {given}")


def _pieces(flat: bytes) -> Iterator[bytes]:
    start = 0
    while (end := flat.find(b",", start + _PIECE, -1)) != -1:
        yield flat[start:end]
        start = end + 1
    yield flat[start:]


@functools.cache
def _nested_strings(depth: int) -> msgspec.json.Decoder[Any]:
    kind: Any = str
    for _ in range(depth - 1):
        kind = Annotated[list[kind], msgspec.Meta(min_length=1)]
    return msgspec.json.Decoder(list[kind])


def _strings_from_json(data: bytes, label: str) -> list[str]:
    opening = _OPENING.match(data)
    depth = opening[0].count(b"[") if opening else 1
    strings: list[Any] = read_part(_nested_strings(depth), data, label)
    for _ in range(depth - 1):
        strings = list(itertools.chain.from_iterable(strings))
    return strings


def _strings_from_binary(view: memoryview, count: int, label: str) -> Array:
    data, strings, end = bytes(view), [], 0
    try:
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end])
    except struct.error:
        end = -1
    if end != len(data):
        raise HttpError(
            400, f"{label}: its {len(data)} bytes are not {count} strings, each after its length"
        )
    return np.array(strings, object)


def to_binary(array: Array) -> Buffer:
    if array.dtype.kind == "O":
        return b"".join([part for each in array.flat for part in (_LENGTH.pack(len(each)), each)])
    return array.ravel().view(np.uint8).data


def to_json(array: Array, name: str) -> object:
    """The elements of an array of one axis, or the element of an array of none."""
    if array.dtype.kind != "O":
        return numbers(array)
    try:
        return list(map(bytes.decode, array.tolist())) if array.ndim else array.item().decode()
    except UnicodeDecodeError:
        raise HttpError(
            400, f"output {name!r} is not UTF-8, so JSON can't carry it: ask for binary_data"
        ) from None


def shape_for(count: int, spec: Spec, has_rows: bool, label: str) -> list[int]:
    """The shape of elements that came without one. The last axis of any length takes the rest."""
    declared = [-1] * has_rows + list(spec.shape or (1,))
    shape = [abs(length) for length in declared]
    if -1 in declared:
        last = max(axis for axis, length in enumerate(declared) if length == -1)
        shape[last] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise HttpError(400, f"{label}: {count} elements don't fill its shape {declared}")
    return shape
