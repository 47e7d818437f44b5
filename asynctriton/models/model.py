"""`@model`: a function or a class, with the way that Triton is to schedule it."""

import functools
import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from ..devices import instance_kind
from ..errors import InvalidArgumentError, check_number, shorten
from ..spec import Spec
from .coroutines import AsyncBatchExecutor, AsyncGeneratorExecutor
from .definition import NEVER_IDLE_MICROSECONDS, OWN_BACKEND, Definition
from .functions import BatchExecutor
from .generators import GeneratorExecutor
from .loading import Executor, LoadedDefinition


@dataclass(eq=False, repr=False, kw_only=True)
class Model(Definition):
    """A function or a class that Triton can serve. `@model` makes one, and it stays callable."""

    function: Callable[..., Any]
    instances: int = 1
    """How many batches run at once. A class gets one object for each."""
    max_queue_delay: float = 0.0
    """Seconds that a request may wait for its batch to fill. By default it never does."""
    max_queue_size: int = 0
    """Requests that may queue before further ones are refused; 0 is no limit."""
    queue_timeout: float = 0.0
    """Seconds in the queue after which a request is refused; 0 is no limit."""
    priority_levels: int = 0
    """With levels, `priority=1` goes first, and a request without a priority last."""
    warmup: int = 0
    """How many requests of zeros each instance answers before the model is ready."""
    stateful: bool = False
    """Requests come in sequences, each with its own `state`."""
    max_sequences: int = 512
    """Sequences that may be open on each instance. Further ones wait."""
    device: str = "cpu"
    """With "cuda" or "cuda:N", the instances are that GPU's, and get their inputs as `Tensor`s."""
    processes: bool = False
    """Each instance runs in a process of its own, which is replaced if it dies."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "instances", "max_sequences":
            check_number(name, getattr(self, name), least=1)
        for name in "max_queue_size", "priority_levels":
            check_number(name, getattr(self, name))
        for name in "max_queue_delay", "queue_timeout":
            check_number(name, getattr(self, name), whole=False)
        self.warmup = int(self.warmup)
        instance_kind(self.device)
        if not callable(self.function):
            raise InvalidArgumentError(
                f"expected a function or class, got {shorten(self.function)}"
            )
        if self.stateful and (self.max_queue_size or self.queue_timeout or self.priority_levels):
            raise InvalidArgumentError(
                f"model {self.name!r} is stateful, so it can have no queue policy or priorities"
            )
        self.__doc__ = self.function.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The decorator took the function's name, so that name now leads here.
        with suppress(AttributeError, ImportError, ValueError):
            path = f"{self.function.__module__}:{self.function.__qualname__}"
            if pkgutil.resolve_name(path) is self:
                return pkgutil.resolve_name, (path,)
        return super().__reduce_ex__(protocol)

    @property
    def is_class(self) -> bool:
        return inspect.isclass(_unwrap(self.function))

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._body) or inspect.isasyncgenfunction(self._body)

    @property
    def streams(self) -> bool:
        return inspect.isgeneratorfunction(self._body) or inspect.isasyncgenfunction(self._body)

    @property
    def _body(self) -> Any:
        function = _unwrap(self.function)
        return function if inspect.isroutine(function) else inspect.unwrap(function.__call__)

    def create_executor(self, loaded: LoadedDefinition, kind: str, device: int) -> Executor:
        """What serves one of Triton's instances of this model."""
        if self.processes:
            from .workers.executor import FunctionWorkerExecutor  # Few programs need its imports.

            return FunctionWorkerExecutor(loaded, kind, device)
        if self.is_async:
            executor = AsyncGeneratorExecutor if self.streams else AsyncBatchExecutor
            return executor(loaded, on_gpu=kind == "GPU")
        return (GeneratorExecutor if self.streams else BatchExecutor)(loaded)

    def _own_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super()._own_config() | {
            "backend": OWN_BACKEND,
            "instance_group": [instance_kind(self.device) | {"count": self.instances}],
            "model_transaction_policy": {"decoupled": self.streams},
        }
        for tensor in config["input"]:
            tensor["allow_ragged_batch"] = self.max_batch_size > 0
        if self.warmup:
            config["model_warmup"] = [self._warmup_config()]
        return config | self._scheduler_config()

    def _scheduler_config(self) -> dict[str, Any]:
        delay = {"max_queue_delay_microseconds": _microseconds(self.max_queue_delay)}
        if self.stateful:
            return {
                "sequence_batching": {
                    # Triton's default of a second would end a sequence whose client is merely slow.
                    "max_sequence_idle_microseconds": NEVER_IDLE_MICROSECONDS,
                    "oldest": delay | {"max_candidate_sequences": self.max_sequences},
                }
            }
        has_policy = self.max_queue_size or self.queue_timeout or self.priority_levels
        if not has_policy and (self.max_batch_size <= 1 or self.streams):
            return {}
        return {
            "dynamic_batching": delay
            | {
                "priority_levels": self.priority_levels,
                "default_priority_level": self.priority_levels,
                "default_queue_policy": {
                    "max_queue_size": self.max_queue_size,
                    "default_timeout_microseconds": _microseconds(self.queue_timeout),
                },
            }
        }

    def _warmup_config(self) -> dict[str, Any]:
        inputs = {}
        for name, spec in self.inputs.items():
            tensor = spec.to_config(name)
            dims = [max(length, 1) for length in tensor["dims"]]
            inputs[name] = {"data_type": tensor["data_type"], "dims": dims, "zero_data": True}
        return {"name": "zeros", "batch_size": 1, "count": self.warmup, "inputs": inputs}


class ModelOptions(TypedDict, total=False):
    max_batch_size: int
    instances: int
    max_queue_delay: float
    max_queue_size: int
    queue_timeout: float
    priority_levels: int
    warmup: int
    stateful: bool
    max_sequences: int
    processes: bool
    cache: bool
    device: str
    config: Mapping[str, Any]


def model(
    *,
    inputs: Mapping[str, Spec],
    outputs: Mapping[str, Spec],
    name: str | None = None,
    **options: Unpack[ModelOptions],
) -> Callable[[Callable[..., Any]], Model]:
    """Makes a `Model` of a function, a generator or a class, which may be async.

    It is called with the inputs as keywords, and returns or yields a mapping of the outputs.
    """

    def decorate(function: Callable[..., Any]) -> Model:
        own_name = getattr(_unwrap(function), "__name__", type(function).__name__)
        chosen = own_name if name is None else name
        return Model(chosen, function=function, inputs=inputs, outputs=outputs, **options)

    return decorate


def _unwrap(function: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def _microseconds(seconds: float) -> int:
    return math.ceil(seconds * 1e6)
