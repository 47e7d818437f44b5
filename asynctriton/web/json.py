"""JSON as Triton reads and writes it, NaN and Infinity included, within a limit of nesting.

msgspec reads, since it checks types as it goes and builds nothing that was not asked for. orjson
writes, since it takes arrays as they are.
"""

import json
import re
from collections.abc import Buffer
from typing import Any, Literal

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from .errors import HttpError

MAX_DEPTH = 64

_UP_TO_NON_FINITE = re.compile(
    rb"""
    ( (?: [^"NI-]++ | "(?:[^"\\]++|\\.)*+"? | (?!NaN|-?Infinity). )*+ )
    ( NaN | -?Infinity )?
    """,
    re.DOTALL | re.VERBOSE,
)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")


class NonFinite(msgspec.Struct, gc=False):
    """Stands for a bare NaN or Infinity, so that only a type which allows one accepts it."""

    text: Literal["NaN", "Infinity", "-Infinity"] = msgspec.field(name="~")

    def __float__(self) -> float:
        return float(self.text)


def read_body[T](decoder: msgspec.json.Decoder[T], body: bytes) -> T:
    _check_depth(body)
    try:
        try:
            return decoder.decode(body)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError):
                raise
            return decoder.decode(_with_stand_ins(body))
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        culprit = field[1] or field[2] if field else None
        raise HttpError(400, f"the request is invalid: {error}", field=culprit) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None


def read_part[T](decoder: msgspec.json.Decoder[T], part: Buffer, what: str) -> T:
    """Decodes a value that `read_body` left raw."""
    try:
        return decoder.decode(part)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(400, f"{what} is invalid: {error}") from None


def _with_stand_ins(body: bytes) -> Buffer:
    changed = bytearray()
    for match in _UP_TO_NON_FINITE.finditer(body):
        changed += match[1]
        if match[2]:
            changed += b'{"~":"%b"}' % match[2]
    return changed


def _check_depth(body: bytes) -> None:
    if len(body.translate(None, _NOT_STRUCTURE)) <= MAX_DEPTH:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    steps = np.frombuffer(marks.translate(_STEPS), np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    # The depth passes the limit long before an int8 wraps round.
    if np.cumsum(steps * ~in_string, dtype=np.int8).max(initial=0) > MAX_DEPTH:
        raise HttpError(400, f"the JSON is nested more than {MAX_DEPTH} deep")


def dumps(value: object) -> bytes:
    return orjson.dumps(value, _plain, orjson.OPT_SERIALIZE_NUMPY)


def numbers(array: NDArray[Any]) -> orjson.Fragment:
    """An array for `dumps` in which NaN and Infinity stay what they are, as in Triton's JSON."""
    text = dumps(array)
    return orjson.Fragment(json.dumps(array.tolist()) if b"n" in text else text)


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError(f"{type(value).__name__} has no JSON form")
