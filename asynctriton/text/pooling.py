"""From a vector for each token to one for each text."""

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


def _sum(tokens: Floats, weights: Floats) -> Floats:
    # Not matmul, which would wake BLAS's threads and leave them spinning.
    total: Floats = np.einsum("rtw,rt->rw", tokens, weights)
    return total


def _total(weights: Floats) -> Floats:
    return np.maximum(weights.sum(1, keepdims=True), np.float32(1e-9))


def _mean(tokens: Floats, weights: Floats) -> Floats:
    return _sum(tokens, weights / _total(weights))


def _positions(mask: Floats) -> Floats:
    return mask * np.arange(1, mask.shape[1] + 1, dtype=np.float32)


# Each takes tokens of shape (rows, length, width), and a mask with 1 for the tokens that count.
POOLINGS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "mean": _mean,
    "cls": lambda tokens, mask: tokens[np.arange(len(mask)), mask.argmax(1)],
    "lasttoken": lambda tokens, mask: tokens[np.arange(len(mask)), _positions(mask).argmax(1)],
    "max": lambda tokens, mask: tokens.max(1, initial=-1e9, where=mask[..., None] > 0),
    "mean_sqrt_len_tokens": lambda tokens, mask: _sum(tokens, mask / np.sqrt(_total(mask))),
    "weightedmean": lambda tokens, mask: _mean(tokens, _positions(mask)),
}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda vectors: vectors,
    "Tanh": np.tanh,
    "ReLU": lambda vectors: np.maximum(vectors, 0),
}


def normalize(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("rw,rw->r", vectors, vectors))
    unit: Floats = vectors / np.maximum(lengths, 1e-12)[:, None]
    return unit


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

    def __call__(self, vectors: Floats) -> Floats:
        return self._activation(np.einsum("rw,ow->ro", vectors, self._weight) + self._bias)
