"""The count of native objects, by which a test can tell that nothing leaked."""

from . import _native
from .metrics.custom import live_metrics


def live_objects() -> dict[str, int]:
    """Native objects by kind: all zero once servers are closed, and results and metrics dropped."""
    return _native.live_objects() | {"metrics": live_metrics()}
