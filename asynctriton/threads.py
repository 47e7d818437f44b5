"""Waiting for Triton without blocking an event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future


async def in_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but on a daemon: Python joins other threads before `atexit`."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="asynctriton-call", daemon=True).start()
    return await asyncio.wrap_future(future)


def poll(condition: Callable[[], object], deadline: Callable[[], float]) -> bool:
    """Blocks until the condition holds, or the deadline passes. Triton signals no unload."""
    pause = 0.0001
    while not condition():
        if time.monotonic() >= deadline():
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)
    return True
