"""Names of devices, the way to the CUDA driver, and the threads that wait for it."""

import asyncio
import functools
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from .errors import InvalidArgumentError, UnsupportedError, shorten
from .extras import needs_extra

type Devices = str | Mapping[str, str]
"""One device for every output, or one for each by name."""
type Configs = Mapping[str, Mapping[int, Mapping[str, Any]]]

# A place is a GPU's number, or one of these.
CPU, PINNED = -1, -2
_PLACES = {"cpu": CPU, "pinned": PINNED, "cuda": 0}
_NUMBERED = re.compile(r"cuda:([0-9]{1,6})")
_CUDA_VERSION = 12050  # The first with cuCtxRecordEvent. It also fixes each function's ABI.
_LEGACY_STREAM = 1
_MOST_WAITS = 32


def place_of(device: object) -> int:
    if isinstance(device, str):
        if device in _PLACES:
            return _PLACES[device]
        if numbered := _NUMBERED.fullmatch(device):
            return int(numbered[1])
    raise InvalidArgumentError(
        f"device: expected 'cpu', 'pinned', 'cuda' or 'cuda:N', got {shorten(device)}"
    )


def name_of(place: int) -> str:
    return {CPU: "cpu", PINNED: "pinned"}.get(place) or f"cuda:{place}"


def check_devices(devices: object) -> None:
    for device in devices.values() if isinstance(devices, Mapping) else [devices]:
        place_of(device)


def open_driver() -> Callable[[bytes], int]:
    """Starts the driver, and returns the function that finds its entry points."""
    try:
        with needs_extra("cuda"):
            from cuda.bindings import driver
        [result] = driver.cuInit(0)
    except ImportError as error:
        raise UnsupportedError(f"CUDA can't be used: {error}") from None
    except RuntimeError as error:
        raise UnsupportedError(f"no CUDA driver was found: {error}") from None
    if result == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise UnsupportedError(f"no CUDA device was found ({result.name})")
    if result:
        raise UnsupportedError(f"the CUDA driver could not be started ({result.name})")

    def find(name: bytes) -> int:
        result, address, _ = driver.cuGetProcAddress(name, _CUDA_VERSION, _LEGACY_STREAM)
        if result or not address:
            raise UnsupportedError(f"the CUDA driver is older than 12.5: it has no {name.decode()}")
        return int(address)

    return find


@functools.cache
def waiting_room() -> ThreadPoolExecutor:
    """Where blocking driver calls run, so that no event loop waits for a device."""
    return ThreadPoolExecutor(_MOST_WAITS, "asynctriton-cuda")


async def off_loop[T](function: Callable[..., T], *arguments: object) -> T:
    """Calls a blocking function there. A cancel waits for it, since it borrows requests' memory."""
    future = asyncio.wrap_future(waiting_room().submit(function, *arguments))
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()
        raise
    return future.result()


def instance_kind(device: str) -> dict[str, Any]:
    """The fields of an instance group on that device."""
    place = place_of(device)
    if place == PINNED:
        raise InvalidArgumentError("device: a model runs on 'cpu', 'cuda' or 'cuda:N'")
    return {"kind": "KIND_CPU"} if place == CPU else {"kind": "KIND_GPU", "gpus": [place]}


def gpu_inputs(name: str, configs: Configs) -> frozenset[str]:
    """The inputs that a model can read from a GPU. Others are brought to the host first."""
    config = configs[name][max(configs[name])] if configs.get(name) else None
    if not config or config.get("response_cache", {}).get("enable"):  # The cache hashes them.
        return frozenset()
    names = frozenset(each["name"] for each in config["input"] if not each.get("is_shape_tensor"))
    if steps := config.get("ensemble_scheduling", {}).get("step"):
        return names - {
            outer
            for step in steps
            for inner, outer in step["input_map"].items()
            if inner not in gpu_inputs(step["model_name"], configs)
        }
    on_gpu = any(group["kind"] in {"KIND_GPU", "KIND_MODEL"} for group in config["instance_group"])
    return names if on_gpu else frozenset()
