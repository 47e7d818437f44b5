"""`model.py` folders and ONNX files on GPU instances."""

import ctypes

import numpy as np
import pytest
from gpu_arrays import GpuArray, GpuMemory, Stream, read
from numpy.testing import assert_array_equal
from python_folders import write_python

from asynctriton import InternalError, onnx_model

pytestmark = pytest.mark.one_loop
X = np.arange(1, 7)
ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"
ASKS = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'


def executing(*lines):
    start = "from gpu_arrays import GpuArray, Stream, inside", "[t] = requests[0].inputs()"
    return "\n    ".join(["def execute(self, requests):", *start, *lines])


@pytest.mark.parametrize(("extra", "is_cpu"), [(ON_GPU, 1), (ASKS, 1), (ON_GPU + ASKS, 0)])
async def test_a_model_py_gets_gpu_tensors_only_if_it_asks(repository, serve, extra, is_cpu):
    write_python(repository, "m", executing("return [y([int(t.is_cpu())])]"), extra)
    async with serve() as server:
        assert (await server.infer("m", {"x": GpuArray(X)}))["y"].item() == is_cpu


@pytest.mark.parametrize("exported", ["result", "result.__dlpack__(stream=-1)"])
async def test_a_model_py_exchanges_gpu_tensors_through_dlpack(repository, serve, exported):
    methods = executing(
        "capsule = t.to_dlpack()",
        "values = Stream().read(inside(capsule).data, tuple(t.shape()), 'int64')()",
        "result = GpuArray(-values, delay=0.03)",
        f"return [pb.InferenceResponse([pb.Tensor.from_dlpack('y', {exported})])]",
    )
    write_python(repository, "m", methods, ON_GPU + ASKS)
    async with serve() as server:
        assert_array_equal(read((await server.infer("m", {"x": X}, device="cuda"))["y"]), -X)


async def test_a_gpu_tensor_has_no_numpy_form(repository, serve):
    write_python(repository, "m", executing("t.as_numpy()"), ON_GPU + ASKS)
    async with serve() as server:
        with pytest.raises(InternalError, match="tensor 'x' is in GPU memory"):
            await server.infer("m", {"x": X})


async def test_a_model_py_calls_another_model_with_tensors_that_stay_on_the_gpu(repository, serve):
    methods = executing(
        "memory = pb.PreferredMemory(pb.TRITONSERVER_MEMORY_GPU, 0)",
        "call = pb.InferenceRequest(model_name='gpu_echo', inputs=[t], preferred_memory=memory)",
        "[out] = call.exec().output_tensors()",
        "assert not out.is_cpu()",
        "return [pb.InferenceResponse([pb.Tensor.from_dlpack('y', out)])]",
    )
    write_python(repository, "m", methods, ON_GPU + ASKS, kind="FP32")
    async with serve() as server:
        assert_array_equal((await server.infer("m", {"x": X.astype("float32")}))["y"], X)


@pytest.fixture
def onnx_has_cuda(driver, monkeypatch):
    """Without its CUDA provider, onnxruntime's own binding runs on the host, between two copies."""
    onnxruntime = pytest.importorskip("onnxruntime")
    if not driver and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        return None
    bound = []

    class Binding(onnxruntime.IOBinding):
        def bind_input(self, name, device, gpu, kind, shape, address):
            bound.append((name, device, gpu))
            self.__dict__[name] = host = Stream().read(address, shape, kind)()
            super().bind_input(name, "cpu", 0, kind, shape, host.ctypes.data)

        def bind_output(self, name, device, gpu):
            bound.append((name, device, gpu))
            super().bind_output(name, "cpu", 0)

        def synchronize_outputs(self):
            super().synchronize_outputs()
            for each in self.__dict__.setdefault("copies", [*map(Value, super().get_outputs())]):
                each.stream.synchronize()

        def get_outputs(self):
            return self.copies

    class Value(GpuMemory):
        def __init__(self, value):
            data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
            super().__init__(np.frombuffer(data, np.uint8), delay=0.03)
            self.shape = value.shape

        def data_ptr(self):
            return self.address

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, settings, providers, **keywords):
            super().__init__(path, settings, providers[-1:], **keywords)

        def io_binding(self):
            return Binding(self)

    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    return bound


def write_onnx(path, graph):
    onnx = pytest.importorskip("onnx")
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {graph}'), path)
    return path


async def test_an_onnx_model_binds_its_inputs_and_outputs_on_the_gpu(
    serve, tmp_path, onnx_has_cuda
):
    path = write_onnx(tmp_path / "m.onnx", "m (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    x = X.astype("float32").reshape(2, 3)
    async with serve(models=[onnx_model(path, device="cuda")]) as server:
        y = (await server.infer("m", {"x": GpuArray(x, delay=0.03)}, device="cuda"))["y"]
        assert_array_equal(read(y), -x)
        assert "pinned" not in server.pool.stats()
    assert onnx_has_cuda in (None, [("x", "cuda", 0), ("y", "cuda", 0)])


async def test_an_onnx_folder_with_a_scalar_output_runs_on_the_gpu(
    repository, serve, onnx_has_cuda
):
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/config.pbtxt").write_text(f'backend: "onnxruntime" {ON_GPU}')
    graph = "m (float[6] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }"
    write_onnx(repository / "m/1/model.onnx", graph)
    async with serve() as server:
        assert (await server.infer("m", {"x": X.astype("float32")}))["y"].tolist() == [21]


async def test_an_onnx_model_with_strings_runs_unbound(serve, tmp_path, onnx_has_cuda):
    graph = "m (int64[6] x) => (string[6] y) { y = Cast <to = 8> (x) }"
    model = onnx_model(write_onnx(tmp_path / "m.onnx", graph), device="cuda")
    async with serve(models=[model]) as server:
        assert (await server.infer("m", {"x": GpuArray(X)})).texts("y") == list("123456")
