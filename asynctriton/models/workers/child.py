"""The program that a worker process runs."""

import ctypes
import logging
import os
import pickle
import signal
import threading
import weakref
from contextlib import suppress
from multiprocessing import spawn
from typing import Any

from ... import _native
from ...errors import InvalidArgumentError
from ...metrics import custom
from ...pool import DEFAULT_HOST_CACHE, DEFAULT_PINNED_LIMIT
from ..loading import _TOKEN, Executor, LoadedDefinition, Loader
from . import process
from .channel import End, Receiver, Sender
from .failures import Failure
from .remote_host import LogRelay, RemoteHost
from .remote_job import RemoteAsyncBatchExecutor, RemoteBatchExecutor, RemoteJob

_PR_SET_PDEATHSIG = 1


def main(parent: int, work: End, control: End, answers: End) -> None:
    # The kernel does it, so it works on a model that is stuck in native code.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    for descriptor in *work, *control, *answers:
        os.set_inheritable(descriptor, False)
    child = _Child(RemoteHost(Sender(answers)))
    threading.Thread(target=child.listen, args=[Receiver(control)], daemon=True).start()
    receiver = Receiver(work)
    with suppress(EOFError):
        while child.obey(*receiver.receive()):
            pass


class _Child:
    _loaded: Any
    _executor: Executor | None = None

    def __init__(self, host: RemoteHost) -> None:
        self._host = host
        self._jobs: weakref.WeakValueDictionary[int, RemoteJob] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._newest = -1
        self._cancelled_early: set[int] = set()  # A cancel can overtake its job.

    def obey(self, order: str, *arguments: Any) -> bool:
        if order == "run":
            self._run(*arguments)
            return True
        try:
            self._host.post("reply", [getattr(self, f"_{order}")(*arguments)])
        except BaseException as error:
            self._host.post("reply", Failure(error))
        return order != "close"

    def listen(self, control: Receiver) -> None:
        with suppress(EOFError):
            while True:
                self._hear(*control.receive())

    def _hear(self, news: str, key: int, *arguments: Any) -> None:
        if news == "answer":
            return self._host.answer(key, *arguments)
        with self._lock:
            if key > self._newest:
                return self._cancelled_early.add(key)
        if job := self._jobs.get(key):
            getattr(job, news)(*arguments)

    def _load(self, program: Any, log_level: int, model: bytes | None, place: Any) -> None:
        logger = logging.getLogger("asynctriton")
        logger.setLevel(log_level)
        logger.addHandler(LogRelay(self._host))
        logger.propagate = False
        custom.relay = self._host.relay_metric
        loader = Loader(self._host, set())
        name, *_, config = place
        if model:
            token = config["parameters"][_TOKEN]["string_value"]
            loader.offered[token] = _import_model(name, program, model)
        self._loaded = loader.load(*place)

    def _complete(self) -> Any:
        return self._loaded.complete()

    def _start(self, config: dict[str, Any], instance: tuple[str, str, int]) -> None:
        loaded = self._loaded
        loaded.config = config
        if instance[1] == "GPU":  # So that this process's pool keeps blocks too.
            _native.reset_pool(DEFAULT_HOST_CACHE, None, DEFAULT_PINNED_LIMIT)
        self._reports_return = not isinstance(loaded, LoadedDefinition)
        if self._reports_return or loaded.model.streams:
            self._executor = loaded.start_instance(*instance)
        elif loaded.model.is_async:
            self._executor = RemoteAsyncBatchExecutor(loaded, on_gpu=False)
        else:
            self._executor = RemoteBatchExecutor(loaded)

    def _run(self, descriptions: list[Any]) -> None:
        assert self._executor
        jobs: list[Any] = [RemoteJob(self._loaded, self._host.post, *each) for each in descriptions]
        with self._lock:
            for job in jobs:
                self._jobs[job.key] = job
                if job.key in self._cancelled_early:
                    self._cancelled_early.remove(job.key)
                    job.cancel()
            self._newest = jobs[-1].key
        self._executor.execute(jobs)
        if self._reports_return:
            self._host.post("returned")

    def _close(self) -> None:
        for job in list(self._jobs.values()):
            job.cancel()
        if self._executor:
            self._executor.close()


def _import_model(name: str, program: dict[str, Any], pickled: bytes) -> Any:
    process.is_importing_main = True
    spawn.prepare(program)
    try:
        model = pickle.loads(pickled)
    except (AttributeError, ImportError) as error:
        raise InvalidArgumentError(
            f"a worker process can't import model {name!r}: define it at the top level of a "
            f"module or script, and not in a notebook or under `if __name__ == ...` ({error})"
        ) from error
    process.is_importing_main = False
    model.processes = False  # This is that process.
    return model
