"""Counters, gauges and histograms in Triton's registry, which is process-wide."""

import copy
import itertools
import math
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from ctypes import PYFUNCTYPE, c_double, c_uint64, c_void_p, cast
from functools import cached_property, partial
from typing import ClassVar, Self

from ..core.library import open_library
from ..errors import AlreadyExistsError, InvalidArgumentError, shorten

DEFAULT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_MOST_PENDING = 64
_NAME = re.compile(r"(?!__|nv_|asynctriton_)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_TEXT = re.compile(r"[^\0\ud800-\udfff]*")
# These calls keep the GIL: they are too short to be worth another thread's turn.
_UPDATE = PYFUNCTYPE(c_void_p, c_void_p, c_double)

type _Key = tuple[str, frozenset[tuple[str, str]] | None]

relay: Callable[[Metric, str, float | None], float | None] | None = None
"""Set in a worker process, whose metrics live in the server's. It gets Triton's function's name."""

_lock = threading.RLock()
_kinds: dict[str, type[Metric]] = {}  # Triton never forgets a name's kind.
# Two handles on one family would each free the series that they share.
_handles: weakref.WeakValueDictionary[_Key, _Handle] = weakref.WeakValueDictionary()
_undeleted: set[int | None] = set()


def live_metrics() -> int:
    return len(_undeleted)


def add_pending_counts() -> None:
    with _lock:
        for handle in list(_handles.values()):
            handle.add_pending()


class _Handle:
    """Owns a native series, or the family of all those with one name."""

    def __init__(self, pointer: c_void_p, family: _Handle | None = None) -> None:
        self.pointer = pointer
        # A counter's increments, which Triton gets in bulk: a call costs several appends.
        self.pending: list[float] = []
        _undeleted.add(pointer.value)
        weakref.finalize(self, self._delete, pointer, family).atexit = False

    def add_pending(self) -> None:
        with _lock:
            if amounts := self.pending[:]:
                del self.pending[: len(amounts)]
                open_library().call("MetricIncrement", self.pointer, c_double(sum(amounts)))

    @staticmethod
    def _delete(pointer: c_void_p, family: _Handle | None) -> None:
        with _lock:
            _undeleted.discard(pointer.value)
            open_library().call("MetricDelete" if family else "MetricFamilyDelete", pointer)


class Metric:
    """One series: a name and its labels. Objects with the same of both share a value.

    It is reported from its first use until the last such object is dropped. Any thread may use it.
    """

    _KIND: ClassVar[int]
    _reserved_label: ClassVar[str | None] = None

    def __init__(
        self, name: str, description: str = "", labels: Mapping[str, object] | None = None
    ) -> None:
        _check(_NAME, name, "a metric's name of letters, digits and '_', not nv_* or asynctriton_*")
        _check(_TEXT, description, "a description")
        self.name = name
        self.description = description
        self._labels = self._checked(labels or {})
        self._children: dict[object, Self] = {}
        if (kind := _kinds.setdefault(name, type(self)))._KIND != self._KIND:
            raise AlreadyExistsError(f"the metric {name!r} is already a {kind.__name__}")

    def labels(self, /, **labels: object) -> Self:
        """The series with these labels added. It lives as long as this one, or until `clear`."""
        key = (*labels, *map(str, labels.values()))
        if (child := self._children.get(key)) is None:
            child = copy.copy(self)
            child._labels = self._labels | self._checked(labels)
            child._children = {}
            child = self._children.setdefault(key, child)
        return child

    def clear(self) -> None:
        """Lets go of the series that `labels` has made."""
        self._children = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy finds its series by name."""
        return {key: value for key, value in vars(self).items() if not hasattr(type(self), key)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self._labels}>"

    def _checked(self, labels: Mapping[str, object]) -> dict[str, str]:
        for name, value in labels.items():
            _check(_LABEL, name, "a label's name of letters, digits and '_'")
            _check(_TEXT, str(value), "a label's value")
            if name == self._reserved_label:
                raise InvalidArgumentError(f"the label {name!r} is the histogram's own")
        return {name: str(value) for name, value in labels.items()}

    @cached_property
    def _series(self) -> _Handle:
        """Made late, so that a module's metrics don't open a core before `Server(library=)`."""
        library = open_library()
        key = self.name, frozenset(self._labels.items())
        with _lock:
            if not (family := _handles.get((self.name, None))):
                # Triton writes the description as it is given.
                line = self.description.replace("\\", r"\\").replace("\n", r"\n").encode()
                pointer = library.create("MetricFamilyNew", self._KIND, self.name, line)
                family = _handles[self.name, None] = _Handle(pointer)
            if not (series := _handles.get(key)):
                with library.parameters(self._labels.items()) as labels:
                    series = _handles[key] = _Handle(self._new(family.pointer, *labels), family)
            return series

    def _new(self, *arguments: object) -> c_void_p:
        return open_library().create("MetricNew", *arguments)

    def _updater(self, function: str) -> Callable[[float], object]:
        if relay:
            return partial(relay, self, function)
        update = cast(open_library().function(function), _UPDATE)
        return partial(update, self._series.pointer)


class _Scalar(Metric):
    @property
    def value(self) -> float:
        if relay:
            return relay(self, "MetricValue", None) or 0.0
        self._series.add_pending()
        return float(open_library().query("MetricValue", c_double, self._series.pointer))

    @cached_property
    def _increment(self) -> Callable[[float], object]:
        return self._updater("MetricIncrement")


class Counter(_Scalar):
    """A total that only grows."""

    _KIND = 0

    def inc(self, amount: float = 1.0) -> None:
        if not 0 <= amount < math.inf:
            raise InvalidArgumentError(f"{self.name}: a counter can't grow by {amount}")
        if relay:
            self._increment(float(amount))
            return
        pending = self._series.pending
        pending.append(float(amount))
        if len(pending) > _MOST_PENDING:
            self._series.add_pending()


class Gauge(_Scalar):
    """A value that goes up and down."""

    _KIND = 1

    def inc(self, amount: float = 1.0) -> None:
        self._increment(float(amount))

    def dec(self, amount: float = 1.0) -> None:
        self._increment(-float(amount))

    def set(self, value: float) -> None:
        self._set(float(value))

    @cached_property
    def _set(self) -> Callable[[float], object]:
        return self._updater("MetricSet")


class Histogram(Metric):
    """Counts of values up to each of `buckets`, which by default suit seconds."""

    _KIND = 2
    _reserved_label = "le"

    def __init__(
        self,
        name: str,
        description: str = "",
        labels: Mapping[str, object] | None = None,
        *,
        buckets: Iterable[float] = DEFAULT_BUCKETS,
    ) -> None:
        self.buckets = tuple(float(bound) for bound in buckets if bound != math.inf)
        if not all(low < high for low, high in itertools.pairwise((-math.inf, *self.buckets))):
            raise InvalidArgumentError(
                f"buckets: expected rising numbers, got {shorten(self.buckets)}"
            )
        super().__init__(name, description, labels)

    def observe(self, value: float) -> None:
        if math.isnan(value):
            raise InvalidArgumentError(f"{self.name}: a NaN would spoil the histogram's sum")
        self._observe(float(value))

    @cached_property
    def _observe(self) -> Callable[[float], object]:
        return self._updater("MetricObserve")

    def _new(self, *arguments: object) -> c_void_p:
        library = open_library()
        bounds = (c_double * len(self.buckets))(*self.buckets)
        settings = library.create("MetricArgsNew")
        try:
            library.call("MetricArgsSetHistogram", settings, bounds, c_uint64(len(bounds)))
            return library.create("MetricNewWithArgs", *arguments, settings)
        finally:
            library.call("MetricArgsDelete", settings)


def _check(pattern: re.Pattern[str], text: object, expected: str) -> None:
    if not isinstance(text, str) or not pattern.fullmatch(text):
        raise InvalidArgumentError(f"expected {expected}, got {shorten(text)}")
