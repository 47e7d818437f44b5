"""An output that lies in pool memory is handed over, unless the model can still reach it."""

import numpy as np
import pytest
from support import write_model

from asynctriton import Server, Spec, model

ROW = Spec("float32", (-1,))
X = np.arange(100_000, dtype=np.float32)
CONFIG = """
    backend: "python"
    input { name: "x" data_type: TYPE_FP32 dims: -1 }
    output { name: "y" data_type: TYPE_FP32 dims: -1 }
    output { name: "address" data_type: TYPE_UINT64 dims: 1 }
"""
MODEL_PY = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            tensor = pb.get_input_tensor_by_name(request, "x")
            x = tensor.as_numpy()
            address = pb.Tensor("address", np.array([x.ctypes.data], np.uint64))
            responses = [pb.InferenceResponse([pb.Tensor("y", x), address])]
            self.kept = KEPT
            return responses
"""


async def test_input_changed_in_place_is_not_copied_again():
    @model(inputs={"x": ROW}, outputs={"y": ROW, "address": Spec("uint64")})
    def doubling(x):
        x *= 2
        return {"y": x.reshape(-1), "address": x.ctypes.data}

    async with Server(models=[doubling]) as server:
        response = await server.infer("doubling", {"x": X})
    assert response["y"].ctypes.data == response["address"].item()
    assert np.array_equal(response["y"], 2 * X)


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[5:], memoryview, np.from_dlpack])
async def test_model_that_keeps_its_output_cannot_change_the_callers(keep):
    kept = []

    @model(inputs={"x": ROW}, outputs={"y": ROW})
    def keeping(x):
        kept.append(keep(x))
        return {"y": x}

    async with Server(models=[keeping]) as server:
        response = await server.infer("keeping", {"x": X})
    np.asarray(kept.pop())[:] = -1
    assert np.array_equal(response["y"], X)


async def test_one_array_under_two_names_becomes_two_arrays():
    @model(inputs={"x": ROW}, outputs={"y": ROW, "z": ROW})
    def twice(x):
        return {"y": x, "z": x[:]}

    async with Server(models=[twice]) as server:
        response = await server.infer("twice", {"x": X})
    response["y"][:] = -1
    assert np.array_equal(response["z"], X)


@pytest.mark.parametrize("kept", ["None", "x", "tensor", "request", "requests", "responses"])
async def test_model_py_hands_over_only_what_it_does_not_keep(kept, tmp_path):
    write_model(tmp_path, "m", CONFIG, files={"model.py": MODEL_PY.replace("KEPT", kept)})
    async with Server(tmp_path) as server:
        response = await server.infer("m", {"x": X})
    assert (response["y"].ctypes.data == response["address"].item()) == (kept == "None")
    assert np.array_equal(response["y"], X)
