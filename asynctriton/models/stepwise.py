"""`@stepwise`: a streaming model whose requests share each step, and come and go between steps."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidArgumentError, check_number
from ..spec import Spec
from .definition import NEVER_IDLE_MICROSECONDS
from .loading import Executor, LoadedDefinition
from .model import Model, _unwrap
from .steps import IterativeExecutor, StepExecutor

# Triton's slots for an iterative model. They outnumber ours, so that a paused request keeps nobody
# out, but stay below the 1,000 queued batches that a core other than the embedded one survives.
_SEQUENCES = 512


@dataclass(eq=False, repr=False, kw_only=True)
class StepwiseModel(Model):
    slots: int
    iterative: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("slots", self.slots, least=1)
        if self.is_async or inspect.isgeneratorfunction(self._body):
            raise InvalidArgumentError(
                f"the step of model {self.name!r} must be a plain function, with no async or yield"
            )

    @property
    def streams(self) -> bool:
        return True

    def create_executor(self, loaded: LoadedDefinition, kind: str, device: int) -> Executor:
        return (IterativeExecutor if self.iterative else StepExecutor)(loaded)

    def _scheduler_config(self) -> dict[str, Any]:
        if not self.iterative:
            return {}
        return {
            "sequence_batching": {
                "iterative_sequence": True,
                "max_sequence_idle_microseconds": NEVER_IDLE_MICROSECONDS,
                "oldest": {"max_candidate_sequences": max(_SEQUENCES // self.instances, 1)},
            }
        }


def stepwise(
    *,
    inputs: Mapping[str, Spec],
    outputs: Mapping[str, Spec],
    name: str | None = None,
    slots: int = 64,
    instances: int = 1,
    iterative: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Callable[[Callable[..., Any]], Model]:
    """Makes a streaming `Model` of a function, or a class, that takes one step for many requests.

    It is called again and again with up to `slots` of `ActiveRequest`, oldest first. A class may
    also have `start(request)`, `stop(request)` and `close()`. With `iterative`, every step of a
    request goes through Triton's sequence batcher.
    """

    def decorate(function: Callable[..., Any]) -> Model:
        own_name = getattr(_unwrap(function), "__name__", type(function).__name__)
        return StepwiseModel(
            own_name if name is None else name,
            function=function,
            inputs=inputs,
            outputs=outputs,
            slots=slots,
            instances=instances,
            iterative=iterative,
            config=config or {},
        )

    return decorate
