"""Waits that keep clear of two races in how Triton frees a model. It signals neither."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..threads import poll

_TASKS = Path("/proc/self/task")
_ENOUGH_CPU_SECONDS = 0.0005


def let_instances_settle() -> None:
    """Triton crashes if it frees an instance whose thread is still on its way back to its queue.

    That thread has only a few instructions to go after a warm-up or a last response, so it is
    enough to see each thread asleep, or running for a moment.
    """
    pending: dict[int, float | None] = dict.fromkeys(_native_threads())

    def have_all_moved_on() -> bool:
        for thread, before in list(pending.items()):
            now = _cpu_seconds_if_runnable(thread)
            if now is None or (before is not None and now > before + _ENOUGH_CPU_SECONDS):
                del pending[thread]
            elif before is None:
                pending[thread] = now
        return not pending

    deadline = time.monotonic() + 1
    poll(have_all_moved_on, lambda: deadline)


@contextmanager
def unloading() -> Iterator[None]:
    """Triton frees a model on a detached thread, which still uses the server once it is done."""
    let_instances_settle()
    before = _native_threads()
    yield
    deadline = time.monotonic() + 0.1
    poll(lambda: _native_threads() <= before, lambda: deadline)


def _native_threads() -> set[int]:
    # Python lists a thread of Triton's too, once it has run a model that asks about it.
    ours = {each.native_id for each in threading.enumerate() if not each.name.startswith("Dummy-")}
    return {int(task.name) for task in _TASKS.iterdir()} - ours


def _cpu_seconds_if_runnable(thread: int) -> float | None:
    try:
        state = (_TASKS / f"{thread}/stat").read_bytes().rpartition(b")")[2].split()[0]
        clock = ~thread << 3 | 6  # Linux's id for one thread's CPU time.
        return time.clock_gettime(clock) if state == b"R" else None
    except OSError:  # It has ended.
        return None
