"""`backend: "onnxruntime"` folders, on the onnxruntime package."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from .. import _native
from ..cores import usable_cores
from ..errors import InvalidArgumentError, UnsupportedError, shorten
from ..extras import needs_extra
from ..spec import Spec
from .functions import BatchExecutor
from .loading import Executor, LoadedDefinition, LoadedModel, signature_from
from .model import Model
from .onnx_graph import BATCHING, MAX_BATCH_SIZE, Arrays, Graph
from .onnx_model import OnnxFile, as_text, count_instances

with needs_extra("onnx"):
    from onnxruntime import ExecutionMode, GraphOptimizationLevel

_LEVELS = {
    -1: GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: GraphOptimizationLevel.ORT_DISABLE_ALL,
}
_ROLES = "input", "output"


class LoadedOnnx(LoadedModel):
    check_outputs = False  # They were checked against the graph, whose ranks may be unknown.
    model: Model

    def complete(self) -> dict[str, Any] | None:
        config = self.config
        _refuse_unsupported(config)
        path = self.folder / str(self.version) / (config["default_model_filename"] or "model.onnx")
        threads, options = _session_settings(config)
        file = OnnxFile(path / "model.onnx" if path.is_dir() else path, [], threads, options)
        graph = file.open(count_instances(config))
        self._spare = [graph]  # For the first instance.
        if has_gaps := _has_gaps(config):
            _fill_gaps(config, graph)

        inputs, outputs = (
            {each["name"]: Spec.from_config(each, reshaped=True) for each in config[role]}
            for role in _ROLES
        )
        controls = config.get("sequence_batching", {}).get("control_input", ())
        batched = config["max_batch_size"] > 0
        supplied = {
            each["name"]: graph.row_spec("input", each["name"], batched) for each in controls
        }
        graph.check(inputs | supplied, outputs, config["max_batch_size"])
        for name, spec in inputs.items():
            if not batched and spec.shape == (1,) and not graph.spec("input", name).shape:
                inputs[name] = Spec(spec.dtype, (), spec.optional)  # A config can't say "scalar".
        self._file = replace(file, outputs=list(outputs))
        self.states: dict[Any, Any] = {}
        self.model = Model(
            self.name,
            function=self._file,
            inputs=as_text(inputs),
            outputs=outputs,
            stateful="sequence_batching" in config,
        )
        return config if has_gaps else None

    @cached_property
    def signature(self) -> _native.Signature:
        return signature_from(self.config, self.version, self.model, inside=True, checked=False)

    def start_instance(self, name: str, kind: str, device: int) -> Executor:
        try:
            graph = self._spare.pop()  # Triton may start several instances at once.
        except IndexError:
            graph = None
        if graph is None or kind == "GPU":
            graph = self._file.open(count_instances(self.config), kind, device)

        def run(**inputs: Any) -> Arrays:
            arrays = graph.run(self._file.outputs, inputs)
            return {name: each if each.ndim else each.reshape(1) for name, each in arrays.items()}

        executor = BatchExecutor(cast(LoadedDefinition, self))
        executor.function = run
        return executor


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for field, value in {
        "batch_input": config.get("batch_input"),
        "batch_output": config.get("batch_output"),
        "sequence_batching.state": config.get("sequence_batching", {}).get("state"),
        "model_operations": config.get("model_operations", {}).get("op_library_filename"),
        "decoupled": config.get("model_transaction_policy", {}).get("decoupled"),
    }.items():
        if value:
            raise UnsupportedError(f"asynctriton's onnxruntime backend does not support {field}")


def _session_settings(config: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """The threads and session options that the parameters of NVIDIA's backend ask for."""
    given = {key: each["string_value"] for key, each in config["parameters"].items()}

    def number(key: str, default: int) -> int:
        text = given.get(key, str(default)).strip().lower()
        if not (digits := {"true": "1", "false": "0"}.get(text, text)).isdecimal():
            raise InvalidArgumentError(f"parameter {key!r}: expected a number, got {shorten(text)}")
        return int(digits)

    level = config.get("optimization", {}).get("graph", {}).get("level")
    modes = ExecutionMode.ORT_SEQUENTIAL, ExecutionMode.ORT_PARALLEL
    options = {key: value for key, value in given.items() if key.startswith("session.")} | {
        "inter_op_num_threads": number("inter_op_thread_count", 0) or usable_cores(),
        "execution_mode": modes[bool(number("execution_mode", 0))],
        "enable_cpu_mem_arena": bool(number("enable_mem_arena", 1)),
        "enable_mem_pattern": bool(number("enable_mem_pattern", 1)),
        "graph_optimization_level": _LEVELS.get(level, GraphOptimizationLevel.ORT_ENABLE_ALL),
    }
    return number("intra_op_thread_count", 0) or None, options


def _has_gaps(config: dict[str, Any]) -> bool:
    return not all(
        config[role]
        and all(each["dims"] and each["data_type"] != "TYPE_INVALID" for each in config[role])
        for role in _ROLES
    )


def _fill_gaps(config: dict[str, Any], graph: Graph) -> None:
    named = {each["name"] for each in config["input"]}
    config["input"] += [{"name": name} for name in graph.inputs if name not in named]
    controls = config.get("sequence_batching", {}).get("control_input", ())
    supplied = {each["name"] for each in controls}
    config["input"] = [each for each in config["input"] if each["name"] not in supplied]
    config["output"] = config["output"] or [{"name": name} for name in graph.outputs]

    has_scheduler = bool(config.keys() & {"dynamic_batching", "sequence_batching"})
    if not config["max_batch_size"] and _implies_batching(config, graph):
        config["max_batch_size"] = MAX_BATCH_SIZE
        if not has_scheduler:
            config["dynamic_batching"] = BATCHING
    elif config["max_batch_size"] > 1 and not has_scheduler:
        config["dynamic_batching"] = {}

    for role in _ROLES:
        for tensor in config[role]:
            spec = graph.row_spec(role, tensor["name"], config["max_batch_size"] > 0)
            found = spec.to_config(tensor["name"])
            if tensor.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
                tensor["data_type"] = found["data_type"]
            if not tensor.get("dims"):
                tensor["dims"] = found["dims"]
                if not spec.shape and config["max_batch_size"]:
                    tensor["reshape"] = {"shape": []}
                if role == "input":
                    tensor["optional"] = tensor.get("optional") or spec.optional


def _implies_batching(config: dict[str, Any], graph: Graph) -> bool:
    tensors = [(each, graph.spec(role, each["name"])) for role in _ROLES for each in config[role]]
    for tensor, spec in tensors:
        if tensor.get("dims") and spec.shape:  # Then the config has chosen.
            return len(tensor.get("reshape", {}).get("shape", tensor["dims"])) < len(spec.shape)
    # With batches, Triton would give a tensor of shape (rows,) another axis.
    return all(len(spec.shape) > 1 for _, spec in tensors) and graph.can_batch(
        [each["name"] for each in config["output"]]
    )
