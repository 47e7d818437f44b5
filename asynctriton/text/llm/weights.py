"""Reads a model's tensors from one safetensors file or from its shards."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from asynctriton.errors import InvalidArgumentError, NotFoundError, UnsupportedError
from asynctriton.text.source import read_json

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Weights:
    def __init__(self, folder: Path) -> None:
        names = {"model.safetensors"}
        if not (folder / "model.safetensors").exists():
            index = read_json(folder / "model.safetensors.index.json", required=False)
            names = set(index.get("weight_map", {}).values()) or names
        self._files: dict[str, Any] = {}
        for name in names:
            file = _open(folder / name)
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """A copy of one tensor, in the dtype that the file has."""
        if name not in self:
            raise InvalidArgumentError(f"the model's weights lack {name}")
        header = self._files[name].get_slice(name)
        if header.get_dtype() not in _DTYPES:
            raise UnsupportedError(f"{name} is {header.get_dtype()}, not {' or '.join(_DTYPES)}")
        if (found := tuple(header.get_shape())) != shape:
            raise InvalidArgumentError(f"{name} has shape {found}, but config.json implies {shape}")
        return np.asarray(self._files[name].get_tensor(name))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except FileNotFoundError:
        raise NotFoundError(f"the model has no {path.name} in {path.parent}") from None
    except SafetensorError as error:
        raise InvalidArgumentError(
            f"{path} is cut short, a Git LFS pointer or not a safetensors file: {error}"
        ) from None
