"""A `model.py`'s custom metrics, which are `asynctriton.metrics` under other names."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ... import errors
from ...metrics import Counter, Gauge, Histogram
from .errors import TritonModelException


class Metric:
    def __init__(self, series: Any) -> None:
        self._series = series

    def increment(self, value: float) -> None:
        self._use("increment", (Counter, Gauge), lambda series: series.inc(value))

    def set(self, value: float) -> None:
        self._use("set", (Gauge,), lambda series: series.set(value))

    def observe(self, value: float) -> None:
        self._use("observe", (Histogram,), lambda series: series.observe(value))

    def value(self) -> float:
        return self._use("value", (Counter, Gauge), lambda series: float(series.value))

    def _use[T](self, method: str, kinds: tuple[type, ...], use: Callable[[Any], T]) -> T:
        if not isinstance(self._series, kinds):
            raise TritonModelException(f"{self._series} has no {method}()")
        try:
            return use(self._series)
        except errors.TritonError as error:
            raise TritonModelException(str(error)) from None


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = Counter, Gauge, Histogram

    def __init__(self, name: str, description: str, kind: type) -> None:
        self._name = name
        self._description = description
        self._kind = kind

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        keywords = {} if buckets is None else {"buckets": buckets}
        try:
            series = self._kind(self._name, self._description, labels, **keywords)
        except errors.TritonError as error:
            raise TritonModelException(str(error)) from None
        if not isinstance(series, Histogram):
            series.inc(0)  # It is reported from its first use.
        return Metric(series)
