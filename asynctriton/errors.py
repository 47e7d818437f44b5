"""One exception class per Triton error code."""

import difflib
from collections.abc import Iterable
from enum import IntEnum
from types import UnionType
from typing import ClassVar


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARGUMENT = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError(Exception):
    """Base of the errors that a failed load or request raises."""

    code: ClassVar[ErrorCode] = ErrorCode.UNKNOWN
    position: int | None = None
    """The request's index, on errors that come from `Server.map`."""


class UnknownError(TritonError):
    """A failure that Triton or a backend did not classify."""


class InternalError(TritonError):
    """A model, a backend or Triton itself failed."""

    code = ErrorCode.INTERNAL


class NotFoundError(TritonError):
    """There is no such model, version or file."""

    code = ErrorCode.NOT_FOUND


class InvalidArgumentError(TritonError, ValueError):
    """The request or the configuration is wrong, and would fail again."""

    code = ErrorCode.INVALID_ARGUMENT


class UnavailableError(TritonError):
    """The server is closed, overloaded or out of memory."""

    code = ErrorCode.UNAVAILABLE


class UnsupportedError(TritonError):
    """This core, backend or machine can't do what was asked."""

    code = ErrorCode.UNSUPPORTED


class AlreadyExistsError(TritonError):
    """The name is taken, or another server is live in this process."""

    code = ErrorCode.ALREADY_EXISTS


class RequestCancelledError(TritonError):
    """Triton or the model gave the request up. A cancelled task gets `asyncio.CancelledError`."""

    code = ErrorCode.CANCELLED


_CLASSES: dict[int, type[TritonError]] = {cls.code: cls for cls in TritonError.__subclasses__()}


def error_for(code: int, message: str) -> TritonError:
    return _CLASSES.get(code, UnknownError)(message)


def shorten(value: object, limit: int = 80) -> str:
    """A repr that fits in a message, however large the value is."""
    text = repr(value[:limit] if isinstance(value, str | bytes) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest one, or those that exist."""
    names = sorted(known)
    by_folded = {each.casefold(): each for each in names}
    if near := difflib.get_close_matches(str(name)[:200].casefold(), by_folded, n=1):
        return f"did you mean {by_folded[near[0]]!r}?"
    if not names:
        return "there are none"
    return f"expected one of {', '.join(map(repr, names[:20]))}{', ...' * (len(names) > 20)}"


def check_number(name: str, value: object, *, least: int = 0, whole: bool = True) -> None:
    """Refuses a setting that is not a finite number from `least` up."""
    if isinstance(value, bool) or not (
        isinstance(value, int | float)
        and (isinstance(value, int) or not whole)
        and least <= value < 2**63
    ):
        kind = "an integer" if whole else "a number"
        raise InvalidArgumentError(f"{name}: expected {kind} from {least} up, got {shorten(value)}")


def check_type(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name}: expected {expected}, got {shorten(value)}")
