"""A server's metrics in Prometheus's text format: Triton's, and what only we know."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .. import _native
from .custom import add_pending_counts

if TYPE_CHECKING:
    from ..engine import Engine

_TRITONS_OWN = re.compile(r"^(# \w+ )?nv_.*\n", re.MULTILINE)
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})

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
        text = _TRITONS_OWN.sub("", text)  # Triton lists its counters even then, at zero.
    lines: list[str] = []
    loads = {name: route.admission.load() for name, route in engine.dispatcher.routes.items()}
    for at, (name, description) in enumerate(_LOAD.items()):
        lines += _family(name, description, "model", {key: each[at] for key, each in loads.items()})
    pools = _native.pool_stats()
    for figure, (name, description) in _POOL.items():
        values = {device: stats[figure] for device, stats in pools.items()}
        lines += _family(name, description, "device", values)
    return text + "".join(lines)


def label(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"'


def _family(name: str, description: str, by: str, values: Mapping[str, int]) -> Iterator[str]:
    name = f"asynctriton_{name}"
    yield f"# HELP {name} {description}\n"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for key, value in values.items():
        yield f"{name}{{{label(by, key)}}} {value}\n"
