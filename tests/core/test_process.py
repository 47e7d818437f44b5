"""Whole programs, each in an interpreter of its own."""

import textwrap

import pytest
from support import run_python

PRELUDE = """
import asyncio, os, signal, sys, time
from asynctriton import *

tensors = dict(inputs={"x": Spec("int32")}, outputs={"y": Spec("int32")})

@model(**tensors)
def same(x):
    return {"y": x}

@model(**tensors)
def stuck(x):
    while True:
        time.sleep(0.001)

@model(**tensors)
def endless(x):
    while True:
        yield {"y": x}

server = Server(models=[same, stuck, endless])
loop = asyncio.new_event_loop()
loop.run_until_complete(server.start())
"""


def run(code, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    result = run_python(PRELUDE + textwrap.dedent(code), env={"TMPDIR": str(scratch)})
    assert not list(scratch.iterdir())
    return result


@pytest.mark.parametrize("name", ["same", "stuck", "endless"])
def test_exit_with_requests_running_is_clean(name, tmp_path):
    result = run(
        f"""
        streams = [server.stream({name!r}, {{"x": 1}}) for _ in range(20)]
        for stream in streams:
            loop.run_until_complete(stream.__aenter__())
        loop.close()
        sys.exit(3)
        """,
        tmp_path,
    )
    assert (result.returncode, result.stderr) == (3, "")


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(tmp_path):
    result = run(
        """
        import warnings
        warnings.simplefilter("ignore")
        kept = loop.run_until_complete(server.infer("same", {"x": 7}))
        if (child := os.fork()) == 0:
            for attempt in server.infer("same", {"x": 1}), Server().start():
                try:
                    asyncio.run(attempt)
                except UnavailableError as error:
                    print("fork" in str(error), kept["y"], flush=True)
            asyncio.run(server.aclose())
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        loop.run_until_complete(server.load(same))
        print(loop.run_until_complete(server.infer("same", {"x": 2}))["y"])
        """,
        tmp_path,
    )
    assert (result.stdout, result.stderr) == ("True 7\nTrue 7\n2\n", "")


def test_a_child_forked_after_the_close_can_start_its_own_server(tmp_path):
    result = run(
        """
        import warnings
        warnings.simplefilter("ignore")
        loop.run_until_complete(server.aclose())

        async def main():
            async with Server(models=[same]) as server:
                print((await server.infer("same", {"x": 5}))["y"], flush=True)

        if (child := os.fork()) == 0:
            asyncio.run(main())
        else:
            assert os.waitpid(child, 0)[1] == 0
        """,
        tmp_path,
    )
    assert (result.stdout, result.stderr) == ("5\n", "")


def test_a_task_that_exits_loses_no_other_tasks_response(tmp_path):
    result = run(
        """
        async def ask(x):
            response = await server.infer("same", {"x": x})
            if x == 0:
                sys.exit()
            return int(response["y"])

        tasks = [loop.create_task(ask(x)) for x in range(4)]
        loop.call_soon(time.sleep, 0.2)
        try:
            loop.run_forever()
        except SystemExit:
            tasks[0].exception()
            print(loop.run_until_complete(asyncio.gather(*tasks[1:])))
        loop.close()
        """,
        tmp_path,
    )
    assert (result.stdout, result.stderr) == ("[1, 2, 3]\n", "")


def test_a_server_installs_no_signal_handler_and_imports_no_extra(tmp_path):
    result = run(
        """
        loop.close()
        status = open("/proc/self/status")
        caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt"))
        status.close()
        assert not caught >> (signal.SIGUSR2 - 1) & 1
        assert not {"onnxruntime", "cuda", "anyio", "ml_dtypes", "pyarrow"} & set(sys.modules)
        print(os.environ["ORT_DISABLE_TELEMETRY"])
        """,
        tmp_path,
    )
    assert (result.stdout, result.stderr) == ("1\n", "")


def test_thousands_of_queued_requests_beside_a_batching_model_corrupt_nothing(tmp_path):
    result = run(
        """
        batched = model(name="batched", max_batch_size=2, **tensors)(same.function)

        async def flood():
            await server.aclose()
            async with Server(models=[same, batched], max_in_flight=4000) as roomy:
                for _ in range(12):
                    queued = [roomy.stream("same", {"x": n}) for n in range(3000)]
                    queued += [roomy.stream("batched", {"x": [n]}) for n in range(1000)]
                    for stream in queued:
                        await stream.__aenter__()
                    answers = [(await anext(stream))["y"].item() for stream in queued]
                    assert answers == [*range(3000), *range(1000)]

        loop.run_until_complete(flood())
        loop.close()
        """,
        tmp_path,
    )
    assert (result.returncode, result.stderr) == (0, "")
