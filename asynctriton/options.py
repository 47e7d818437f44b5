"""A server's settings, and how they reach Triton."""

import logging
from collections.abc import Iterator
from ctypes import c_bool, c_uint, c_uint64
from dataclasses import dataclass

from .core.library import PathLike
from .core.log import logger
from .errors import check_number

_EXPLICIT_CONTROL = 2
_MOST_GPUS = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Server`. Times are in seconds and sizes in bytes."""

    library: PathLike | None = None
    """The libtritonserver.so to use, instead of the container's or the embedded one."""
    max_in_flight: int = 1024
    """Requests that one model may have inside Triton. Further callers wait their turn."""
    max_bytes_in_flight: int = 1 << 30
    """The same, for the size of their inputs. A larger request runs alone."""
    max_waiting: int | None = None
    """Callers that may wait for one model. Further ones get `UnavailableError`."""
    stream_buffer: int = 64 << 20
    """How far a model may run ahead of one stream's reader."""
    host_cache: int = 512 << 20
    """Host memory that the pool keeps for reuse."""
    close_timeout: float = 10.0
    """How long a close or an unload lets running requests go on."""

    def __post_init__(self) -> None:
        for name in "max_in_flight", "max_bytes_in_flight", "stream_buffer":
            check_number(name, getattr(self, name), least=1)
        check_number("max_waiting", self.max_waiting or 0)
        check_number("host_cache", self.host_cache)
        check_number("close_timeout", self.close_timeout, whole=False)

    def triton_settings(self) -> Iterator[tuple[object, ...]]:
        """Each `TRITONSERVER_ServerOptions*` function to call, with its arguments."""
        yield "SetModelControlMode", _EXPLICIT_CONTROL
        yield "SetStrictModelConfig", c_bool(False)
        yield "SetLogInfo", c_bool(logger.isEnabledFor(logging.INFO))
        # The core leaves these two uninitialised.
        yield "SetModelLoadRetryCount", c_uint(0)
        yield "SetEnablePeerAccess", c_bool(False)
        # GPU metrics install a signal handler and write under /var/log; CPU metrics delay exit.
        for metrics in "SetMetrics", "SetGpuMetrics", "SetCpuMetrics":
            yield metrics, c_bool(False)
        # Our pool serves the outputs, so the core need not reserve memory of its own.
        yield "SetPinnedMemoryPoolByteSize", c_uint64(0)
        for device in range(_MOST_GPUS):
            yield "SetCudaMemoryPoolByteSize", device, c_uint64(0)
