"""Loads and unloads models. Every method blocks."""

import asyncio
import json
import threading
import time
from collections import defaultdict
from collections.abc import Container, Mapping
from contextlib import ExitStack, suppress
from ctypes import c_bool, c_void_p
from pathlib import Path
from typing import Any

from . import _native
from .catalog import Catalog
from .core.library import Library
from .core.log import Log, capture_parse_errors
from .core.races import let_instances_settle, unloading
from .errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    TritonError,
    error_for,
    shorten,
    suggest,
)
from .folders import Files, Folders
from .models.definition import Definition, check_model_name
from .models.ensemble import Ensemble
from .models.loading import Loader
from .options import Options
from .sequence import end_sequences
from .threads import poll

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
        folders: Folders,
    ) -> None:
        self._library = library
        self._server = server
        self._log = log
        self._dispatcher = dispatcher
        self._loader = loader
        self._options = options
        self.folders = folders
        self.catalog = Catalog(library, server, dispatcher, folders, loader.backends, options)
        self.is_starting = True
        self._missing: set[str] = set()  # The models of the start that have yet to load.
        self._asked_for: set[str] = set(options.startup_models or ())
        self._dismissed: set[str] = set()  # Unloaded on request, so no edit brings them back.
        self._overrides: dict[str, str] = {}  # Configs that were given in place of a file.
        self._name_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def begin_start(self, in_code: Container[str], loop: asyncio.AbstractEventLoop) -> list[str]:
        """The repositories' models that the start is to load."""
        chosen = self._options.startup_models
        names = self.folders.models() if chosen is None else dict.fromkeys(chosen)
        self._missing = {name for name in names if name not in in_code}
        self._loader.loops |= dict.fromkeys(self.folders.models(), loop)  # An ensemble's steps.
        return [name for name in names if name in self._missing]

    def load(
        self,
        model: str | Definition,
        loop: asyncio.AbstractEventLoop,
        config: Mapping[str, Any] | None = None,
        files: Files | None = None,
    ) -> None:
        name = model.name if isinstance(model, Definition) else check_model_name(model)
        override = None if config is None else _config_text(config)
        if isinstance(model, str) and files is None and self.folders.is_own(name):
            model = self.catalog.in_code.get(name, name)
        if isinstance(model, Definition):
            if config is not None or files is not None:
                raise InvalidArgumentError(
                    f"model {name!r} is made in code, so it takes no files, "
                    "and its config is that of @model(config=...)"
                )
            self._load_definition(model, loop)
        elif files is not None:
            self._load_files(name, loop, override, files)
        else:
            self.load_folder(name, loop, override)
        self._asked_for.add(name)

    def load_folder(
        self, name: str, loop: asyncio.AbstractEventLoop, override: str | None = None
    ) -> None:
        with self._name_locks[name]:
            if self.folders.is_own(name):
                override = override or self._overrides.get(name)
            elif not self.folders.has(name):
                known = suggest(name, self.folders.models())
                raise NotFoundError(f"no repository has a model {name!r}: {known}")
            elif name in self.catalog.in_code or (name in self._overrides and not override):
                # Triton would find the folder unchanged, and keep what took its place.
                self._force_reload(name)
            self._load(name, loop, override)

    def _force_reload(self, name: str) -> None:
        if not self.folders.mark_as_changed(name):
            self._unload(name, self._options.close_timeout)

    def _load_files(
        self, name: str, loop: asyncio.AbstractEventLoop, override: str | None, files: Files
    ) -> None:
        with self._name_locks[name]:
            if self.folders.has(name):
                raise AlreadyExistsError(
                    f"a repository has a model {name!r}: give these files another name"
                )
            with self.folders.installing(name, files, needs_config=bool(override)):
                self._load(name, loop, override)

    def _load_definition(self, model: Definition, loop: asyncio.AbstractEventLoop) -> None:
        for step in model.steps if isinstance(model, Ensemble) else ():
            if isinstance(step.model, Definition) and step.model.name not in self.catalog.configs:
                self._load_definition(step.model, loop)
        with self._name_locks[model.name], ExitStack() as stack:
            if not self.folders.has(model.name):  # Triton needs a real folder.
                stack.enter_context(self.folders.installing(model.name, {}, needs_config=True))
            config = stack.enter_context(self._loader.offer(model))
            self._load(model.name, loop, json.dumps(config), model)

    def _load(
        self,
        name: str,
        loop: asyncio.AbstractEventLoop,
        override: str | None,
        definition: Definition | None = None,
    ) -> None:
        self._loader.loops[name] = loop
        if name in self.catalog.configs:
            let_instances_settle()
        try:
            self._ask_triton_to_load(name, override)
            self._forget(name)
            if definition:
                self.catalog.in_code[name] = definition
            elif override:
                self._overrides[name] = override
            self._dismissed.discard(name)
        finally:
            self.catalog.refresh(name)

    def _ask_triton_to_load(self, name: str, override: str | None) -> None:
        def ask() -> None:
            with self._library.parameters([("config", override)] if override else []) as given:
                self._library.call("ServerLoadModelWithParameters", self._server, name, *given)

        self._log.follow_level(self._library)
        try:
            with self._log.capture_errors() as logged:
                ask()
        except TritonError as error:
            # Many config errors reach only the log, and those of its syntax only stderr.
            reason = str(error).strip()
            details = [line for line in logged if line.rpartition(": ")[2].strip() not in reason]
            if any("failed to read text proto" in line for line in logged):
                with capture_parse_errors() as parse_errors, suppress(TritonError):
                    ask()
                details += (f"config.pbtxt:{line}" for line in parse_errors)
            cause = self._loader.take_failure(name)
            kind = type(cause) if isinstance(cause, TritonError) else type(error)
            raise error_for(kind.code, "\n".join([reason, *details])) from cause

    def _forget(self, name: str) -> None:
        self.catalog.in_code.pop(name, None)
        self._overrides.pop(name, None)
        self._missing.discard(name)

    def follow_edit(self, name: str, loop: asyncio.AbstractEventLoop, *, is_newer: bool) -> None:
        """Loads a folder that has changed, unless the user has chosen otherwise for that name."""
        chosen = self._options.startup_models
        is_wanted = chosen is None or name in self._asked_for or name in self.catalog.configs
        with self._name_locks[name]:
            if not is_wanted or name in self._dismissed or name in self.catalog.in_code:
                return
            override = self._overrides.get(name)
            if not is_newer:  # Triton reloads only what is newer, and a rollback may not be.
                self._force_reload(name)
            self._load(name, loop, override)

    def follow_removal(self, name: str) -> None:
        with self._name_locks[name]:
            if name not in self.catalog.in_code:
                self._unload(name, self._options.close_timeout)

    def unregister(self, repository: Path, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        # Ensembles go first, so that their requests can finish.
        for name in self.catalog.ensembles_first(self.folders.models_in(repository)):
            with self._name_locks[name]:
                self._unload(name, deadline - time.monotonic())
        self.folders.unregister(repository)

    def unload(self, name: str, timeout: float, dependents: bool = False) -> None:
        deadline = time.monotonic() + timeout
        with self._name_locks[check_model_name(name)]:
            if name not in {*self.catalog.configs, *self._missing, *self.catalog.ambiguous}:
                known = suggest(name, self.catalog.configs)
                raise NotFoundError(f"no model {shorten(name)} is loaded: {known}")
            steps = self.catalog.steps(name) - self._asked_for if dependents else set()
            self._unload(name, timeout)
            self._dismissed.add(name)
            self._asked_for.discard(name)
        for step in self.catalog.ensembles_first(steps):
            loaded = [*self.catalog.configs]
            if step in loaded and not any(step in self.catalog.steps(each) for each in loaded):
                self.unload(step, deadline - time.monotonic())

    def _unload(self, name: str, timeout: float) -> None:
        """Refuses new requests, lets the others finish up to the deadline, and frees the model."""
        deadline = time.monotonic() + timeout
        # An ensemble owns nothing, and a request whose release it lost would pin it.
        awaited = [] if self.catalog.steps(name) else [name]
        with self.catalog.withholding(name):
            poll(lambda: self._dispatcher.is_idle(name), lambda: deadline)
            reason = f"model {name!r} was unloaded before the request finished"
            self._dispatcher.fail_calls(reason, name)
            end_sequences(self._loader.host, name)
            with unloading():
                self._library.call("ServerUnloadModel", self._server, name)
                if not poll(lambda: self.catalog.are_gone(awaited), lambda: deadline):
                    self._loader.fail_jobs(reason, name)
                    poll(lambda: self.catalog.are_gone(awaited), lambda: deadline + GRACE)
            if not self.folders.is_own(name):
                self._forget(name)
            elif name not in self.catalog.in_code:  # Nothing else would free its files.
                self._forget(name)
                self.folders.uninstall(name)

    def are_all_ready(self) -> bool:
        def is_failing(name: str) -> bool:
            return not self.catalog.is_ready(name) and name in self._dispatcher.routes

        if self._options.strict_readiness and (
            self.is_starting or self._missing or any(map(is_failing, self._dispatcher.routes))
        ):
            return False
        return bool(self._library.query("ServerIsReady", c_bool, self._server))

    def unload_all(self, reason: str) -> None:
        """Frees every model, however long its own code takes, so that stopping returns at once."""

        def wait_until_freed(*, but_ensembles: bool) -> None:
            def is_done() -> bool:
                self._loader.fail_jobs(reason)
                is_freed = self.catalog.are_all_freed(but_ensembles=but_ensembles)
                return is_freed and not self._loader.open_models

            poll(is_done, lambda: float("inf"))

        names = self.catalog.ensembles_first([*self.catalog.configs, *self.catalog.ambiguous])
        with unloading():
            for name in names:
                self._library.call("ServerUnloadModel", self._server, name)
            wait_until_freed(but_ensembles=True)
            # Newer cores release an ensemble's requests from other threads, a moment later.
            deadline = time.monotonic() + GRACE / 2
            poll(self.catalog.are_all_freed, lambda: deadline)
            self._dispatcher.reclaim()
            wait_until_freed(but_ensembles=False)
            poll(lambda: self.catalog.are_gone(names), lambda: float("inf"))


def _config_text(config: Mapping[str, Any]) -> str:
    try:
        return json.dumps({**config})
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"config: expected a mapping in the JSON form of Triton's config: {error}"
        ) from None
