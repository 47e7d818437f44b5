"""The two ways in which a `model.py` reports a failure."""

from ...errors import ErrorCode


def as_text(value: object) -> str:
    """NVIDIA's backend takes bytes wherever it takes a str, and names often come from tensors."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class TritonModelException(Exception):
    """Raised from `execute`, it fails every request of the batch that has no answer yet."""

    __module__ = "triton_python_backend_utils"

    def message(self) -> str:
        return str(self)


class TritonError:
    """The failure of one request, carried by its response."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARGUMENT
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: str, code: int = ErrorCode.INTERNAL) -> None:
        self._message = as_text(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"
