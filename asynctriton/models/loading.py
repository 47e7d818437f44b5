"""Our backend's side of loading: which Python serves a model that Triton asks for."""

import asyncio
import itertools
import pkgutil
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from .. import _native
from ..errors import InvalidArgumentError
from ..spec import Spec
from .definition import OWN_BACKEND, Definition
from .host import Host

if TYPE_CHECKING:
    from .model import Model

# Imported only when a model needs them.
BACKENDS = {
    OWN_BACKEND: f"{__name__}:LoadedDefinition",
    "onnxruntime": f"{__package__}.onnx_folder:LoadedOnnx",
    "python": f"{__package__}.python_backend.backend:load",
}
_TOKEN = "asynctriton_definition"
_tokens = itertools.count()


class Executor(Protocol):
    """One of Triton's instances of a model."""

    def execute(self, jobs: list[_native.Job]) -> None:
        """Answers a batch, now or later. If it raises, the unanswered jobs fail with that."""

    def close(self) -> None: ...


class LoadedModel:
    """One version of a model, from Triton's load to its unload. Each backend has a subclass."""

    check_outputs = True

    def __init__(
        self, loader: Loader, name: str, version: int, folder: Path, config: dict[str, Any]
    ) -> None:
        self.loader = loader
        self.host = loader.host
        self.name = name
        self.version = version
        self.folder = folder
        self.config = config
        self._loaded_from = loader.loops.get(name)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where async code runs: the loop that loaded the model, or ours once that has stopped."""
        loop = self._loaded_from
        return loop if loop and loop.is_running() else self.host.loop

    @property
    def takes_tensors(self) -> bool:
        """Whether its GPU instances get their inputs on the GPU. A model.py has to ask."""
        only_host = self.config["parameters"].get("FORCE_CPU_ONLY_INPUT_TENSORS", {})
        return bool(self.config["backend"] != "python" or only_host.get("string_value") == "no")

    @property
    def blocks_on_calls(self) -> bool:
        """Whether an instance serves nothing else while it waits for another model."""
        return not self.signature.decoupled

    @property
    def instance_count(self) -> int:
        return sum(group["count"] for group in self.config["instance_group"])

    def serves(self, name: str, version: int | None) -> bool:
        route = self.host.dispatcher.routes.get(name) if name == self.name else None
        return route is not None and self.version == (version or route.latest.version)

    def wait_for[T](self, awaitable: Awaitable[T]) -> T:
        """Runs the model's async code from one of Triton's threads."""
        return self.host.block_on(awaitable, self.loop)

    @cached_property
    def signature(self) -> _native.Signature:
        return signature_from(self.config, self.version, inside=True, checked=self.check_outputs)

    def complete(self) -> dict[str, Any] | None:
        """The config with its gaps filled, if there were any."""
        return None

    def start_instance(self, name: str, kind: str, device: int) -> Executor:
        raise NotImplementedError

    def complete_config(self) -> dict[str, Any] | None:
        with self.loader.recording_failure(self.name):
            return self.complete()

    def create_instance(self, name: str, kind: str, device: int) -> Executor:
        with self.loader.recording_failure(self.name):
            return self.start_instance(name, kind, device)

    def close(self) -> None:
        """Called after the instances have closed."""
        self.loader.open_models.discard(self)


class LoadedDefinition(LoadedModel):
    def __init__(
        self, loader: Loader, name: str, version: int, folder: Path, config: dict[str, Any]
    ) -> None:
        super().__init__(loader, name, version, folder, config)
        model = loader.offered.get(config["parameters"].get(_TOKEN, {}).get("string_value"))
        if model is None:
            raise InvalidArgumentError(f"the backend {OWN_BACKEND!r} runs only models made in code")
        self.model = cast("Model", model)
        self.states: dict[int | str | None, dict[str, Any]] = {}  # By sequence id.
        self.executors: list[Any] = []

    @property
    def blocks_on_calls(self) -> bool:
        return not self.model.is_async

    @cached_property
    def signature(self) -> _native.Signature:
        return signature_from(self.config, self.version, self.model, inside=True)

    def start_instance(self, name: str, kind: str, device: int) -> Executor:
        return self.model.create_executor(self, kind, device)


class Loader:
    def __init__(self, host: Host, backends: set[str]) -> None:
        self.host = host
        self.backends = backends  # The names that we serve.
        self.loops: dict[str, asyncio.AbstractEventLoop] = {}
        self.offered: dict[str, Definition] = {}
        self.open_models: set[LoadedModel] = set()
        self._failures: dict[str, BaseException] = {}

    @contextmanager
    def offer(self, definition: Definition) -> Iterator[dict[str, Any]]:
        """A config by which `load` finds the definition. Being new, it also forces a reload."""
        token = str(next(_tokens))
        config = definition.triton_config()
        config["parameters"] = config.get("parameters", {}) | {_TOKEN: {"string_value": token}}
        self.offered[token] = definition
        try:
            yield config
        finally:
            del self.offered[token]

    def load(self, name: str, version: int, folder: str, config: dict[str, Any]) -> LoadedModel:
        with self.recording_failure(name):
            kind = pkgutil.resolve_name(BACKENDS[config["backend"]])
            loaded: LoadedModel = kind(self, name, version, Path(folder), config)
        self.open_models.add(loaded)
        return loaded

    @contextmanager
    def recording_failure(self, name: str) -> Iterator[None]:
        """Triton passes on only a message, and the caller should get the traceback too."""
        try:
            yield
        except BaseException as error:
            self._failures[name] = error
            raise

    def take_failure(self, name: str) -> BaseException | None:
        return self._failures.pop(name, None)

    def fail_jobs(self, reason: str, name: str | None = None) -> None:
        models = {each for each in self.open_models.copy() if name in (None, each.name)}
        _native.fail_jobs(models, reason)


def signature_from(
    config: dict[str, Any],
    version: int,
    definition: Definition | None = None,
    *,
    inside: bool = False,
    checked: bool = True,
) -> _native.Signature:
    """A definition knows what Triton's config can't say: scalars, text and optional outputs."""

    def specs(role: str) -> dict[str, Spec]:
        declared = getattr(definition, f"{role}s", {})
        return {
            tensor["name"]: declared.get(tensor["name"])
            or Spec.from_config(tensor, reshaped=inside)
            for tensor in config[role]
        }

    tensors = config["input"] + config["output"]
    return _native.Signature(
        config["name"],
        version,
        specs("input"),
        specs("output"),
        max_batch_size=config["max_batch_size"],
        decoupled=config.get("model_transaction_policy", {}).get("decoupled", False),
        iterative=config.get("sequence_batching", {}).get("iterative_sequence", False),
        unbatched={tensor["name"] for tensor in tensors if tensor.get("is_shape_tensor")},
        check_outputs=checked,
    )
