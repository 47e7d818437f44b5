"""One of Triton's instances, served by a worker process that is replaced when it dies."""

import functools
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..._native import Job, split_into_groups
from ...core.log import logger
from ...errors import InvalidArgumentError, TritonError, UnavailableError
from ..executor import FunctionExecutor
from ..loading import LoadedDefinition, LoadedModel
from .worker import Kind, Worker


def load_in_worker(
    loaded: LoadedModel, kind: Kind, model: bytes | None = None, *, is_replacement: bool = False
) -> Worker:
    """A process that has the model, and no instance of it yet."""
    worker = Worker(loaded, kind, is_replacement=is_replacement)
    try:
        main = _main_module() if model and b"__main__" in model else {}
        place = loaded.name, loaded.version, loaded.folder, loaded.config
        worker.request("load", main | {"sys_argv": sys.argv}, _log_level(), model, place)
    except BaseException:
        worker.stop()
        raise
    return worker


def _log_level() -> int:
    return logging.getLogger("asynctriton.models").getEffectiveLevel()


def _main_module() -> dict[str, Any]:
    """Where the program's script is, in the terms of multiprocessing's spawn method."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return {"init_main_from_name": spec.name}
    return {"init_main_from_path": main.__file__} if hasattr(main, "__file__") else {}


class WorkerExecutor:
    def __init__(
        self,
        loaded: LoadedModel,
        kind: Kind,
        instance: tuple[str, str, int],
        pickled: bytes | None = None,
        loaded_worker: Worker | None = None,
    ) -> None:
        self._loaded = loaded
        self._kind = kind
        self._instance = instance
        self._load: Callable[..., Worker] = functools.partial(load_in_worker, loaded, kind, pickled)
        self._lock = threading.Lock()
        self._is_closed = False
        self._worker = self._start(loaded_worker or self._load())

    def execute(self, jobs: list[Job]) -> None:
        self._submit(jobs)
        self._worker.wait_until_free()

    def retries(self, jobs: list[Job], error: BaseException) -> list[list[Job]]:
        for job in jobs:
            job.fail(error)
        return []

    def retry(self, jobs: list[Job], error: BaseException) -> None:
        for part in self.retries(jobs, error):
            self._submit(part)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._worker.stop()

    def _submit(self, jobs: list[Job]) -> None:
        while True:
            try:
                if (worker := self._worker).submit(jobs):
                    return
            except (TritonError, OSError) as error:
                return self.retry(jobs, error)
            if all(job.cancelled for job in jobs):  # They are not worth a new process.
                for job in jobs:
                    job.fail()
                return
            self._renew(worker)

    def _start(self, worker: Worker) -> Worker:
        try:
            worker.request("start", self._loaded.config, self._instance)
        except BaseException:
            worker.stop()
            raise
        worker.owner = self
        return worker

    def _renew(self, dead: Worker) -> None:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("the model has been unloaded")
            if self._worker is dead:
                self._worker = self._start(self._load(is_replacement=True))

    def replace(self, dead: Worker, unseen: list[list[Job]]) -> None:
        """Starts another process, and gives it the groups that the dead one never saw."""
        if self._is_closed:
            return
        logger.error("%s", dead.death)
        try:
            if dead.is_needed:  # Otherwise one that dies when it is idle would restart for ever.
                self._renew(dead)
            for group in unseen:
                self._submit(group)
        except BaseException as error:
            if not self._is_closed:
                logger.error("model %r has no worker: %s", dead.name, error)
            for group in unseen:
                for job in group:
                    job.fail(error)


class FunctionWorkerExecutor(WorkerExecutor):
    """For `@model(processes=True)`."""

    retries = FunctionExecutor.retries

    def __init__(self, loaded: LoadedDefinition, instance_kind: str, device: int) -> None:
        self.model = model = loaded.model
        try:
            pickled = pickle.dumps(model)
        except Exception as error:
            raise InvalidArgumentError(
                f"model {model.name!r} can't go to a worker process, which imports it by name: "
                f"define it at the top level of a module ({error})"
            ) from None
        kind = Kind.COROUTINE if model.is_async else Kind.FUNCTION
        instance = model.name, instance_kind, device
        super().__init__(loaded, Kind.GENERATOR if model.streams else kind, instance, pickled)
        self._peers = loaded.executors
        self._peers.append(self)

    def execute(self, jobs: list[Job]) -> None:
        wanted, groups = [], []
        for job in jobs:
            if not (job.cancelled or job.only_ends_sequence):
                wanted.append(job)
            elif self.model.stateful:
                groups.append([job])  # The worker may have a state to make or to free.
            else:
                job.fail()
        if wanted:
            groups += [[job] for job in wanted] if self.model.streams else split_into_groups(wanted)
        is_free_to_move = self._kind is not Kind.FUNCTION and not self.model.stateful
        for group in groups:
            # Triton takes every instance for idle, when this returns at once.
            peer = min(self._peers, key=_burden) if is_free_to_move else self
            peer._submit(group)
        self._worker.wait_until_free()

    def close(self) -> None:
        self._peers.remove(self)
        super().close()


def _burden(executor: WorkerExecutor) -> tuple[bool, int]:
    return executor._worker.death is not None, len(executor._worker.jobs)
