"""From the configs of a loaded model and its steps, to what its requests need to know."""

from collections.abc import Container
from typing import Any, Literal

from . import _native
from .cache import cache_entries
from .models.definition import NEVER_IDLE_MICROSECONDS, OWN_BACKEND, Definition
from .models.loading import signature_from
from .options import Options

type Config = dict[str, Any]


def build_route(
    versions: dict[int, Config],
    steps: list[Config],
    definition: Definition | None,
    admission: _native.Admission,
    our_backends: Container[str],
    options: Options,
    gpu_inputs: frozenset[str],
) -> _native.Route:
    latest = versions[max(versions)]
    reached = [*versions.values(), *steps]
    sequenced = [each for each in reached if "sequence_batching" in each]
    is_stateful = bool(sequenced)
    return _native.Route(
        [signature_from(config, version, definition) for version, config in versions.items()],
        admission,
        reaches_our_backend=any(each["backend"] in our_backends for each in reached),
        is_stateful=is_stateful,
        has_text_ids=any(map(_has_text_ids, reached)),
        never_idles_out=is_stateful and all(map(_is_our_stateful_model, sequenced)),
        cancelling=_cancelling(latest, steps, our_backends),
        drops_parameters=bool(steps) and not is_stateful,
        has_labels=any(out.get("label_filename") for each in reached for out in each["output"]),
        priority_levels=int(latest.get("dynamic_batching", {}).get("priority_levels", 0)),
        cache_entries=0 if is_stateful else cache_entries(latest, options),
        gpu_inputs=gpu_inputs,
    )


def _cancelling(
    config: Config, steps: list[Config], our_backends: Container[str]
) -> Literal["at once", "on response", "never"]:
    # An ensemble leaks its request, and pins its steps, if one ends in an error while another runs.
    # A cancel is such an error, so only an ensemble that might not end otherwise gets one.
    if steps:
        might_not_end = any(_streams_natively(step, our_backends) for step in steps)
        return "at once" if might_not_end else "never"
    # An iterative sequence loses the slot of a request that it finds cancelled in its own queue.
    if config.get("sequence_batching", {}).get("iterative_sequence"):
        return "on response" if _streams_natively(config, our_backends) else "never"
    return "at once"


def _is_our_stateful_model(config: Config) -> bool:
    """As `@model(stateful=True)` makes it, with no timeout and no input that carries the id."""
    sequencing = config["sequence_batching"]
    return (
        config["backend"] == OWN_BACKEND
        and int(sequencing["max_sequence_idle_microseconds"]) >= NEVER_IDLE_MICROSECONDS
        and not (sequencing.get("control_input") or sequencing.get("iterative_sequence"))
    )


def _has_text_ids(config: Config) -> bool:
    return any(
        (control["kind"], control.get("data_type")) == ("CONTROL_SEQUENCE_CORRID", "TYPE_STRING")
        for tensor in config.get("sequence_batching", {}).get("control_input", ())
        for control in tensor["control"]
    )


def _streams_natively(config: Config, our_backends: Container[str]) -> bool:
    is_native = bool(config["backend"]) and config["backend"] not in our_backends
    return is_native and config.get("model_transaction_policy", {}).get("decoupled", False)
