"""From a vector for each token to one for each text."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asynctriton.errors import NotFoundError, UnsupportedError
from asynctriton.extras import needs_extra
from asynctriton.text.source import read_json

with needs_extra("text"):
    import safetensors.numpy

type Floats = NDArray[np.float32]
type Layer = Callable[[Floats], Floats]


def _weighted_mean(tokens: Floats, start: int) -> Floats:
    mean: Floats = np.average(tokens, 0, np.arange(1, len(tokens) + 1, dtype=np.float32) + start)
    return mean


# Each takes one text's tokens, of shape (length, width), and the position of the first.
POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "mean": lambda tokens, _: np.add.reduce(tokens) / len(tokens),
    "cls": lambda tokens, _: tokens[0],
    "lasttoken": lambda tokens, _: tokens[-1],
    "max": lambda tokens, _: tokens.max(0),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(0) / math.sqrt(len(tokens)),
    "weightedmean": _weighted_mean,
}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda vector: vector,
    "Tanh": np.tanh,
    "ReLU": lambda vector: np.maximum(vector, 0),
}


def normalize(vector: Floats) -> Floats:
    return vector / (math.sqrt(np.add.reduce(vector * vector)) or 1.0)


class Dense:
    """A linear layer after the pooling."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS or config.get("use_residual"):
            raise UnsupportedError(
                f"the Dense module in {folder} needs a residual or an activation other than "
                f"{list(_ACTIVATIONS)}"
            )
        if not (file := folder / "model.safetensors").is_file():
            raise NotFoundError(f"the model has no {file.name} in {folder}")
        weights = safetensors.numpy.load_file(file)
        self._weight = weights["linear.weight"].astype(np.float32)
        self._bias = weights.get("linear.bias", np.zeros(1)).astype(np.float32)
        self._activation = _ACTIVATIONS[activation]
        self.width = len(self._weight)

    def __call__(self, vector: Floats) -> Floats:
        # Not matmul, which would wake BLAS's threads and leave them spinning.
        return self._activation(np.vecdot(self._weight, vector) + self._bias)
