"""Forwards Triton's log to `logging`.

The core can only write to a file. It gets a nameless one, emptied as it is read: a pipe could fill,
and block a thread that holds the GIL.
"""

import ctypes
import functools
import json
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger("asynctriton.triton")
logger.addHandler(logging.NullHandler())

_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "I": logging.INFO}
_ENTRY = re.compile(r"^([EWI])\d{4} [\d:.]+ \d+ (\S+):(\d+)\] ", re.MULTILINE)
# What the core says at start on any machine without a GPU.
_NO_GPU = re.compile(r"CudaDriverHelper|CUDA driver version is insufficient|no CUDA-capable device")
_PUNCH_HOLE_AND_KEEP_SIZE = 3


class Log:
    def __init__(self) -> None:
        self._fd, name = tempfile.mkstemp(prefix="asynctriton-log-")
        Path(name).unlink()
        self._offset = 0
        self._lock = threading.RLock()
        self._captures: list[list[str]] = []
        self.path = f"/proc/self/fd/{self._fd}"

    def forward(self) -> None:
        """Hands `logging` what Triton has written since the last call."""
        with self._lock:
            fields = _ENTRY.split(self._read())[1:]
            for letter, file, line, body in zip(*[iter(fields)] * 4, strict=True):
                message = _unquote(body.rstrip("\n"))
                level = logging.DEBUG if _NO_GPU.search(message) else _LEVELS[letter]
                if level == logging.ERROR:
                    for errors in self._captures:
                        errors.append(message)
                if logger.isEnabledFor(level):
                    logger.handle(
                        logger.makeRecord(logger.name, level, file, int(line), message, (), None)
                    )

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


def _unquote(body: str) -> str:
    try:
        return str(json.loads(body))
    except ValueError:  # Tables are not quoted.
        return body


@functools.cache
def process_log(pid: int) -> Log:
    """Triton's logger is process-wide, and a forked child needs a file of its own."""
    return Log()
