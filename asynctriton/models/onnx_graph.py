"""An open ONNX file: its tensors as `Spec`s, a way to run it, and whether it can be batched."""

import ctypes
import re
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidArgumentError, UnsupportedError, suggest
from ..spec import Spec
from .onnx_binding import ONNX_BFLOAT16, can_bind, on_host, run_on_gpu

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

type Arrays = dict[str, NDArray[Any]]

MAX_BATCH_SIZE = 1024
"""The rows that one request may have, unless a config says."""
BATCHING = {"preferred_batch_size": [64]}
"""Requests are joined only up to this, which bounds the memory of a run."""

_TYPE = re.compile(
    r"(optional\()?tensor\((bool|string|double|u?int(?:8|16|32|64)|b?float16|float)\)+"
)
_DTYPES: dict[str, Any] = {"float": "float32", "double": "float64", "string": str}
_POISONS = np.nan, np.inf, -np.inf, 0.0
_TRIAL_ROWS, _TRIAL_LENGTH, _TRIAL_SECONDS = 4, 32, 10


class Graph:
    def __init__(self, session: InferenceSession, gpu: int | None = None) -> None:
        self.session = session
        self.gpu = gpu
        self.inputs = _specs(session.get_inputs())
        """Here a shape has all its axes, the batch too. Of unknown rank, it is `()`."""
        self.outputs = _specs(session.get_outputs())
        self.overridable = _specs(session.get_overridable_initializers(), optional=True)
        for each in session.get_inputs():
            if each.name not in self.inputs:
                raise UnsupportedError(f"Triton has no type for input {each.name!r}, a {each.type}")
        if not self.outputs:
            raise UnsupportedError("the graph has no output of a type that Triton has")
        # onnxruntime has no numpy type for these, so they go as OrtValues.
        self._bfloat16 = {
            each.name
            for each in (*session.get_inputs(), *session.get_outputs())
            if "bfloat16" in each.type
        }

    def spec(self, role: str, name: str) -> Spec:
        known = self.outputs if role == "output" else self.inputs | self.overridable
        if name not in known:
            raise InvalidArgumentError(f"the graph has no {role} {name!r}: {suggest(name, known)}")
        return known[name]

    def row_spec(self, role: str, name: str, batched: bool) -> Spec:
        """A tensor as Triton sees it, without the batch axis."""
        spec = self.spec(role, name)
        if batched and spec.shape[:1] != (-1,):
            raise InvalidArgumentError(
                f"max_batch_size needs a first axis of any length, but the graph's {role} {name!r} "
                f"has the shape {spec.shape}"
            )
        return Spec(spec.dtype, spec.shape[batched:], spec.optional)

    def check(self, inputs: Mapping[str, Spec], outputs: Mapping[str, Spec], rows: int) -> None:
        """Refuses a declaration that the graph contradicts. `rows` is its max_batch_size."""
        for role, declared in ("input", inputs), ("output", outputs):
            for name, spec in declared.items():
                actual = self.spec(role, name)
                shape = ((rows if rows == 1 else -1,) if rows else ()) + spec.shape
                fits = len(shape) == len(actual.shape) and all(
                    theirs in (-1, ours) or (ours == -1 and role == "output")
                    for ours, theirs in zip(shape, actual.shape, strict=True)
                )
                if spec.datatype != actual.datatype or (actual.shape and not fits):
                    raise InvalidArgumentError(
                        f"{role} {name!r} is declared as {spec.triton_type} {shape}"
                        f"{', the first axis being the batch' * bool(rows)}, but the graph has "
                        f"{actual.triton_type} {actual.shape}"
                    )
        for name, spec in self.inputs.items():
            if name not in inputs and not spec.optional:
                raise InvalidArgumentError(f"the graph's input {name!r} is not declared")

    def run(self, outputs: list[str], inputs: Mapping[str, Any], options: Any = None) -> Arrays:
        # One string arrives as a plain str.
        feed = {
            name: np.array(value, object) if isinstance(value, str) else value
            for name, value in inputs.items()
        }
        try:
            if self.gpu is not None:
                specs = {name: self.outputs[name] for name in outputs}
                if can_bind(specs, feed):
                    return run_on_gpu(self.session, self.gpu, specs, feed, options)
                feed = on_host(feed)
            if self._bfloat16:
                return self._run_with_bfloat16(outputs, feed, options)
            return dict(zip(outputs, self.session.run(outputs, feed, options), strict=True))
        except Exception as error:
            if type(error).__name__ == "InvalidArgument":
                raise InvalidArgumentError(str(error)) from error
            raise

    def _run_with_bfloat16(self, outputs: list[str], feed: Arrays, options: Any) -> Arrays:
        from onnxruntime import OrtValue

        def wrap(name: str, array: NDArray[Any]) -> Any:
            if name in self._bfloat16:
                bits = array.view(np.uint16)
                return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ONNX_BFLOAT16)
            return OrtValue.ortvalue_from_numpy(array)

        def unwrap(name: str, value: Any) -> Any:
            if name in self._bfloat16:
                data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
                return np.frombuffer(data, self.outputs[name].dtype).reshape(value.shape())
            return value.numpy()

        wrapped = {name: wrap(name, array) for name, array in feed.items()}
        values = self.session.run_with_ort_values(outputs, wrapped, options)
        return {name: unwrap(name, value) for name, value in zip(outputs, values, strict=True)}

    def can_batch(self, outputs: list[str]) -> bool:
        """Whether the first axis holds independent rows, by the shapes and by a trial.

        A first axis of any length may be time, or be summed over, or share one quantisation scale.
        Joining requests would then change their answers.
        """
        specs = [*self.inputs.values(), *(self.spec("output", name) for name in outputs)]
        if not self.inputs or any(spec.shape[:1] != (-1,) for spec in specs):
            return False
        from onnxruntime import RunOptions

        options = RunOptions()
        # A Loop may never end on made-up inputs.
        timer = threading.Timer(_TRIAL_SECONDS, setattr, (options, "terminate", True))
        timer.daemon = True
        timer.start()
        try:
            random = np.random.default_rng(0)
            inputs = {name: _made_up(spec, random) for name, spec in self.inputs.items()}
            together = self.run(outputs, inputs, options)
            for row in range(_TRIAL_ROWS):
                rows = slice(row, row + 1)
                alone = self.run(outputs, {name: inputs[name][rows] for name in inputs}, options)
                if not all(_agree(alone[name], together[name][rows]) for name in outputs):
                    return False
            return not any(
                self._spills(outputs, inputs, together, poison, options) for poison in _POISONS
            )
        except Exception:
            return False  # The graph refuses such inputs, so nothing is known.
        finally:
            timer.cancel()

    def _spills(
        self, outputs: list[str], inputs: Arrays, usual: Arrays, poison: float, options: Any
    ) -> bool:
        """Whether an extreme first row changes the others, as through a clip to the largest."""
        floats = [name for name in inputs if "float" in inputs[name].dtype.name]
        if not floats:
            return False
        poisoned = inputs | {name: inputs[name].copy() for name in floats}
        for name in floats:
            poisoned[name][0] = poison
        try:
            changed = self.run(outputs, poisoned, options)
        except InvalidArgumentError:  # Such a request would fail, and harm no other.
            return False
        return not all(_agree(usual[name][1:], changed[name][1:]) for name in outputs)


def _specs(tensors: Iterable[Any], optional: bool = False) -> dict[str, Spec]:
    """Leaves out sequences, maps and the element types that Triton lacks."""
    specs = {}
    for each in tensors:
        if match := _TYPE.fullmatch(each.type):
            shape = [size if isinstance(size, int) and size > 0 else -1 for size in each.shape]
            specs[each.name] = Spec(
                _DTYPES.get(match[2]) or match[2], shape, optional or bool(match[1])
            )
    return specs


def _made_up(spec: Spec, random: np.random.Generator) -> NDArray[Any]:
    shape = _TRIAL_ROWS, *(_TRIAL_LENGTH if size == -1 else size for size in spec.shape[1:])
    if spec.dtype is str:
        return random.integers(1000, size=shape).astype(str).astype(object)
    if "float" in np.dtype(spec.dtype).name:
        return random.uniform(0.1, 1, shape).astype(spec.dtype)
    values = random.integers(2, size=shape)  # Valid as indices and as masks.
    values.reshape(_TRIAL_ROWS, -1)[:, 0] = [1, 0, 1, 1]
    return values.astype(spec.dtype)


def _agree(alone: NDArray[Any], together: NDArray[Any]) -> bool:
    if "float" not in alone.dtype.name or alone.shape != together.shape:
        return np.array_equal(alone, together)
    rounding = 1e-2 if alone.dtype.itemsize == 2 else 1e-4
    first, second = alone.astype(np.float64), together.astype(np.float64)
    return bool(np.allclose(first, second, rtol=0, atol=rounding * np.abs(first).max(initial=0)))
