import ctypes
import gc
import time
from pathlib import Path

import pytest
from support import compile_backend, probe_config, write_model

from asynctriton import TritonError, devices


class Fake:
    """The fake driver's counters and switches, without their prefix."""

    def __init__(self, library):
        vars(self)["_library"] = library

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self._library, f"fake_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self._library, f"fake_{name}").value = value


@pytest.fixture(scope="session")
def driver():
    try:
        devices.open_driver()
    except TritonError as error:
        pytest.skip(str(error))
    library = ctypes.CDLL("libcuda.so.1")
    return Fake(library) if hasattr(library, "fake_violations") else None


@pytest.fixture
def fake(driver):
    if driver is None:
        pytest.skip("it needs the fake driver's counters or faults")
    yield driver
    driver.is_capturing = driver.copies_fail = False


@pytest.fixture
def two_gpus(driver):
    from gpu_arrays import call

    if call("cuDeviceGetCount") < 2:
        pytest.skip("it needs two GPUs")


@pytest.fixture(autouse=True)
def driver_is_used_well(driver, request):
    if driver is None:
        yield
        return
    violations, allocations = driver.violations, driver.live_allocations
    yield
    deadline = time.monotonic() + 5
    while driver.live_allocations > allocations and not request.node.has_failed:
        assert time.monotonic() < deadline, "GPU or pinned memory leaked"
        gc.collect()
    assert driver.violations == violations, "the fake driver has said why on stderr"


@pytest.fixture(scope="session")
def backends(backends):
    compile_backend(Path(__file__).with_name("gpu_echo.c"), backends)
    return backends


@pytest.fixture
def repository(repository):
    """Adds `gpu_echo`, a native GPU model, to the CPU models `echo` and `flow`."""
    config = probe_config().replace('"probe"', '"gpu_echo"')
    write_model(repository, "gpu_echo", config.replace("KIND_CPU", "KIND_GPU gpus: 0"))
    pair = probe_config(x=("FP32", [-1]), n=("INT64", [-1]), s=("STRING", [-1]))
    write_model(repository, "mixed", pair)
    return repository
