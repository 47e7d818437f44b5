import ast
import threading

import numpy as np
import pytest
from gpu_arrays import Stream, address_of
from pool_model import churn
from support import ROOT, eventually
from test_docs import BLOCK

from asynctriton import Server, Tensor, engine, to_device

pytestmark = pytest.mark.one_loop


@pytest.mark.parametrize("seed", range(2))
async def test_blocks_never_overlap_and_the_counts_balance(seed, two_gpus):
    local = threading.local()

    def consume(buffer):
        # A write, so that the fake sees it if the block is freed or written before it is done.
        gpu = buffer.__dlpack_device__()[1]
        if (stream := vars(local).get(gpu)) is None:
            stream = vars(local)[gpu] = Stream(gpu)
        address = address_of(buffer) if isinstance(buffer, Tensor) else buffer.ctypes.data
        stream.copy(address, address + 32, 32)

    async with Server() as server:
        churn(server.pool, ["cpu", "pinned", "cuda:0", "cuda:1"], seed, 500, consume)


async def test_idle_device_memory_goes_back_to_the_driver(monkeypatch):
    monkeypatch.setattr(engine, "_IDLE_MEMORY_SECONDS", 0)
    async with Server() as server:
        address_of(server.pool.empty(1024, "uint8", "cuda"))
        server.pool.empty(1024, "uint8", "pinned")
        assert [server.pool.stats()[each].cached for each in ("cuda:0", "pinned")] == [1024, 1024]
        await eventually(lambda: not any(each.cached for each in server.pool.stats().values()))


async def test_the_idle_timer_spoils_no_graph_capture(monkeypatch):
    monkeypatch.setattr(engine, "_IDLE_MEMORY_SECONDS", 0)
    async with Server() as server:
        exported = [server.pool.empty(1024, "uint8", each) for each in ("cuda", "pinned")]
        address_of(exported[0])
        with Stream().capturing():
            exported.clear()
            await eventually(lambda: not any(each.cached for each in server.pool.stats().values()))


async def test_allocations_copies_and_waits_spoil_no_graph_capture():
    async with Server():
        with Stream().capturing():
            tensor = await to_device(np.arange(1 << 20), "cuda")
            assert (await tensor.numpy())[-1] == (1 << 20) - 1


async def test_at_the_cap_the_cache_makes_room():
    async with Server(gpu_limit=4096) as server:
        for size in 4096, 1024, 3000, 2048:
            assert server.pool.empty(size, "uint8", "cuda").nbytes == size
        stats = server.pool.stats()["cuda:0"]
        assert (stats.in_use, stats.peak, stats.hits, stats.misses) == (0, 4096, 0, 4)
        assert stats.cached <= 4096


async def test_the_examples_in_the_manual_run():
    blocks = BLOCK.findall((ROOT / "docs/gpu.md").read_text())
    program = "\n".join(code for excuse, code in blocks if "needs a GPU -->" in excuse)
    await eval(compile(program, "gpu.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
