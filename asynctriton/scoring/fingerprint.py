"""Digests that tell whether the input or the model changed between two runs."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr/lib", "/usr/share")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/\.cache/|\.pyc$|\.(dist|egg)-info/")
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files and lags `time.time`.
_watchers: list[set[str]] = []


def digest(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all the files in a folder."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    total = hashlib.sha256()
    for folder, subfolders, names in path.walk(follow_symlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not _is_incidental(name))
        for entry in sorted(folder / name for name in names if not _is_incidental(name)):
            if entry.is_file():
                total.update(bytes(entry.relative_to(path)) + digest(entry).encode())
    return total.hexdigest()


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """After the block, the user's files that Python read in it: a model's modules and weights."""
    _listen()
    started, modules = time.clock_gettime(_FILE_CLOCK), set(sys.modules)
    opened: set[str] = set()
    found: set[Path] = set()
    _watchers.append(opened)
    try:
        yield found
    finally:
        _watchers.pop()
    # An import may read only the cached bytecode.
    for name in sys.modules.keys() - modules:
        opened.add(getattr(sys.modules[name], "__file__", None) or "")
    libraries = [Path(__file__).parents[1], Path(os.__file__).parent, *map(Path, _SYSTEM)]
    for path in (Path(name).absolute() for name in opened):
        if _INSTALLED.search(str(path)) or any(map(path.is_relative_to, libraries)):
            continue
        if path.is_file() and path.stat().st_mtime < started:  # Newer ones are the model's output.
            found.add(path)


@cache
def _listen() -> None:
    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and _watchers:
            path, _, flags = arguments
            reading = isinstance(flags, int) and flags & os.O_ACCMODE == os.O_RDONLY
            if reading and isinstance(path, str | bytes | os.PathLike):
                _watchers[-1].add(os.fsdecode(path))

    sys.addaudithook(hook)


def _is_incidental(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__" or name.endswith(".partial")
