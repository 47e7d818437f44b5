"""Pipelines of models, which Triton runs without a trip through the caller."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..errors import InvalidArgumentError
from ..spec import Spec
from .definition import Definition, check_model_name


@dataclass(frozen=True)
class Step:
    """One model in an ensemble.

    `inputs` and `outputs` map the model's names to the ensemble's tensors. For a model made in
    code, a name that is left out maps to itself.
    """

    model: str | Definition
    _: KW_ONLY
    inputs: Mapping[str, str] | None = None
    outputs: Mapping[str, str] | None = None
    version: int = -1

    def to_config(self, available: set[str], needed: set[str]) -> dict[str, Any]:
        name = self.model.name if isinstance(self.model, Definition) else self.model
        return {
            "model_name": check_model_name(name),
            "model_version": self.version,
            "input_map": self.input_map(available),
            "output_map": {key: to for key, to in self.output_map().items() if to in needed},
        }

    def input_map(self, available: set[str]) -> dict[str, str]:
        own = self.model.inputs if isinstance(self.model, Definition) else {}
        implied = (name for name, spec in own.items() if name in available or not spec.optional)
        return _with_identity(implied, self.inputs)

    def output_map(self) -> dict[str, str]:
        own = self.model.outputs if isinstance(self.model, Definition) else {}
        return _with_identity(own, self.outputs)


@dataclass(eq=False, repr=False, kw_only=True)
class Ensemble(Definition):
    """Models joined by the names of their tensors. The steps must be loaded first."""

    steps: Sequence[Step]

    def _own_config(self) -> dict[str, Any]:
        available = set(self.inputs).union(*(step.output_map().values() for step in self.steps))
        needed = set(self.outputs).union(
            *(step.input_map(available).values() for step in self.steps)
        )
        return super()._own_config() | {
            "platform": "ensemble",
            "ensemble_scheduling": {
                "step": [step.to_config(available, needed) for step in self.steps]
            },
        }


def ensemble(
    name: str,
    steps: Iterable[Step | Definition],
    *,
    inputs: Mapping[str, Spec],
    outputs: Mapping[str, Spec],
    max_batch_size: int = 0,
    cache: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Ensemble:
    """Declares a pipeline. A step runs once the tensors that it reads exist."""
    listed = [step if isinstance(step, Step) else Step(step) for step in steps]
    if not listed:
        raise InvalidArgumentError(f"ensemble {name!r} has no steps")
    return Ensemble(
        name,
        steps=listed,
        inputs=inputs,
        outputs=outputs,
        max_batch_size=max_batch_size,
        cache=cache,
        config=config or {},
    )


def _with_identity(names: Iterable[str], renamed: Mapping[str, str] | None) -> dict[str, str]:
    return {name: name for name in names} | dict(renamed or {})
