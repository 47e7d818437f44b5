"""What every model made in code has: a name, tensors, and the Triton config they amount to."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..errors import InvalidArgumentError, check_number, shorten
from ..spec import Spec

NEVER_IDLE_MICROSECONDS = 365 * 24 * 3600 * 10**6
OWN_BACKEND = "asynctriton"
_NAME = re.compile(r"[^./\0\ud800-\udfff][^/\0\ud800-\udfff]*")


def check_model_name(name: object) -> str:
    """A model's name is also its folder's."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name.encode()) > 255:
        raise InvalidArgumentError(
            "expected a model's name of 1 to 255 bytes, with no '/' or NUL and no leading '.', "
            f"got {shorten(name)}"
        )
    return name


@dataclass(eq=False, repr=False)
class Definition:
    """A model that `Server` can load without a folder."""

    name: str
    _: KW_ONLY
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    max_batch_size: int = 0
    cache: bool = False
    """Equal requests get the same answer, so the server's `response_cache` may give it."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Any other fields of Triton's model config, as in its JSON form. They win over ours."""

    def __post_init__(self) -> None:
        check_model_name(self.name)
        check_number("max_batch_size", self.max_batch_size)
        for role, specs in ("inputs", self.inputs), ("outputs", self.outputs):
            if not isinstance(specs, Mapping) or not all(
                isinstance(name, str) and name.isprintable() and name and isinstance(spec, Spec)
                for name, spec in specs.items()
            ):
                raise InvalidArgumentError(
                    f"{role} of model {self.name!r}: expected a mapping of names to Spec, "
                    f"got {shorten(specs)}"
                )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {list(self.inputs)} -> {list(self.outputs)}>"

    def triton_config(self) -> dict[str, Any]:
        return _merge(self._own_config(), self.config)

    def _own_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "max_batch_size": self.max_batch_size,
            "response_cache": {"enable": self.cache},
            "input": [
                spec.to_config(name) | {"optional": spec.optional}
                for name, spec in self.inputs.items()
            ],
            "output": [spec.to_config(name) for name, spec in self.outputs.items()],
        }


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_nest = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_nest else value
    return merged
