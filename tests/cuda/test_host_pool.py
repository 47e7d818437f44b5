import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pool_model import churn
from support import eventually, run_python

from asynctriton import InvalidArgumentError, Pool, Server, Spec, UnavailableError, engine, model

pytestmark = pytest.mark.one_loop


@pytest.mark.parametrize("seed", range(3))
async def test_blocks_never_overlap_and_the_counts_balance(seed):
    async with Server(host_cache=1 << 18) as server:
        churn(server.pool, ["cpu"], seed, 1000)


@given(st.integers(6, 32).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1))))
def test_a_size_class_wastes_at_most_a_quarter(size):
    pool = Pool()
    before = pool.stats()["cpu"].in_use
    buffer = pool.empty(size, "uint8")
    assert size <= pool.stats()["cpu"].in_use - before <= 1.25 * size
    assert buffer.ctypes.data % 64 == 0


def test_a_warm_request_allocates_no_memory_for_its_output(tmp_path, repository, backends):
    counter, source = tmp_path / "counter.so", Path(__file__).with_name("count_allocations.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", counter], check=True)
    program = """
        import asyncio, ctypes, sys, numpy as np
        from asynctriton import Server

        async def main():
            count = ctypes.c_long.in_dll(ctypes.CDLL(None), "large_allocations")
            async with Server(sys.argv[1], backend_directory=sys.argv[2]) as server:
                for length in 20_000, 1_000_000:
                    x = np.ones(length, np.float32)
                    for requests in 1, 100:
                        before = count.value
                        for _ in range(requests):
                            await server.infer("echo", {"x": x})
                            await asyncio.sleep(0.001)
                        print(count.value > before)

        asyncio.run(main())
    """
    done = run_python(program, repository, backends, env=os.environ | {"LD_PRELOAD": str(counter)})
    assert done.stdout.split() == ["True", "False"] * 2, done.stderr


async def test_the_cache_is_bounded_and_trim_empties_it():
    async with Server(host_cache=1 << 20) as server:
        buffers = [server.pool.empty(1 << 18, "uint8") for _ in range(10)]
        buffers.clear()
        assert server.pool.stats()["cpu"].cached == 1 << 20
        server.pool.trim()
        assert server.pool.stats()["cpu"].cached == 0


async def test_idle_memory_goes_back_to_the_system(monkeypatch):
    monkeypatch.setattr(engine, "_IDLE_MEMORY_SECONDS", 0)
    async with Server() as server:
        server.pool.empty(1 << 20, "uint8")
        assert server.pool.stats()["cpu"].cached == 1 << 20
        await eventually(lambda: server.pool.stats()["cpu"].cached == 0)


async def test_at_the_host_cap_the_cache_goes_first_and_then_the_request_fails(serve):
    async with serve(host_limit=1 << 20) as server:
        for length in 200_000, 150_000, 190_000:
            await server.infer("echo", {"x": np.ones(length, np.float32)})
            await eventually(lambda: server.pool.stats()["cpu"].in_use < 10_000)
        with pytest.raises(UnavailableError, match=r"needs 1200000 bytes.* 1048576 \(host_limit\)"):
            await server.infer("echo", {"x": np.ones(300_000, np.float32)})
        assert (await server.infer("echo", {"x": [1.0]}))["x_out"] == [1]


@pytest.mark.parametrize(
    ("shape", "dtype", "device"),
    [
        (-1, "int8", "cpu"),
        ((2**62, 4), "int8", "cpu"),
        (1.5, "int8", "cpu"),
        (1, str, "cpu"),
        (1, "int8", "tpu"),
    ],
)
def test_a_buffer_that_cannot_exist_is_refused(shape, dtype, device):
    with pytest.raises(InvalidArgumentError):
        Pool().empty(shape, dtype, device)


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"gpu_limit": -1}, {"pinned_limit": None}])
def test_bad_pool_options_are_refused(options):
    with pytest.raises(InvalidArgumentError):
        Server(**options)


class Bfloat16Exporter:
    """Like torch's tensors, it has an `__array__` that fails for this type."""

    dtype = "exporter.bfloat16"

    def __init__(self, values):
        self.bits = values.view(np.uint16)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("numpy has no bfloat16")

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **keywords):
        from gpu_arrays import inside

        capsule = self.bits.__dlpack__(**keywords)
        inside(capsule).code = 4
        return capsule


@pytest.mark.parametrize("step", [1, 2, -1])
async def test_a_host_dlpack_input_of_bfloat16_is_taken(step):
    pytest.importorskip("cuda.bindings")
    spec = Spec("bfloat16", (-1,))
    same = model(inputs={"x": spec}, outputs={"y": spec}, name="same")(lambda x: {"y": x})
    x = np.arange(10).astype(ml_dtypes.bfloat16)[::step]
    async with Server(models=[same]) as server:
        assert_array_equal((await server.infer("same", {"x": Bfloat16Exporter(x)}))["y"], x)
