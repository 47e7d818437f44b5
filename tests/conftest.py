import asyncio
import ctypes
import gc
import logging
import signal
import time

import hypothesis
import pytest
import uvloop
from support import ROOT, compile_backend, probe_config, write_model

import asynctriton
from asynctriton import Server

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # A shell starts its background jobs deaf to Ctrl-C, which some tests press.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "one_loop: too heavy to run on uvloop as well")


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("one_loop"):
        return {"asyncio": asyncio.new_event_loop}
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.has_failed = getattr(item, "has_failed", False) or report.failed
    return report


@pytest.fixture(autouse=True)
def nothing_leaks(request, caplog):
    """Every test is also a leak test, and fails if a loop's exception handler is reached."""
    gc.collect(0)
    before = asynctriton.live_objects()
    yield
    if request.node.has_failed:
        return  # Its traceback holds its arrays.
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [
        each for each in records if each.name == "asyncio" and each.levelno >= logging.ERROR
    ]
    for record in records:
        record.exc_info = None  # So does a logged exception.
    deadline = time.monotonic() + 5
    while leaked := {k: n for k, n in asynctriton.live_objects().items() if n > before.get(k, 0)}:
        assert time.monotonic() < deadline, f"leaked {leaked}"
        gc.collect()
        time.sleep(0.001)


@pytest.fixture(scope="session")
def backends(tmp_path_factory):
    """A backend directory with each of tests/backends/*.c."""
    directory = tmp_path_factory.mktemp("backends")
    for source in (ROOT / "tests/backends").glob("*.c"):
        compile_backend(source, directory)
    return directory


class Probe:
    """The probe backend's counters."""

    def __init__(self, library):
        self._library = ctypes.CDLL(library)
        for name in "requests", "cancels_seen", "may_go":
            self._variable(name).value = 0

    def _variable(self, name):
        return ctypes.c_int.in_dll(self._library, f"probe_{name}")

    def __getattr__(self, name):
        return self._variable(name).value

    def let_go(self):
        self._variable("may_go").value = 1


@pytest.fixture
def probe(backends):
    probe = Probe(backends / "probe/libtriton_probe.so")
    yield probe
    probe.let_go()


@pytest.fixture
def repository(tmp_path):
    """A repository with `echo` and the decoupled `flow`, which take `x` and give `x_out`."""
    folder = tmp_path / "models"
    write_model(folder, "echo", probe_config())
    write_model(folder, "flow", probe_config(extra="model_transaction_policy { decoupled: true }"))
    return folder


@pytest.fixture
def serve(repository, backends, probe):
    """Makes a Server over that repository."""
    return lambda **options: Server(repository, backend_directory=backends, **options)


@pytest.fixture
async def server(serve, probe):
    async with serve() as server:
        yield server
        probe.let_go()
