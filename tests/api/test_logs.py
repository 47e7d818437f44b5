import ctypes
import logging
import time

import pytest
from support import eventually

from asynctriton.core.library import open_library

pytestmark = pytest.mark.one_loop
logger = logging.getLogger("asynctriton.triton")
INFO, WARN, ERROR, VERBOSE = range(4)


def log_as_a_backend_would(level, text):
    open_library().call("LogMessage", level, "backend.cc", 7, text)


def is_written(level):
    return bool(open_library().function("LogIsEnabled", ctypes.c_bool)(level))


async def test_tritons_lines_arrive_with_their_level_place_and_time(serve, caplog):
    async with serve(log_level="INFO"):
        caplog.clear()
        before = time.time()
        for level in INFO, WARN, VERBOSE, ERROR:
            log_as_a_backend_would(level, f'100% "level"\n{level}')
        after = time.time()
        await eventually(lambda: len(caplog.records) == 3)
        records = caplog.records.copy()
    assert [(each.levelname, each.getMessage()[-1]) for each in records] == [
        ("INFO", "0"),
        ("WARNING", "1"),
        ("ERROR", "2"),
    ]
    first = records[0]
    assert (first.name, first.filename, first.lineno) == (logger.name, "backend.cc", 7)
    assert first.getMessage() == '100% "level"\n0'
    assert before - 0.001 <= first.created <= after + 0.001
    assert logger.level == logging.NOTSET


async def test_the_level_changes_while_the_server_runs(server, caplog):
    assert not is_written(INFO) and is_written(WARN)
    with caplog.at_level(logging.DEBUG, logger.name):
        await eventually(lambda: is_written(VERBOSE))
        await server.infer("echo", {"x": [1.0]}, request_id="find-me")
        await eventually(lambda: "find-me" in caplog.text)
    assert {each.levelname for each in caplog.records if "find-me" in each.message} == {"DEBUG"}
    with caplog.at_level(logging.CRITICAL, logger.name):
        await eventually(lambda: not is_written(WARN))
        assert is_written(ERROR) and not is_written(VERBOSE)


@pytest.mark.parametrize("part", ["Handler", "Filter"])
async def test_a_handler_or_filter_that_raises_is_reported_and_stops_nothing(serve, capsys, part):
    class Broken(logging.Handler):
        def filter(self, record):
            raise RuntimeError("the collector is down")

    getattr(logger, f"add{part}")(broken := Broken())
    try:
        async with serve(log_level="INFO") as server:
            log_as_a_backend_would(ERROR, "lost")
            await eventually(lambda: "Message: 'lost'" in capsys.readouterr().err)
            assert (await server.infer("echo", {"x": [1.0]}))["x_out"] == [1]
    finally:
        getattr(logger, f"remove{part}")(broken)
