"""Metrics of your own, which `Server.metrics()` reports beside Triton's."""

from .custom import Counter, Gauge, Histogram

__all__ = ["Counter", "Gauge", "Histogram"]
