"""Opens Triton's core, and calls the functions that no request passes through.

These go through ctypes, which releases the GIL, so they may block their thread.
"""

import ctypes
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from .. import _native
from ..errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    UnsupportedError,
    shorten,
)

EMBEDDED = Path(_native.__file__).with_name("_runtime")
CONTAINER = Path("/opt/tritonserver")
OLDEST_API = (1, 34)
_STRING_PARAMETER = 0
_PROMETHEUS_FORMAT = 0

type PathLike = str | os.PathLike[str]


class Library:
    def __init__(self, path: Path) -> None:
        self.path = path
        # CDLL holds the GIL through the slow first load; a foreign call doesn't.
        ctypes.CDLL(None).dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL)
        try:
            self._library = ctypes.CDLL(str(path), os.RTLD_LOCAL)
        except OSError as error:
            raise NotFoundError(f"Triton's core could not be opened: {error}") from None
        major, minor = c_uint32(), c_uint32()
        self.function("ApiVersion")(byref(major), byref(minor))
        self.api_version = major.value, minor.value
        if major.value != OLDEST_API[0] or self.api_version < OLDEST_API:
            raise UnsupportedError(
                f"{path} has C API {major.value}.{minor.value}, older than 1.34 (Triton 2.51)"
            )
        _native.bind(self._library._handle)

    def function(self, name: str, returns: Any = c_void_p) -> Any:
        """`TRITONSERVER_<name>`. Arguments wider than an int need a ctypes type."""
        try:
            function = getattr(self._library, f"TRITONSERVER_{name}")
        except AttributeError:
            raise UnsupportedError(f"{self.path} has no TRITONSERVER_{name}") from None
        function.restype = returns
        return function

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function that returns an error, and raises that."""
        _native.check_status(self.function(name)(*map(to_c, arguments)) or 0)

    def create(self, name: str, *arguments: object) -> c_void_p:
        """Calls a function whose first argument receives a new object."""
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def query(self, name: str, result_type: Any, *arguments: object) -> Any:
        """Calls a function whose last argument receives a value."""
        result = result_type()
        self.call(name, *arguments, byref(result))
        return result.value

    def json(self, name: str, *arguments: object) -> Any:
        """Calls a function whose last argument receives a message."""
        message = c_void_p(self.query(name, c_void_p, *arguments))
        try:
            text, size = c_void_p(), c_size_t()
            self.call("MessageSerializeToJson", message, byref(text), byref(size))
            return json.loads(ctypes.string_at(text, size.value))
        finally:
            self.call("MessageDelete", message)

    def metrics(self, server: c_void_p) -> str:
        metrics = c_void_p(self.query("ServerMetrics", c_void_p, server))
        try:
            text, size = c_char_p(), c_size_t()
            self.call("MetricsFormatted", metrics, _PROMETHEUS_FORMAT, byref(text), byref(size))
            return (text.value or b"").decode(errors="replace")
        finally:
            self.call("MetricsDelete", metrics)

    @contextmanager
    def server_options(self) -> Iterator[c_void_p]:
        options = self.create("ServerOptionsNew")
        try:
            yield options
        finally:
            self.call("ServerOptionsDelete", options)

    @contextmanager
    def parameters(self, values: Iterable[tuple[str, str]]) -> Iterator[tuple[Any, Any]]:
        """An array of Triton's parameters and its length."""
        made = []
        try:
            for name, value in values:
                new = self.function("ParameterNew")
                made.append(new(to_c(name), _STRING_PARAMETER, to_c(value)))
            yield (c_void_p * len(made))(*made), c_uint64(len(made))
        finally:
            for parameter in made:
                self.function("ParameterDelete", None)(c_void_p(parameter))


def to_c(argument: object) -> object:
    if not isinstance(argument, str | os.PathLike):
        return argument
    try:
        encoded = os.fsencode(argument)
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{shorten(argument)} is not valid Unicode") from None
    if b"\0" in encoded:
        raise InvalidArgumentError(f"Triton can't take the NUL in {shorten(argument)}")
    return encoded


_opened: Library | None = None
_opening = threading.Lock()


def open_library(path: PathLike | None = None) -> Library:
    """The process's one core: the named one, or else NVIDIA's container's, or else our own."""
    global _opened
    with _opening:
        if _opened is None:
            _opened = Library(Path(path).absolute() if path else _default_path())
        elif path and Path(path).resolve() != _opened.path.resolve():
            raise AlreadyExistsError(f"this process already runs the Triton core {_opened.path}")
        return _opened


def _default_path() -> Path:
    for root in CONTAINER, EMBEDDED:
        if (path := root / "lib/libtritonserver.so").exists():
            return path
    raise NotFoundError(
        "this build embeds no Triton core: pass Server(library=...) a libtritonserver.so"
    )
