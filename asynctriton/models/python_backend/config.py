"""The config that `auto_complete_config` fills in."""

import json
from collections.abc import Mapping
from typing import Any

_REQUIRED = {"name", "data_type", "dims"}


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if self._config["max_batch_size"] > max_batch_size:
            raise ValueError(
                f"the config has a max_batch_size of {self._config['max_batch_size']}, "
                f"but auto_complete_config allows only {max_batch_size}"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in self._config.keys() & {"sequence_batching", "ensemble_scheduling"}:
            raise ValueError(f"the config has {scheduler}, so it can't have dynamic_batching")
        self._config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, _REQUIRED | {"optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"expected only 'decoupled', got {list(transaction_policy_dict)}")
        policy = self._config.setdefault("model_transaction_policy", {})
        _fill("model_transaction_policy", policy, transaction_policy_dict, unset=[None])

    def _add(self, role: str, tensor: Mapping[str, Any], allowed: set[str]) -> None:
        if not _REQUIRED <= tensor.keys() <= allowed:
            raise ValueError(
                f"an {role} needs {sorted(_REQUIRED)} and may have only {sorted(allowed)}, "
                f"got {dict(tensor)}"
            )
        given = dict(tensor, dims=[int(length) for length in tensor["dims"]])
        for known in self._config[role]:
            if known["name"] == given["name"]:
                label = f"{role} {given['name']!r}"
                return _fill(label, known, given, unset=[None, "TYPE_INVALID", [], False])
        self._config[role].append(given)


def _fill(label: str, known: dict[str, Any], given: Mapping[str, Any], unset: list[Any]) -> None:
    for key, value in given.items():
        if known.get(key) not in [*unset, value]:
            raise ValueError(
                f"{label}: the config has a {key} of {known[key]}, "
                f"but auto_complete_config gives {value}"
            )
    known.update(given)
