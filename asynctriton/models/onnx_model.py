"""`onnx_model`: a `Model` from a bare ONNX file."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from ..cores import usable_cores
from ..errors import check_number
from ..spec import Spec
from .functions import BatchExecutor
from .loading import Executor, LoadedDefinition
from .model import Model, ModelOptions
from .onnx_graph import BATCHING, MAX_BATCH_SIZE, Arrays, Graph
from .onnx_session import Provider, onnx_session

_CORES_PER_INSTANCE = 8
"""Past this, more threads on one run gain less than another run does."""


@dataclass(frozen=True)
class OnnxFile:
    """How to run a file. It holds no session, so it pickles, and an unload frees the weights."""

    path: Path
    outputs: list[str]
    threads: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def open(self, instances: int = 1, kind: str = "CPU", device: int = 0) -> Graph:
        providers: list[Provider] = ["CPUExecutionProvider"]
        if kind == "GPU":
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device}))
        threads = self.threads or max(1, usable_cores() // instances)
        session = onnx_session(
            self.path, threads=threads, providers=providers, options=self.options
        )
        return Graph(session, device if kind == "GPU" else None)

    def __call__(self, /, **inputs: Any) -> Arrays:
        """Runs the file once, outside any server."""
        return self.open().run(self.outputs, inputs)


@dataclass(eq=False, repr=False, kw_only=True)
class OnnxModel(Model):
    function: OnnxFile

    def create_executor(self, loaded: LoadedDefinition, kind: str, device: int) -> Executor:
        graph = self.function.open(count_instances(loaded.config), kind, device)
        executor = BatchExecutor(loaded)
        executor.function = lambda **inputs: graph.run(self.function.outputs, inputs)
        return executor

    def _scheduler_config(self) -> dict[str, Any]:
        config = super()._scheduler_config()
        if "dynamic_batching" in config and self.max_batch_size == MAX_BATCH_SIZE:
            config["dynamic_batching"] |= BATCHING
        return config


def count_instances(config: dict[str, Any]) -> int:
    groups = config["instance_group"]
    return sum(group["count"] * max(1, len(group.get("gpus", ()))) for group in groups) or 1


def onnx_model(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    inputs: Mapping[str, Spec] | None = None,
    outputs: Mapping[str, Spec] | Iterable[str] | None = None,
    threads: int | None = None,
    session_options: Mapping[str, Any] | None = None,
    **options: Unpack[ModelOptions],
) -> Model:
    """A model with the file's inputs and outputs, batched if its rows are independent.

    `inputs` and `outputs` override what the file says of those tensors, and only the outputs
    named are served. `threads` is for each instance. Other options are `@model`'s.
    """
    if threads is not None:
        check_number("threads", threads, least=1)
    file = Path(path).absolute()
    graph = Graph(onnx_session(file, options=session_options))
    names = [outputs] if isinstance(outputs, str) else list(outputs or graph.outputs)
    declared = {"input": inputs or {}, "output": outputs if isinstance(outputs, Mapping) else {}}
    if "max_batch_size" not in options:
        options["max_batch_size"] = MAX_BATCH_SIZE if graph.can_batch(names) else 0
    options.setdefault("instances", math.ceil(usable_cores() / _CORES_PER_INSTANCE))
    batched = bool(options["max_batch_size"])

    def specs(role: str, names: Iterable[str]) -> dict[str, Spec]:
        return {
            each: declared[role].get(each) or graph.row_spec(role, each, batched) for each in names
        }

    model = OnnxModel(
        file.stem if name is None else name,
        function=OnnxFile(file, names, threads, dict(session_options or {})),
        inputs=as_text(specs("input", [*graph.inputs, *declared["input"]])),
        outputs=specs("output", names),
        **options,
    )
    graph.check(model.inputs, model.outputs, model.max_batch_size)
    return model


def as_text(inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """ONNX strings are text. Given bytes, onnxruntime would read their repr."""
    return {
        name: Spec(str, spec.shape, spec.optional) if spec.dtype is bytes else spec
        for name, spec in inputs.items()
    }
