"""`Server`'s methods that load and unload models."""

import asyncio
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .base import ServerBase
from .core.library import PathLike
from .core.log import logger
from .errors import TritonError, UnsupportedError
from .folders import Files
from .models.definition import Definition
from .models.ensemble import Ensemble
from .repository import Repository
from .watcher import Watcher


class ModelControl(ServerBase):
    async def load(
        self,
        model: str | Definition,
        *,
        config: Mapping[str, Any] | None = None,
        files: Files | None = None,
    ) -> None:
        """Loads a model of a repository by name, one made in code, or one from `files`.

        `config`, in Triton's JSON form, takes the place of config.pbtxt. `files` is the model's
        whole folder, by relative path. A loaded model of that name is replaced, and goes on
        serving until then.
        """
        repository = self._changeable()
        await self._use(repository.load, model, asyncio.get_running_loop(), config, files)

    async def unload(
        self, name: str, *, timeout: float | None = None, dependents: bool = False
    ) -> None:
        """Lets the model's requests finish for `timeout` seconds, fails the rest, and frees it.

        `dependents` also unloads an ensemble's steps, except those that another ensemble uses or
        that were asked for by name.
        """
        repository = self._changeable()
        await self._use(repository.unload, name, self._timeout(timeout), dependents)

    async def register(
        self, repository: PathLike, *, names: Mapping[str, str] | None = None
    ) -> list[str]:
        """Adds a repository, and returns the names by which its models can now be loaded.

        `names` gives some of its folders a model's name other than their own.
        """
        folders = self._changeable().folders
        return await self._use(folders.register, Path(repository).absolute(), names or {})

    async def unregister(self, repository: PathLike, *, timeout: float | None = None) -> None:
        """Unloads a repository's models, as `unload` does, and forgets it."""
        unregister = self._changeable().unregister
        await self._use(unregister, Path(repository).absolute(), self._timeout(timeout))

    def _changeable(self) -> Repository:
        repository = self._started().repository
        if self.options.namespacing and not repository.is_starting:
            raise UnsupportedError(
                "with namespacing, the models are fixed once the server has started: "
                "Triton's lookup of a name is then unsafe during a load or an unload"
            )
        return repository

    async def _load_at_start(self, in_code: Mapping[str, Definition]) -> None:
        engine = self._started()
        loop = asyncio.get_running_loop()
        watcher = await self._use(Watcher, engine, loop) if self.options.watch else None
        names = await self._use(engine.repository.begin_start, in_code, loop)
        # Steps come before the ensembles that use them.
        for model in in_code.values():
            if not isinstance(model, Ensemble):
                await self.load(model)
        # With namespaces, the core's table of names can't be read while it loads.
        threads = 1 if self.options.namespacing else min(self.options.load_threads, len(names))
        waiting = iter(names)
        failure = None
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(threads):
                    group.create_task(self._load_each(waiting))
        except ExceptionGroup as failures:
            failure = failures.exceptions[0]
        if failure:
            raise failure
        for model in in_code.values():
            if isinstance(model, Ensemble):
                await self.load(model)
        engine.repository.is_starting = False
        if watcher:
            watcher.start()

    async def _load_each(self, names: Iterator[str]) -> None:
        for name in names:
            repository = self._started().repository
            try:
                await self._use(repository.load_folder, name, asyncio.get_running_loop())
            except TritonError as error:
                if not self.options.skip_failed_models:
                    raise
                logger.error("model %r is left out: %s", name, error)
