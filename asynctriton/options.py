"""A server's settings. Times are in seconds and sizes in bytes."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from .core.library import PathLike
from .core.settings import HostPolicy, Setting, triton_settings
from .devices import Devices, check_devices
from .errors import InvalidArgumentError, check_number, check_type, shorten
from .models.definition import check_model_name
from .pool import DEFAULT_HOST_CACHE, DEFAULT_PINNED_LIMIT
from .tracing import Tracing

type RateLimiter = Literal["off", "execution_count"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Server`. Each is checked here, before anything starts."""

    library: PathLike | None = None
    """The libtritonserver.so to use, instead of the container's or the embedded one."""
    server_id: str = "triton"
    """The name in the server's metadata."""

    # Requests
    max_in_flight: int = 512
    """Requests that one model may have inside Triton. Further callers wait their turn."""
    max_bytes_in_flight: int = 1 << 30
    """The same, for the size of their inputs. A larger request runs alone."""
    max_waiting: int | None = None
    """Callers that may wait for one model. Further ones get `UnavailableError`."""
    stream_buffer: int = 64 << 20
    """How far a model may run ahead of one stream's reader."""
    host_cache: int = DEFAULT_HOST_CACHE
    """Host memory that the pool keeps for reuse."""
    host_limit: int | None = None
    """A cap on the pool's host memory, in use and cached. Beyond it a request fails."""
    pinned_limit: int = DEFAULT_PINNED_LIMIT
    """The same for pinned memory."""
    gpu_limit: int | None = None
    """The same for each GPU. The default is 80% of its memory."""
    device: Devices = "cpu"
    """Where outputs arrive unless a request says otherwise: one device, or one for each name."""
    response_cache: int = 0
    """The size of the cache for models that ask for one. 0 turns it off."""
    cache: tuple[PathLike, Mapping[str, Any]] | None = None
    """Another cache than the local one: its `libtritoncache_*.so` and its settings."""
    tracing: Tracing | None = None
    """What to do with the traces of a sample of all requests."""
    close_timeout: float = 10.0
    """How long a close or an unload lets running requests go on."""
    sequence_timeout: float = 600.0
    """How long a stateful `@model` keeps an idle sequence that no `async with` holds."""

    # Loading
    startup_models: Collection[str] | None = None
    """The repositories' models to load at the start, if not all of them."""
    skip_failed_models: bool = False
    """Log a repository's model that fails to load at the start, and go on without it."""
    strict_readiness: bool = True
    """`is_ready()` needs every model of the start, and every loaded one, to be ready."""
    watch: bool | float = False
    """Follow changes to the repositories. A number is the time between looks; True is 1."""
    load_threads: int = 4
    """How many of the repositories' models load at once."""
    load_retries: int = 0
    """How often a backend's failed load is tried again."""
    auto_complete_config: bool = True
    """Let backends fill the gaps in a model's config."""
    config_name: str | None = None
    """Use a model's `configs/<name>.pbtxt`, where it has one, for its config.pbtxt."""
    namespacing: bool = False
    """Repositories may have models of one name, which only their own ensembles can reach."""
    backend_config: Mapping[str, Mapping[str, Setting]] = field(default_factory=dict)
    """Settings by backend's name. Those under "" go to every backend."""
    repository_agent_directory: PathLike | None = None
    """The folder of the agents that configs name in `model_repository_agents`."""

    # Scheduling
    rate_limiter: RateLimiter = "off"
    """With "execution_count", an instance runs only once it has the resources in its config."""
    resources: Mapping[str, int | Mapping[int, int]] = field(default_factory=dict)
    """How many the rate limiter has of each resource: on every device, or by device."""
    host_policies: Mapping[str, HostPolicy] = field(default_factory=dict)
    """Where instances run, by the `host_policy` of their group: "cpu", "gpu_0" or your own."""

    # Triton's own memory, for backends and ensembles. Responses come from our pool.
    triton_pinned_pool: int = 0
    """Pinned host memory that the core reserves."""
    triton_cuda_pool: Mapping[int, int] = field(default_factory=dict)
    """Memory that the core reserves, by GPU."""
    cuda_virtual_address_space: Mapping[int, int] = field(default_factory=dict)
    """Address space for growable sequence states, by GPU. Triton's default is 1 GiB."""
    gpu_load_limit: Mapping[int, float] = field(default_factory=dict)
    """The share of a GPU's memory in use above which a load is refused, by GPU."""
    min_compute_capability: float | None = None
    """GPUs below it are not used."""
    peer_access: bool = False
    """Let GPUs read each other's memory. It makes a CUDA context on each."""
    buffer_threads: int = 0
    """Threads that help native backends to copy tensors. They last as long as the process."""

    # Monitoring
    metrics: bool = True
    """Count each model's requests and their times for `Server.metrics()`."""
    latency_summaries: bool | Mapping[float, float] = False
    """Add quantiles of those times, which is slow. A mapping gives each its allowed error."""
    latency_histograms: bool = False
    """Add a histogram of the time to the first response. It needs Triton 2.52."""
    cpu_metrics: bool = False
    """Add the machine's load and memory. Their thread can delay exit by half an interval."""
    gpu_metrics: bool = False
    """Add each GPU's, through DCGM, which handles SIGUSR2 and writes under /var/log."""
    metrics_interval: float = 2.0
    """The time between readings of those two."""
    log_level: int | str | None = None
    """The level of the logger "asynctriton.triton" while the server is live."""

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.type is bool:
                check_type(each.name, getattr(self, each.name), bool, "True or False")
        for name in "max_in_flight", "max_bytes_in_flight", "stream_buffer":
            check_number(name, getattr(self, name), least=1)
        check_number("max_waiting", self.max_waiting or 0)
        check_number("response_cache", self.response_cache)
        check_number("host_cache", self.host_cache)
        check_number("pinned_limit", self.pinned_limit)
        for name in "host_limit", "gpu_limit":
            check_number(name, getattr(self, name) or 0)
        check_devices(self.device)
        for name in "close_timeout", "sequence_timeout":
            check_number(name, getattr(self, name), whole=False)
        check_type("tracing", self.tracing, Tracing | None, "Tracing(handler)")
        check_type("cache", self.cache, tuple | None, "a library and its settings")
        check_type("library", self.library, str | os.PathLike | None, "a path")
        if not isinstance(self.watch, bool):
            check_number("watch", self.watch, whole=False)
        if self.watch and self.namespacing:
            raise InvalidArgumentError("watch: with namespacing, the models are fixed at the start")
        if (names := self.startup_models) is not None:
            if isinstance(names, str) or not isinstance(names, Collection):
                raise InvalidArgumentError(
                    f"startup_models: expected a list of names, got {shorten(names)}"
                )
            for name in names:
                check_model_name(name)
        triton_settings(self)


class ServerOptions(TypedDict, total=False):
    """The fields of `Options`, in the form in which type checkers know them as keywords."""

    library: PathLike | None
    server_id: str
    max_in_flight: int
    max_bytes_in_flight: int
    max_waiting: int | None
    stream_buffer: int
    host_cache: int
    host_limit: int | None
    pinned_limit: int
    gpu_limit: int | None
    device: Devices
    response_cache: int
    cache: tuple[PathLike, Mapping[str, Any]] | None
    tracing: Tracing | None
    close_timeout: float
    sequence_timeout: float
    startup_models: Collection[str] | None
    skip_failed_models: bool
    strict_readiness: bool
    watch: bool | float
    load_threads: int
    load_retries: int
    auto_complete_config: bool
    config_name: str | None
    namespacing: bool
    backend_config: Mapping[str, Mapping[str, Setting]]
    repository_agent_directory: PathLike | None
    rate_limiter: RateLimiter
    resources: Mapping[str, int | Mapping[int, int]]
    host_policies: Mapping[str, HostPolicy]
    triton_pinned_pool: int
    triton_cuda_pool: Mapping[int, int]
    cuda_virtual_address_space: Mapping[int, int]
    gpu_load_limit: Mapping[int, float]
    min_compute_capability: float | None
    peer_access: bool
    buffer_threads: int
    metrics: bool
    latency_summaries: bool | Mapping[float, float]
    latency_histograms: bool
    cpu_metrics: bool
    gpu_metrics: bool
    metrics_interval: float
    log_level: int | str | None
