"""Loads and unloads models, and keeps the dispatcher's routes in step. Every method blocks."""

import asyncio
import json
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from . import _native
from .core.library import Library
from .core.log import Log
from .errors import NotFoundError, TritonError, shorten, suggest
from .models.definition import Definition, check_model_name
from .models.loading import Loader, signature_from
from .options import Options
from .threads import poll

type Config = dict[str, Any]

GRACE = 0.5
"""Seconds that models get to notice that their requests have been failed."""


class Repository:
    def __init__(
        self,
        library: Library,
        server: c_void_p,
        log: Log,
        dispatcher: _native.Dispatcher,
        loader: Loader,
        options: Options,
        own_folder: Path,
    ) -> None:
        self._library = library
        self._server = server
        self._log = log
        self._dispatcher = dispatcher
        self._loader = loader
        self._own_folder = own_folder  # Models made in code need a real folder.
        self._in_code: dict[str, Definition] = {}
        self._configs: dict[str, dict[int, Config]] = {}  # Of what is loaded, by version.
        self._admissions: dict[str, _native.Admission] = defaultdict(
            lambda: _native.Admission(
                options.max_in_flight, options.max_bytes_in_flight, options.max_waiting
            )
        )
        self._name_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._routing = threading.Lock()
        self._unloading: set[str] = set()

    def index(self) -> list[dict[str, str]]:
        entries = self._library.json("ServerModelIndex", self._server, c_uint32(0))
        return [entry for entry in entries if not entry["name"].startswith((".", "__pycache__"))]

    def names(self) -> list[str]:
        """Every model that has a folder, loaded or not."""
        return list(dict.fromkeys(entry["name"] for entry in self.index()))

    def load(self, model: str | Definition, loop: asyncio.AbstractEventLoop) -> None:
        name = model.name if isinstance(model, Definition) else check_model_name(model)
        with self._name_locks[name]:
            if isinstance(model, Definition):
                self._load_definition(model, loop)
            elif (self._own_folder / name).exists():
                self._load_definition(self._in_code[name], loop)
            elif name not in (known := self.names()):
                raise NotFoundError(f"no repository has a model {name!r}: {suggest(name, known)}")
            else:
                if self._in_code.pop(name, None):
                    # Triton would find the folder unchanged, and keep the model made in code.
                    self._library.call("ServerUnloadModel", self._server, name)
                self._loader.loops[name] = loop
                self._load(name, [])

    def _load_definition(self, model: Definition, loop: asyncio.AbstractEventLoop) -> None:
        folder = self._own_folder / model.name
        is_new = model.name not in self.names()
        if is_new:
            (folder / "1").mkdir(parents=True)
            (folder / "config.pbtxt").touch()  # Triton dates an overriding config by this entry.
        self._loader.loops[model.name] = loop
        try:
            with self._loader.offer(model) as config:
                self._load(model.name, [("config", json.dumps(config))], model)
        except TritonError:
            if is_new:
                shutil.rmtree(folder)
            raise

    def _load(
        self, name: str, parameters: list[tuple[str, str]], definition: Definition | None = None
    ) -> None:
        try:
            with (
                self._log.capture_errors() as logged,
                self._library.parameters(parameters) as given,
            ):
                self._library.call("ServerLoadModelWithParameters", self._server, name, *given)
        except TritonError as error:
            # Many config errors reach only the log.
            reason = str(error).strip()
            details = [line for line in logged if line.rpartition(": ")[2].strip() not in reason]
            raise type(error)("\n".join([reason, *details])) from self._loader.take_failure(name)
        else:
            if definition:
                self._in_code[name] = definition
        finally:
            self._refresh(name)

    def unload(self, name: str, timeout: float) -> None:
        """Refuses new requests, lets the others finish up to the deadline, and frees the model."""
        deadline = time.monotonic() + timeout
        with self._name_locks[check_model_name(name)]:
            if name not in self._configs:
                loaded = suggest(name, self._configs)
                raise NotFoundError(f"no model {shorten(name)} is loaded: {loaded}")
            # An ensemble owns nothing, and a request whose release it lost would pin it.
            awaited = [] if self._steps(name) else [name]
            self._unloading.add(name)
            try:
                self._refresh(name)
                poll(lambda: self._dispatcher.is_idle(name), lambda: deadline)
                reason = f"model {name!r} was unloaded before the request finished"
                self._dispatcher.fail_calls(reason, name)
                with _awaiting_deleters():
                    self._library.call("ServerUnloadModel", self._server, name)
                    if not poll(lambda: self._are_gone(awaited), lambda: deadline):
                        self._loader.fail_jobs(reason, name)
                        poll(lambda: self._are_gone(awaited), lambda: deadline + GRACE)
            finally:
                self._unloading.discard(name)
                self._refresh(name)

    def unload_all(self, reason: str) -> None:
        """Frees every model, however long its own code takes, so that stopping returns at once."""

        def wait_for(names: list[str]) -> None:
            def is_done() -> bool:
                self._loader.fail_jobs(reason)
                return self._are_gone(names) and not self._loader.open_models

            poll(is_done, lambda: float("inf"))

        names = list(self._configs)
        with _awaiting_deleters():
            for name in names:
                self._library.call("ServerUnloadModel", self._server, name)
            wait_for([name for name in names if not self._steps(name)])
            self._dispatcher.reclaim()
            wait_for(names)

    def _are_gone(self, names: Iterable[str]) -> bool:
        with suppress(TritonError):  # There is no index once a repository's folder is deleted.
            busy = {entry["name"] for entry in self.index() if entry.get("state") == "UNLOADING"}
            return busy.isdisjoint(names)
        return True

    def _steps(self, name: str) -> set[str]:
        """The models that an ensemble runs, at any depth."""
        direct = {
            step["model_name"]
            for config in self._configs.get(name, {}).values()
            for step in config.get("ensemble_scheduling", {}).get("step", ())
        }
        return direct.union(*map(self._steps, direct))

    def _refresh(self, changed: str) -> None:
        """Triton loads and unloads ensembles with their steps, so one change can reach many."""
        with self._routing:
            ready = defaultdict(list)
            for entry in self.index():
                if entry.get("state") == "READY":
                    ready[entry["name"]].append(int(entry["version"]))
            for name in self._configs.keys() - ready.keys():
                if not self._library.query("ServerModelIsReady", c_bool, *self._model(name, -1)):
                    del self._configs[name]
            stale = {changed} | self._steps(changed) | (ready.keys() - self._configs.keys())
            for name in stale & ready.keys():
                with suppress(TritonError):  # Another thread is unloading it, and will refresh.
                    self._configs[name] = {each: self.config(name, each) for each in ready[name]}
            routes = self._dispatcher.routes
            self._dispatcher.routes = {
                name: self._route(name)
                if name in stale or name not in routes or self._steps(name)
                else routes[name]
                for name in self._configs.keys() - self._unloading
            }

    def _model(self, name: str, version: int) -> tuple[object, ...]:
        return self._server, name, c_int64(version)

    def config(self, name: str, version: int = -1) -> Config:
        config: Config = self._library.json(
            "ServerModelConfig", *self._model(name, version), c_uint32(1)
        )
        return config

    def _route(self, name: str) -> _native.Route:
        configs = self._configs[name]
        definition = self._in_code.get(name)
        reached = [
            config
            for each in {name} | self._steps(name)
            for config in self._configs.get(each, {}).values()
        ]
        batching = configs[max(configs)].get("dynamic_batching", {})
        return _native.Route(
            [signature_from(config, version, definition) for version, config in configs.items()],
            self._admissions[name],
            reaches_our_backend=any(each["backend"] in self._loader.backends for each in reached),
            is_stateful=any("sequence_batching" in each for each in reached),
            priority_levels=int(batching.get("priority_levels", 0)),
        )


@contextmanager
def _awaiting_deleters() -> Iterator[None]:
    """Triton frees a model on a detached thread, which still uses the server once it is done."""

    def native_threads() -> set[int]:
        running = {int(task.name) for task in Path("/proc/self/task").iterdir()}
        return running - {thread.native_id for thread in threading.enumerate()}

    before = native_threads()
    yield
    deadline = time.monotonic() + 0.1
    poll(lambda: native_threads() <= before, lambda: deadline)
