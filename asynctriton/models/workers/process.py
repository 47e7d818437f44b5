"""The life of one worker process, as the server sees it."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from ...core.log import logger
from ...errors import InternalError, InvalidArgumentError, UnavailableError
from .channel import PatientSender, Receiver, open_channel
from .failures import Failure

_CLOSE_SECONDS = 30
_EXIT_SECONDS = 2

is_importing_main = False
"""Set in a worker, where starting workers in turn would never end."""


class Process:
    """A message `(name, *arguments)` from the worker calls the method `on_<name>`."""

    def __init__(self, name: str) -> None:
        if is_importing_main:
            raise InvalidArgumentError(
                f"the worker of model {name!r} imports your script to find the model, so the "
                "script must start its server under `if __name__ == '__main__':`"
            )
        self.name = name
        self.death: str | None = None
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._popen: subprocess.Popen[bytes] | None = None
        ours, theirs = zip(*(open_channel() for _ in range(3)), strict=True)
        # The worker's main thread runs the model, so what can't wait for it has its own channel.
        self.work, self.control = PatientSender(ours[0]), PatientSender(ours[1])
        self._answers = Receiver(ours[2])
        self._exited = threading.Event()
        threading.Thread(
            target=self._supervise, args=[theirs], name="asynctriton-worker", daemon=True
        ).start()

    def request(self, *message: object, timeout: float | None = None) -> Any:
        """Has the worker take a step of its set-up or tear-down, and waits for the result."""
        self.work.send(*message)
        reply = self._replies.get(timeout=timeout) if self.death is None else None
        if isinstance(reply, Failure):
            raise reply.rebuild()
        if reply is None:
            raise InternalError(self.death)
        return reply[0]

    def stop(self) -> None:
        """Lets the model clean up, and returns when the process has gone."""
        try:
            if self.death is None:
                self.request("close", timeout=_CLOSE_SECONDS)
        except Empty:
            raise UnavailableError("its worker was killed: it did not close in time") from None
        finally:
            if not self._exited.wait(_EXIT_SECONDS):
                self.kill()
                self._exited.wait()

    def kill(self) -> None:
        if self._popen:
            self._popen.kill()

    def on_reply(self, reply: object) -> None:
        self._replies.put(reply)

    def after_exit(self) -> None:
        """Called once, when every message of the worker has been handled."""

    def _supervise(self, ends: tuple[tuple[int, int], ...]) -> None:
        """The kernel kills the worker when the thread that started it ends, so this one stays."""
        try:
            self._popen = _spawn(ends)
        except OSError as error:
            ending = f"could not start: {error}"
        else:
            reader = threading.Thread(target=self._read, name="asynctriton-answers", daemon=True)
            reader.start()
            ending = _describe(self._popen.wait())
            self._answers.stop()
            reader.join()
        self.death = f"the worker process of model {self.name!r} {ending}"
        self._replies.put(None)
        for endpoint in self.work, self.control, self._answers:
            endpoint.close()
        self._exited.set()
        self.after_exit()

    def _read(self) -> None:
        try:
            while True:
                self._handle(*self._answers.receive())
        except EOFError, ConnectionError:
            assert self._popen
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(_EXIT_SECONDS)
        except Exception:
            logger.exception("the worker of model %r sent what can't be read", self.name)
        self.kill()

    def _handle(self, name: str, *arguments: object) -> None:
        getattr(self, f"on_{name}")(*arguments)


def _spawn(ends: tuple[tuple[int, int], ...]) -> subprocess.Popen[bytes]:
    descriptors = [descriptor for end in ends for descriptor in end]
    program = (
        f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!a}; "
        f"from {__package__}.child import main; main({os.getpid()}, *{ends})"
    )
    try:
        # In a session of its own it gets no Ctrl-C, so the server can close it in good order.
        return subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
