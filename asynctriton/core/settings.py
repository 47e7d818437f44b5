"""Turns options into calls of `TRITONSERVER_ServerOptions*`, and refuses those that are wrong."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from ctypes import c_bool, c_double, c_size_t, c_uint, c_uint64
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgumentError, UnsupportedError, check_number, check_type, shorten
from .library import PathLike, to_c

if TYPE_CHECKING:
    from ..options import Options

type Setting = str | int | float | bool | os.PathLike[str]
type Call = tuple[str, *tuple[object, ...]]

_EXPLICIT_CONTROL = 2
_GPU_INSTANCES = 2
_EVERY_DEVICE = -1
_MOST_GPUS = 64
_MOST_THREADS = 1024
_RATE_LIMITERS = ("off", "execution_count")
_NEEDED_RELEASES = {"latency_histograms": (2, 52)}


@dataclass(frozen=True, kw_only=True)
class HostPolicy:
    """Binds the threads of model instances to some cores, and their memory to a NUMA node."""

    cpu_cores: Collection[int] = ()
    numa_node: int | None = None


def triton_settings(options: Options) -> list[Call]:
    """Each function to call, with its arguments."""
    groups = _loading, _scheduling, _memory, _monitoring
    return [(name, *map(to_c, rest)) for group in groups for name, *rest in group(options)]


def check_release(options: Options, version: str) -> None:
    """Triton ignores a setting that it doesn't know."""
    running = tuple(map(int, version.split(".")[:2]))
    for name, (major, minor) in _NEEDED_RELEASES.items():
        if getattr(options, name) and running < (major, minor):
            raise UnsupportedError(
                f"{name} needs Triton {major}.{minor} or newer, and this core is {version}"
            )


def _loading(options: Options) -> Iterator[Call]:
    check_type("server_id", options.server_id, str, "a str")
    yield "SetServerId", options.server_id
    yield "SetModelControlMode", _EXPLICIT_CONTROL
    yield "SetStrictReadiness", c_bool(False)  # One failed `load` would make it false for good.
    yield "SetStrictModelConfig", c_bool(not options.auto_complete_config)
    yield "SetModelNamespacing", c_bool(options.namespacing)
    threads = _within("load_threads", options.load_threads, 1, _MOST_THREADS)
    yield "SetModelLoadThreadCount", c_uint(threads)
    # The core leaves this uninitialised, as it does peer access.
    yield "SetModelLoadRetryCount", c_uint(_within("load_retries", options.load_retries, 0, 1000))
    if options.config_name is not None:
        yield "SetModelConfigName", _file_name("config_name", options.config_name)
    if (agents := options.repository_agent_directory) is not None:
        yield "SetRepoAgentDirectory", _folder("repository_agent_directory", agents)
    for backend, settings in _items("backend_config", options.backend_config):
        for name, value in _texts(f"backend_config[{backend!r}]", settings).items():
            yield "SetBackendConfig", backend, name, value


def _scheduling(options: Options) -> Iterator[Call]:
    if options.rate_limiter not in _RATE_LIMITERS:
        raise InvalidArgumentError(
            f"rate_limiter: expected one of {_RATE_LIMITERS}, got {shorten(options.rate_limiter)}"
        )
    yield "SetRateLimiterMode", _RATE_LIMITERS.index(options.rate_limiter)
    for resource, counts in _items("resources", options.resources):
        if options.rate_limiter == "off":
            raise InvalidArgumentError("resources: they need rate_limiter='execution_count'")
        what = f"resources[{resource!r}]"
        by_device = (
            _by_gpu(what, counts) if isinstance(counts, Mapping) else {_EVERY_DEVICE: counts}
        )
        for device, count in by_device.items():
            check_number(what, count, least=1)
            yield "AddRateLimiterResource", resource, c_size_t(count), device
    for name, policy in _items("host_policies", options.host_policies):
        what = f"host_policies[{name!r}]"
        check_type(what, policy, HostPolicy, "a HostPolicy")
        check_type(f"{what}.cpu_cores", policy.cpu_cores, Collection, "a list of numbers")
        last_core = (os.cpu_count() or 1) - 1
        if cores := [_within(f"{what}.cpu_cores", core, 0, last_core) for core in policy.cpu_cores]:
            yield "SetHostPolicy", name, "cpu-cores", ",".join(f"{core}-{core}" for core in cores)
        if policy.numa_node is not None:
            node = _within(f"{what}.numa_node", policy.numa_node, 0, 63)
            yield "SetHostPolicy", name, "numa-node", str(node)


def _memory(options: Options) -> Iterator[Call]:
    check_number("triton_pinned_pool", options.triton_pinned_pool)
    yield "SetPinnedMemoryPoolByteSize", c_uint64(options.triton_pinned_pool)
    # The core would reserve 64 MiB on each GPU that isn't named.
    pools = dict.fromkeys(range(_MOST_GPUS), 0)
    for gpu, size in (pools | _by_gpu("triton_cuda_pool", options.triton_cuda_pool)).items():
        check_number("triton_cuda_pool", size)
        yield "SetCudaMemoryPoolByteSize", gpu, c_uint64(size)
    what = "cuda_virtual_address_space"
    for gpu, size in _by_gpu(what, options.cuda_virtual_address_space).items():
        check_number(what, size)
        yield "SetCudaVirtualAddressSize", gpu, c_size_t(size)
    for gpu, share in _by_gpu("gpu_load_limit", options.gpu_load_limit).items():
        limit = c_double(_within("gpu_load_limit", share, 0, 1, whole=False))
        yield "SetModelLoadDeviceLimit", _GPU_INSTANCES, gpu, limit
    if (capability := options.min_compute_capability) is not None:
        check_number("min_compute_capability", capability, whole=False)
        yield "SetMinSupportedComputeCapability", c_double(capability)
    yield "SetEnablePeerAccess", c_bool(options.peer_access)
    _within("buffer_threads", options.buffer_threads, 0, _MOST_THREADS)


def _monitoring(options: Options) -> Iterator[Call]:
    for name in "latency_summaries", "latency_histograms", "cpu_metrics", "gpu_metrics":
        if getattr(options, name) and not options.metrics:
            raise InvalidArgumentError(f"{name}: it needs metrics=True")
    yield "SetMetrics", c_bool(options.metrics)
    yield "SetCpuMetrics", c_bool(options.cpu_metrics)
    yield "SetGpuMetrics", c_bool(options.gpu_metrics)
    interval = _within("metrics_interval", options.metrics_interval, 0.01, 60, whole=False)
    yield "SetMetricsInterval", c_uint64(round(interval * 1e3))
    yield "SetMetricsConfig", "", "histogram_latencies", _text(options.latency_histograms)
    yield "SetMetricsConfig", "", "summary_latencies", _text(bool(options.latency_summaries))
    if not isinstance(summaries := options.latency_summaries, bool):
        quantiles = [
            ":".join(str(_within("latency_summaries", each, 0, 1, whole=False)) for each in pair)
            for pair in _items("latency_summaries", summaries, keys=float)
        ]
        yield "SetMetricsConfig", "", "summary_quantiles", ",".join(quantiles)
    if isinstance(level := options.log_level, str):
        if level not in logging.getLevelNamesMapping():
            raise InvalidArgumentError(
                f"log_level: expected a level of logging such as 'INFO', got {shorten(level)}"
            )
    elif level is not None:
        check_number("log_level", level)


def _within(name: str, value: Any, least: float, most: float, *, whole: bool = True) -> Any:
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        kind = "an integer" if whole else "a number"
        raise InvalidArgumentError(
            f"{name}: expected {kind} from {least} to {most}, got {shorten(value)}"
        )
    return value


def _items(name: str, mapping: Any, keys: type = str) -> list[tuple[Any, Any]]:
    check_type(name, mapping, Mapping, "a mapping")
    for key in mapping:
        check_type(name, key, keys, f"keys of type {keys.__name__}")
    return list(mapping.items())


def _by_gpu(name: str, mapping: object) -> dict[int, Any]:
    return {
        _within(f"a GPU in {name}", gpu, 0, _MOST_GPUS - 1): value
        for gpu, value in _items(name, mapping, keys=int)
    }


def _texts(name: str, settings: object) -> dict[str, str]:
    items = _items(name, settings)
    for key, value in items:
        check_type(f"{name}[{key!r}]", value, str | int | float | os.PathLike, "a str or a number")
    return {key: _text(value) for key, value in items}


def _text(value: Setting) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _file_name(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or "/" in value:
        raise InvalidArgumentError(f"{name}: expected a name with no '/', got {shorten(value)}")
    return value


def _folder(name: str, value: PathLike) -> Path:
    if not isinstance(value, str | os.PathLike) or not Path(value).is_dir():
        raise InvalidArgumentError(f"{name}: there is no folder {shorten(value, 300)}")
    return Path(value).absolute()
