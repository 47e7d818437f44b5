"""A job's saved progress: the folder OUTPUT.partial, with the rows so far and a checkpoint.

Rows are only appended. The checkpoint says how many of their bytes count, and is replaced only
after those bytes are on disk, so a job that is stopped at any moment leaves a true one.
"""

import fcntl
import json
import os
import shutil
import time
import zlib
from collections.abc import Buffer
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from asynctriton.errors import AlreadyExistsError, InvalidArgumentError, shorten

VERSION = 1
RESULT = "result"  # For a writer that makes its file from the rows. Never resumed.
SAVE_EVERY = 0.5
START_AGAIN = "Pass --restart to discard the saved progress and start again"


@dataclass(frozen=True)
class Checkpoint:
    job: dict[str, str] = field(default_factory=dict)
    """Fingerprints of what decides the result, by the name that a message calls them."""
    rows: int = 0
    size: int = 0
    failed: int = 0
    first_failure: str = ""
    result: str = ""
    """The stamp of the finished file, noted just before it becomes OUTPUT."""

    def dump(self) -> bytes:
        state = asdict(self)
        return json.dumps({"version": VERSION, **state, "crc": _crc(state)}, indent=1).encode()

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises `ValueError` unless this is just what `dump` wrote."""
        try:
            state = json.loads(data)
        except ValueError, RecursionError:
            raise ValueError("it is damaged") from None
        if not isinstance(state, dict) or "version" not in state:
            raise ValueError("it is damaged")
        if (version := state.pop("version")) != VERSION:
            raise ValueError(f"it has format version {shorten(version)}, and this reads {VERSION}")
        if state.pop("crc", None) != _crc(state) or _types(state) != _types(asdict(cls())):
            raise ValueError("it is damaged")
        return cls(**state)


class Journal:
    """Owns the folder while the job runs, and saves the progress however the job ends."""

    def __init__(self, output: Path, *, overwrite: bool, restart: bool) -> None:
        self.folder = output.with_name(f"{output.name}.partial")
        self.rows_file = self.folder / "rows"
        self.state = Checkpoint()
        self._output, self._overwrite, self._restart = output, overwrite, restart
        self._checkpoint = self.folder / "checkpoint.json"
        self._saved, self._saved_at = self.state, time.monotonic()
        self._begun = False

    def __enter__(self) -> Self:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._lock = (self.folder / "lock").open("wb")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise AlreadyExistsError(f"another job is writing {self._output}") from None
        self._file = self.rows_file.open("ab", buffering=0)
        try:
            if not self._restart:
                self.state = self._saved = self._load()
            if not self.published:
                self._check_output()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not self.published:
            with suppress(OSError):  # On a full disk, the last checkpoint stands.
                (self.folder / RESULT).unlink(missing_ok=True)
                self.save()
            if self._begun and self._saved.rows:
                error.add_note(
                    f"{self._saved.rows:,} rows are saved in {self.folder}. "
                    "The same command goes on from there."
                )
        self._close()

    @property
    def published(self) -> bool:
        return self._output.exists() and stamp(self._output) == self.state.result

    def begin(self, job: dict[str, str], header: bytes) -> None:
        """Goes on after the saved rows if they are this job's, and refuses if they are not."""
        if self.state.rows or self.published:
            if changed := [name for name, old in self.state.job.items() if job.get(name) != old]:
                raise InvalidArgumentError(
                    f"can't resume from {self.folder}: {' and '.join(changed[:3])} changed. "
                    f"{START_AGAIN}"
                )
            if not self.published:
                if self.rows_file.stat().st_size < self.state.size:
                    raise InvalidArgumentError(f"{self.rows_file} was cut short. {START_AGAIN}")
                self._file.truncate(self.state.size)
        else:
            self._checkpoint.unlink(missing_ok=True)
            self._file.truncate(0)
            self.state = self._saved = Checkpoint(job, size=self._write(header))
        self._begun = True

    def append(self, data: Buffer, rows: int, failed: int, first_failure: str) -> None:
        old = self.state
        # One assignment, so that Ctrl-C finds the rows either counted or not.
        self.state = replace(
            old,
            size=old.size + self._write(data),
            rows=old.rows + rows,
            failed=old.failed + failed,
            first_failure=old.first_failure or first_failure,
        )
        if time.monotonic() - self._saved_at >= SAVE_EVERY:
            self.save()

    def save(self) -> None:
        if (state := self.state) == self._saved:
            return
        os.fsync(self._file.fileno())
        draft = self.folder / "checkpoint.new"
        draft.write_bytes(state.dump())
        _move(draft, self._checkpoint)
        self._saved, self._saved_at = state, time.monotonic()

    def publish(self, result: Path) -> None:
        """Makes OUTPUT appear, whole."""
        self.state = replace(self.state, result=stamp(result))
        self.save()
        self._check_output()
        if self._output.exists():
            shutil.copymode(self._output, result)
        _move(result, self._output)

    def _check_output(self) -> None:
        if self._output.exists() and not self._overwrite:
            raise AlreadyExistsError(f"{self._output} exists. Pass --overwrite to replace it")

    def _load(self) -> Checkpoint:
        try:
            return Checkpoint.parse(self._checkpoint.read_bytes())
        except FileNotFoundError:
            return Checkpoint()
        except ValueError as error:
            message = f"can't resume from {self._checkpoint}: {error}. {START_AGAIN}"
            raise InvalidArgumentError(message) from None

    def _write(self, data: Buffer) -> int:
        view, done = memoryview(data), 0
        while done < len(view):
            done += self._file.write(view[done:])
        return done

    def _close(self) -> None:
        with self._lock, self._file:
            names = [RESULT, "checkpoint.new"]
            if self.published or not self._checkpoint.exists():
                names += ["rows", "checkpoint.json", "lock"]
            for name in names:
                (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # It stays while it has anything in it.
                self.folder.rmdir()


def stamp(path: Path) -> str:
    """Changes when the file is written or replaced, and not when it is renamed."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _move(source: Path, target: Path) -> None:
    """Renames so that, even after a power cut, `target` is the old file or the whole new one."""
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _crc(state: dict[str, object]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _types(state: dict[str, object]) -> dict[str, type]:
    return {name: type(value) for name, value in state.items()}
