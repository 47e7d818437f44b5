"""What Triton has loaded, with the dispatcher's routes kept in step. Every method blocks."""

import re
import threading
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool, c_int64, c_uint32, c_void_p

from . import _native, devices
from .core.library import Library
from .errors import TritonError
from .folders import Folders
from .metrics.text import label
from .models.definition import Definition
from .options import Options
from .reports import Json
from .routing import Config, build_route

_GAUGE_OF_EACH_MODEL = re.compile(r"^nv_inference_pending_request_count(\{.*\})", re.MULTILINE)


class Catalog:
    def __init__(
        self,
        library: Library,
        server: c_void_p,
        dispatcher: _native.Dispatcher,
        folders: Folders,
        our_backends: Container[str],
        options: Options,
    ) -> None:
        self._library = library
        self._server = server
        self._dispatcher = dispatcher
        self._folders = folders
        self._our_backends = our_backends
        self._options = options
        self.in_code: dict[str, Definition] = {}
        self.configs: dict[str, dict[int, Config]] = {}  # Of what is loaded, by version.
        self.ambiguous: set[str] = set()  # Loaded in several namespaces, so out of our reach.
        self._admissions: dict[tuple[str, int], _native.Admission] = {}
        self._ensembles: set[str] = set()  # Also those that have been unloaded.
        self._routing = threading.Lock()
        self._withheld: set[str] = set()
        self._left_over = self._unfreed()  # Stuck in a server that has closed.

    def config(self, name: str, version: int = -1) -> Config:
        config: Config = self._library.json(
            "ServerModelConfig", *self._model(name, version), c_uint32(1)
        )
        return config

    def is_ready(self, name: str, version: int = -1) -> bool:
        try:
            ready = self._library.query("ServerModelIsReady", c_bool, *self._model(name, version))
        except TritonError:  # Newer cores raise for a model that isn't loaded.
            return False
        return bool(ready)

    def statistics(self, name: str | None = None, version: int = -1) -> list[Json]:
        if name is not None:
            report = self._library.json("ServerModelStatistics", *self._model(name, version))
            return list(report["model_stats"])
        # Asked for all at once, Triton fails if one is unloading, or has a namespace.
        entries = []
        for each in sorted(self._dispatcher.routes):
            with suppress(TritonError):
                entries += self.statistics(each)
        return entries

    def steps(self, name: str) -> set[str]:
        """The models that an ensemble runs, at any depth."""
        direct = {
            step["model_name"]
            for config in self.configs.get(name, {}).values()
            for step in config.get("ensemble_scheduling", {}).get("step", ())
        }
        return direct.union(*map(self.steps, direct))

    def ensembles_first(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: -len(self.steps(name)))

    def are_gone(self, names: Iterable[str]) -> bool:
        return {entry["name"] for entry in self._in_state("UNLOADING")}.isdisjoint(names)

    def are_all_freed(self, *, but_ensembles: bool = False) -> bool:
        """Unlike the index, this sees a model that was replaced, or has lost its folder."""
        spared = [label("model", name) for name in self._ensembles if but_ensembles]
        unfreed = self._unfreed() - self._left_over
        return all(any(each in labels for each in spared) for labels in unfreed)

    def _unfreed(self) -> set[str]:
        return set(_GAUGE_OF_EACH_MODEL.findall(self._library.metrics(self._server)))

    @contextmanager
    def withholding(self, name: str) -> Iterator[None]:
        """Refuses the model's new requests during the block."""
        self._withheld.add(name)
        try:
            self.refresh(name)
            yield
        finally:
            self._withheld.discard(name)
            self.refresh(name)

    def refresh(self, changed: str) -> None:
        """Triton loads and unloads ensembles with their steps, so one change can reach many."""
        with self._routing:
            ready = self._ready_versions(changed)
            for name in self.configs.keys() - ready.keys():
                if not self.is_ready(name):
                    del self.configs[name]
            stale = {changed} | self.steps(changed) | (ready.keys() - self.configs.keys())
            for name in stale & ready.keys():
                with suppress(TritonError):  # Another thread is unloading it, and will refresh.
                    self.configs[name] = {each: self.config(name, each) for each in ready[name]}
            routes = self._dispatcher.routes
            self._dispatcher.routes = {
                name: self._route(name)
                if name in stale or name not in routes or self.steps(name)
                else routes[name]
                for name in self.configs.keys() - self._withheld
            }

    def _in_state(self, state: str) -> list[dict[str, str]]:
        with suppress(TritonError):  # There is no index once a repository's folder is deleted.
            return [entry for entry in self._folders.index() if entry.get("state") == state]
        return []

    def _ready_versions(self, changed: str) -> dict[str, list[int]]:
        ready = defaultdict(list)
        for entry in self._in_state("READY"):
            ready[entry["name"]].append(int(entry["version"]))
        if changed not in ready:  # The index leaves out a model whose name two folders have.
            with suppress(TritonError):
                metadata = self._library.json("ServerModelMetadata", *self._model(changed, -1))
                ready[changed] = list(map(int, metadata["versions"]))
        if self._options.namespacing:
            self.ambiguous = {name for name in ready if not self.is_ready(name)}
        return {name: each for name, each in ready.items() if each and name not in self.ambiguous}

    def _model(self, name: str, version: int) -> tuple[object, ...]:
        return self._server, name, c_int64(version)

    def _route(self, name: str) -> _native.Route:
        steps = [each for step in self.steps(name) for each in self.configs.get(step, {}).values()]
        if steps:
            self._ensembles.add(name)
        return build_route(
            self.configs[name],
            steps,
            self.in_code.get(name),
            self._admission(name, [*self.configs[name].values(), *steps]),
            self._our_backends,
            self._options,
            devices.gpu_inputs(name, self.configs),
        )

    def _admission(self, name: str, reached: list[Config]) -> _native.Admission:
        options = self._options
        # Past an ensemble's own limit, newer cores would block the thread that submits.
        limits = (
            each.get("ensemble_scheduling", {}).get("max_inflight_requests") for each in reached
        )
        limit = min([options.max_in_flight, *filter(None, limits)])
        new = _native.Admission(limit, options.max_bytes_in_flight, options.max_waiting)
        return self._admissions.setdefault((name, limit), new)
