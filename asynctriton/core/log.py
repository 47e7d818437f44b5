"""Forwards Triton's log to `logging`.

The core can only write to a file. It gets a nameless one, emptied as it is read: a pipe could fill,
and block a thread that holds the GIL.
"""

import ctypes
import functools
import itertools
import json
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..logs import get_logger
from .library import Library

logger = get_logger("asynctriton.triton")
logger.addHandler(logging.NullHandler())

_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "I": logging.INFO}
_ENTRY = re.compile(r"^([EWI])\d{4} (\d\d):(\d\d):([\d.]+) \d+ (\S+):(\d+)\] ", re.MULTILINE)
# What the core says on any machine without a GPU, or of the pinned pool that we turn off.
_NO_GPU = re.compile(
    r"CudaDriverHelper|CUDA driver version|no CUDA-capable device|no pinned memory pool"
)
_PARSE_ERROR = re.compile(rb"^.*Error parsing text-format [\w.]+: (.*)\n", re.MULTILINE)
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_A_DAY = 24 * 3600

_redirecting = threading.Lock()


class Log:
    def __init__(self) -> None:
        self._fd, name = tempfile.mkstemp(prefix="asynctriton-log-")
        Path(name).unlink()
        self._offset = 0
        self._lock = threading.RLock()
        self._captures: list[list[str]] = []
        self._level: int | None = None  # As Triton has it.
        self.path = f"/proc/self/fd/{self._fd}"

    def follow_level(self, library: Library) -> None:
        """Has Triton write only what the logger wants, and the errors that exceptions quote."""
        with self._lock:
            level = max(logger.getEffectiveLevel(), logger.manager.disable + 1)
            if level == self._level:
                return
            self.forward()
            self._level = level
            # These act at once on the process's logger, whichever options they are given.
            with library.server_options() as options:
                for name, value in [
                    ("SetLogError", ctypes.c_bool(True)),
                    ("SetLogWarn", ctypes.c_bool(level <= logging.WARNING)),
                    ("SetLogInfo", ctypes.c_bool(level <= logging.INFO)),
                    ("SetLogVerbose", max(logging.DEBUG + 1 - level, 0)),
                ]:
                    library.call(f"ServerOptions{name}", options, value)

    def forward(self) -> None:
        """Hands `logging` what Triton has written since the last call."""
        with self._lock:
            fields = _ENTRY.split(self._read())[1:]
            for letter, *clock, file, line, body in itertools.batched(fields, 7, strict=True):
                message = _unquote(body.rstrip("\n"))
                level = logging.DEBUG if _NO_GPU.search(message) else _LEVELS[letter]
                if level == logging.INFO and self._level and self._level <= logging.DEBUG:
                    level = logging.DEBUG  # Triton marks its verbose lines as info too.
                if level == logging.ERROR:
                    for errors in self._captures:
                        errors.append(message)
                if logger.isEnabledFor(level):
                    record = logger.makeRecord(
                        logger.name, level, file, int(line), message, (), None
                    )
                    logger.handle(_backdated(record, *map(float, clock)))

    @contextmanager
    def capture_errors(self) -> Iterator[list[str]]:
        """Gives a list that, after the block, has the errors logged during it."""
        errors: list[str] = []
        with self._lock:
            self.forward()
            self._captures.append(errors)
        try:
            yield errors
        finally:
            with self._lock:
                self.forward()
                self._captures = [each for each in self._captures if each is not errors]

    def _read(self) -> str:
        data = os.pread(self._fd, os.fstat(self._fd).st_size - self._offset, self._offset)
        data = data[: data.rfind(b"\n") + 1]
        if data:
            self._offset += len(data)
            start, length = ctypes.c_int64(0), ctypes.c_int64(self._offset)
            ctypes.CDLL(None).fallocate(self._fd, _PUNCH_HOLE_AND_KEEP_SIZE, start, length)
        return data.decode(errors="backslashreplace")


def _backdated(
    record: logging.LogRecord, hours: float, minutes: float, seconds: float
) -> logging.LogRecord:
    """Gives a record the time of day, in UTC, at which Triton wrote it."""
    record.created -= (record.created - 3600 * hours - 60 * minutes - seconds) % _A_DAY
    record.msecs = record.created % 1 * 1000 // 1
    return record


@contextmanager
def capture_parse_errors() -> Iterator[list[str]]:
    """Gives a list that, after the block, has what protobuf's parser wrote to stderr during it."""
    errors: list[str] = []
    with _redirecting, tempfile.TemporaryFile() as file, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(file.fileno(), 2)
        try:
            yield errors
        finally:
            os.dup2(stderr.fileno(), 2)
            file.seek(0)
            written = file.read()
            errors += (each.decode(errors="replace") for each in _PARSE_ERROR.findall(written))
            stderr.write(_PARSE_ERROR.sub(b"", written))


def _unquote(body: str) -> str:
    try:
        return str(json.loads(body))
    except ValueError:  # Tables are not quoted.
        return body


@functools.cache
def process_log(pid: int) -> Log:
    """Triton's logger is process-wide, and a forked child needs a file of its own."""
    return Log()
