"""A server's metrics in Prometheus's text format: Triton's, and what only we know."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .. import _native
from ..reports import Json
from .custom import add_pending_counts

if TYPE_CHECKING:
    from ..engine import Engine

_TRITONS_OWN = re.compile(r"^(# \w+ )?nv_.*\n", re.MULTILINE)
_SAMPLE = re.compile(r"^(nv_\w+)\{(.*)\} \S+\n", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})

# Where a model's statistics have the value of each of Triton's counters.
_TOTALS = {
    "nv_inference_count": ("inference_count", None),
    "nv_inference_exec_count": ("execution_count", None),
    "nv_inference_request_success": ("success", "count"),
    "nv_inference_request_failure": ("fail", "count"),
    "nv_inference_request_duration_us": ("success", "ns"),
    "nv_inference_queue_duration_us": ("queue", "ns"),
    "nv_inference_compute_input_duration_us": ("compute_input", "ns"),
    "nv_inference_compute_infer_duration_us": ("compute_infer", "ns"),
    "nv_inference_compute_output_duration_us": ("compute_output", "ns"),
    "nv_cache_num_hits_per_model": ("cache_hit", "count"),
    "nv_cache_hit_duration_per_model": ("cache_hit", "ns"),
    "nv_cache_num_misses_per_model": ("cache_miss", "count"),
    "nv_cache_miss_duration_per_model": ("cache_miss", "ns"),
}
# In the order of `Admission.load`.
_LOAD = {
    "requests_in_flight": "Requests that are inside Triton",
    "request_bytes_in_flight": "Size of the inputs of the requests in flight",
    "requests_waiting": "Requests that wait for admission",
}
_POOL = {
    "in_use": ("pool_in_use_bytes", "Memory that arrays and running requests hold"),
    "cached": ("pool_cached_bytes", "Memory kept for reuse"),
    "peak": ("pool_peak_bytes", "The most memory that has been in use"),
    "hits": ("pool_hits_total", "Blocks taken from the cache"),
    "misses": ("pool_misses_total", "Blocks taken from the system"),
}


def metrics_text(engine: Engine) -> str:
    add_pending_counts()
    text = engine.library.metrics(engine.server)
    if not engine.options.metrics:
        text = _TRITONS_OWN.sub("", text)
    elif not engine.library.counts_requests:
        text = _with_counts(text, engine.repository.catalog.statistics())
    lines: list[str] = []
    loads = {name: route.admission.load() for name, route in engine.dispatcher.routes.items()}
    for at, (name, description) in enumerate(_LOAD.items()):
        lines += _family(name, description, "model", {key: each[at] for key, each in loads.items()})
    pools = _native.pool_stats()
    for figure, (name, description) in _POOL.items():
        values = {device: stats[figure] for device, stats in pools.items()}
        lines += _family(name, description, "device", values)
    return text + "".join(lines)


def _with_counts(text: str, statistics: list[Json]) -> str:
    """Fills in Triton's counters, which it lists at zero unless it keeps them itself.

    That would cost small requests a quarter of their rate, and its statistics have the same totals.
    """
    by_model = {(each["name"].translate(_ESCAPES), each["version"]): each for each in statistics}

    def fill(line: re.Match[str]) -> str:
        name, labels = line[1], dict(_LABEL.findall(line[2]))
        if name not in _TOTALS:
            return line[0]
        totals = by_model.get((labels["model"], labels["version"]))
        # The statistics don't tell failures apart, so one line stands for the four.
        if not totals or labels.pop("reason", "OTHER") != "OTHER":
            return ""
        key, part = _TOTALS[name]
        value = totals["inference_stats"][key][part] if part else totals[key]
        written = ",".join(f'{each}="{text}"' for each, text in labels.items())
        return f"{name}{{{written}}} {value // 1000 if part == 'ns' else value}\n"

    return _SAMPLE.sub(fill, text)


def label(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"'


def _family(name: str, description: str, by: str, values: Mapping[str, int]) -> Iterator[str]:
    name = f"asynctriton_{name}"
    yield f"# HELP {name} {description}\n"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for key, value in values.items():
        yield f"{name}{{{label(by, key)}}} {value}\n"
