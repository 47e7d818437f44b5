import numpy as np
import pytest
from gpu_arrays import GpuArray, read
from gpu_workers import negate, negate_each, too_large
from numpy.testing import assert_array_equal
from python_folders import write_python
from support import eventually

from asynctriton import Server, UnavailableError

pytestmark = pytest.mark.one_loop
X = np.arange(1, 9, dtype=np.float32)


async def test_a_worker_gets_and_returns_tensors_that_never_leave_the_gpu():
    async with Server(models=[negate, negate_each]) as server:
        for factor in 1, 2, 3:
            x = GpuArray(factor * X, delay=0.02)
            y = (await server.infer("negate", {"x": x}, device="cuda"))["y"]
            assert_array_equal(read(y), -factor * X)
        items = [each["y"].item() async for each in server.stream("negate_each", {"x": X})]
        assert items == (-X).tolist()
        del y
        assert "pinned" not in server.pool.stats()
        await eventually(lambda: server.pool.stats()["cuda:0"].in_use == 0)


async def test_a_workers_output_over_the_cap_fails_only_its_request():
    async with Server(models=[too_large], gpu_limit=10_000) as server:
        with pytest.raises(UnavailableError, match=r"output 'y'.* 40000 bytes.*gpu_limit"):
            await server.infer("too_large", {"x": [10_000]})
        assert (await server.infer("too_large", {"x": [3]}))["y"].tolist() == [1, 1, 1]


async def test_a_model_py_in_a_worker_exchanges_gpu_tensors(repository, serve):
    methods = """
        def execute(self, requests):
            [t] = requests[0].inputs()
            assert not t.is_cpu()
            return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", t.to_dlpack())])]
    """
    config = """
        instance_group { kind: KIND_GPU gpus: 0 }
        parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
        parameters { key: "processes" value { string_value: "true" } }
    """
    write_python(repository, "m", methods, config, kind="FP32")
    async with serve() as server:
        assert_array_equal((await server.infer("m", {"x": GpuArray(X)}))["y"], X)
