"""Runs suite/ on the fake driver and on a real one, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run_python

pytest.importorskip("cuda.bindings")
SUITE = Path(__file__).with_name("suite")
FILES = sorted(file.name for file in SUITE.glob("test_*.py"))
ASKING = """
    import asyncio, sys
    import asynctriton as at

    @at.model(inputs={"x": at.Spec("int64")}, outputs={"y": at.Spec("int64")})
    def same(x):
        return {"y": x}

    async def ask(*devices):
        async with at.Server(models=[same]) as server:
            for device in devices:
                try:
                    print(type((await server.infer("same", {"x": 1}, device=device))["y"]).__name__)
                except at.TritonError as error:
                    print(type(error).__name__, error)
"""


def run_suite(environment, *arguments):
    options = "-q", "-p", "no:cacheprovider", "--capture=sys"  # A native crash still gets its say.
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def why_no_gpu():
    done = run_python("import asynctriton.devices as devices; devices.open_driver()")
    return done.stderr.strip().rpartition("UnsupportedError: ")[2]


@pytest.mark.parametrize("file", [file for file in FILES if file != "test_frameworks.py"])
def test_on_the_fake_driver(with_fake, file):
    done = run_suite(with_fake, SUITE / file)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


@pytest.mark.parametrize("file", FILES)
def test_on_a_real_gpu(why_no_gpu, file):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    done = run_suite(os.environ, SUITE / file)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("wait", "file", "test"),
    [
        ("cuEventSynchronize", "inputs", "gets_a_gpu_input_on_the_host"),
        ("cuEventRecord", "inputs", "reads_an_input_in_place_after_its_producer"),
        ("cuEventQuery", "tensors", "not_reused_while_a_consumer_reads_it"),
        ("cuCtxRecordEvent", "inputs", "read_after_what_its_consumer_queued"),
        ("cuStreamWaitEvent", "tensors", "second_consumer_follows_the_first"),
        ("cuCtxWaitEvent", "inputs", "that_its_producer_refills_at_once"),
    ],
)
def test_the_suite_fails_when_a_kind_of_wait_does_nothing(with_fake, wait, file, test):
    skipping = with_fake | {"FAKE_CUDA_SKIP": wait}
    for _ in range(8):  # Without the wait there is a race, which the right side may win.
        done = run_suite(skipping, "-x", SUITE / f"test_{file}.py", "-k", test)
        if done.returncode:
            break
    assert done.returncode != 0
    assert "AssertionError" in done.stdout


def test_with_no_driver_that_request_fails_and_the_next_works(why_no_gpu):
    if "no CUDA driver" not in why_no_gpu:
        pytest.skip("this machine has a driver")
    lines = run_python(ASKING + "    asyncio.run(ask('cuda', 'pinned', 'cpu'))").stdout.splitlines()
    assert all(
        "UnsupportedError model 'same': no CUDA driver was found" in each for each in lines[:2]
    )
    assert lines[2:] == ["ndarray"]


@pytest.mark.parametrize(
    ("set_up", "cause"),
    [
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no CUDA device was found"),
        ("sys.modules['cuda.bindings'] = None", "asynctriton's 'cuda' extra"),
    ],
)
def test_with_no_device_or_no_extra_the_error_says_so(with_fake, set_up, cause):
    done = run_python(f"{ASKING}    {set_up}; asyncio.run(ask('cuda', 'cpu'))", env=with_fake)
    failure, success = done.stdout.splitlines()
    assert failure.startswith("UnsupportedError")
    assert cause in failure
    assert success == "ndarray"


def test_only_a_request_for_a_device_opens_one_and_closing_lets_it_go(with_fake):
    program = """
    import ctypes
    fake = ctypes.CDLL("libcuda.so.1")

    def report():
        active = ctypes.c_int(), ctypes.c_int()
        for gpu, each in enumerate(active):
            fake.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(ctypes.c_int()), ctypes.byref(each))
        handles = ctypes.c_long.in_dll(fake, "fake_live_handles").value
        print([each.value for each in active], handles > 0, "cuda.bindings" in sys.modules)

    async def main():
        async with at.Server(models=[same]) as server:
            for device in "cpu", "cuda:1":
                await server.infer("same", {"x": 1}, device=device)
                report()
            kept = await server.infer("same", {"x": 1}, device="cuda:1")
        report()
        del kept
        await asyncio.sleep(0.01)
        report()

    asyncio.run(main())
    """
    done = run_python(ASKING + program, env=with_fake)
    assert done.stdout.splitlines() == [
        "[0, 0] False False",
        "[0, 1] True True",
        "[0, 1] False True",
        "[0, 0] False True",
    ], done.stderr


def test_the_interpreter_exits_cleanly_with_a_server_open_and_tensors_exported(with_fake):
    program = """
    async def main():
        global server, kept
        await (server := at.Server(models=[same])).start()
        tensor = (await server.infer("same", {"x": 1}, device="cuda"))["y"]
        kept = tensor, tensor.__dlpack__(), await tensor.to("pinned")

    asyncio.run(main())
    """
    done = run_python(ASKING + program, env=with_fake)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_benchmark_runs_on_the_fake_and_skips_with_no_gpu(with_fake):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--seconds", "0.01", "--mebibytes", "1"]
    done = subprocess.run(command, env=with_fake, capture_output=True, text=True, check=True)
    assert done.stdout.count("target") == 4
    hidden = with_fake | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("skipped: no CUDA device was found")
