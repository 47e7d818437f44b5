"""Refuses a call between models that would leave them waiting for each other in a circle."""

import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from .._native import Call, Job
from ..errors import InvalidArgumentError


@dataclass(eq=False)
class _Wait:
    call: Call
    loaded: Any
    """The model that made the call."""
    batch: int
    """Tells apart that model's instances."""


type _Table = WeakKeyDictionary[Job, list[_Wait]]
type _Path = tuple[_Wait, ...]
"""The new wait, and then those that are being followed from it."""


class Waits:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocking: _Table = WeakKeyDictionary()  # Each holds up an instance.
        self._passing: _Table = WeakKeyDictionary()  # Each holds up only its own caller.

    def add(self, jobs: Sequence[Job], call: Call, steps: Collection[str]) -> None:
        """Notes that jobs wait for a call. `steps` are those of its model, if it has any."""
        if (loaded := jobs[0].model) is None:  # A thread of the model's has outlived it.
            return
        new = _Wait(call, loaded, id(jobs[0]))
        table = self._blocking if loaded.blocks_on_calls else self._passing
        with self._lock:
            made = [*(wait for wait in table.get(jobs[0], ()) if not wait.call.is_answered), new]
            table.update(dict.fromkeys(jobs, made))
            callees = [(call.model, call.version), *((step, None) for step in steps)]
            if any(self._is_held_up(*callee, (new,)) for callee in callees):
                made.pop()
                raise InvalidArgumentError(
                    f"model {loaded.name!r} would wait for itself by calling {call.model!r}, "
                    "with no instance free to answer: make one of the models async"
                )

    def _is_held_up(self, name: str, version: int | None, path: _Path) -> bool:
        """Whether every instance of a model waits, in the end, for the new call."""
        held = {
            wait.batch: wait.loaded
            for _, wait in _open_waits(self._blocking)
            if wait.loaded.serves(name, version) and self._leads_back(wait, path)
        }
        return any(len(held) >= loaded.instance_count for loaded in held.values())

    def _leads_back(self, wait: _Wait, path: _Path) -> bool:
        if wait in path:
            return True
        path = *path, wait
        return self._is_held_up(wait.call.model, wait.call.version, path) or any(
            self._leads_back(inner, path)
            for table in (self._blocking, self._passing)
            for job, inner in _open_waits(table)
            if job.is_part_of(wait.call)
        )


def _open_waits(table: _Table) -> Iterator[tuple[Job, _Wait]]:
    for job, made in table.items():
        if not job.finished:
            yield from ((job, wait) for wait in made if not wait.call.is_answered)
