"""A server's metrics, for an application that already serves prometheus_client's."""

import re
from collections.abc import Iterable

from ..errors import UnavailableError
from ..extras import needs_extra
from ..server import Server
from .text import metrics_text

with needs_extra("telemetry"):
    from prometheus_client import Metric, registry
    from prometheus_client.parser import text_string_to_metric_families

_COUNTER_WITHOUT_TOTAL = re.compile(r"^(# TYPE \S+(?<!_total)) counter$", re.MULTILINE)


class Collector(registry.Collector):
    """`REGISTRY.register(Collector(server))`. It reports nothing while the server is not live."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def collect(self) -> Iterable[Metric]:
        try:
            engine = self._server._started()
            text = engine.use(metrics_text, engine)
        except UnavailableError:
            return []
        # The client would add "_total" to these names, and Triton's dashboards would miss them.
        return text_string_to_metric_families(_COUNTER_WITHOUT_TOTAL.sub(r"\1 untyped", text))
