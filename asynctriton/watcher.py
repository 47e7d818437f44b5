"""Follows changes to the repositories, which the core won't do while we load models by name."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import TritonError, UnavailableError
from .folders import is_hidden
from .logs import get_logger

if TYPE_CHECKING:
    from .engine import Engine

logger = get_logger("asynctriton.watch")


@dataclass
class State:
    files: dict[Path, tuple[int, int, int] | None] = field(default_factory=dict)
    """The time of change, the inode and the size of each of a model's files."""
    newest: int = field(default=0, compare=False)
    """The time by which Triton judges. A folder's own also moves when a __pycache__ is written."""


class Watcher:
    """Made before the first loads, so that it misses no edit during them."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine = engine
        self._loop = loop
        self._applied = self._look()

    def start(self) -> None:
        threading.Thread(target=self._run, name="asynctriton-watch", daemon=True).start()

    def _run(self) -> None:
        before = self._applied.copy()
        while not self._engine.closing.wait(float(self._engine.options.watch)):
            now = self._look()
            for name in sorted(now.keys() | self._applied.keys()):
                state = now.get(name)
                # What has changed since the last look may be half written.
                if state != self._applied.get(name) and state == before.get(name):
                    with suppress(UnavailableError):  # The server is closing.
                        self._engine.use(self._apply, name, state)
            before = now

    def _look(self) -> dict[str, State]:
        models = self._engine.repository.folders.models()
        return {name: _state_of(folders) for name, folders in models.items()}

    def _apply(self, name: str, state: State | None) -> None:
        former = self._applied.pop(name, State())
        try:
            if state:
                self._applied[name] = state
                is_newer = state.newest > former.newest
                self._engine.repository.follow_edit(name, self._loop, is_newer=is_newer)
            else:
                self._engine.repository.follow_removal(name)
        except TritonError as error:
            logger.error("model %r changed, and could not be loaded: %s", name, error)
        else:
            logger.info("model %r %s", name, "changed" if state else "was removed")


def _state_of(folders: Iterable[Path]) -> State:
    state = State()
    seen = set()
    for top in folders:
        for folder, subfolders, files in top.walk(follow_symlinks=True):
            is_cycle = (real := folder.resolve()) in seen
            seen.add(real)
            subfolders[:] = [] if is_cycle else [name for name in subfolders if not is_hidden(name)]
            for path in folder, *(folder / name for name in files if not is_hidden(name)):
                with suppress(OSError):
                    stat = path.stat()
                    changed = max(stat.st_mtime_ns, stat.st_ctime_ns)
                    state.newest = max(state.newest, changed)
                    is_file = path is not folder
                    state.files[path] = (changed, stat.st_ino, stat.st_size) if is_file else None
    return state
