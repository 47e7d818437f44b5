"""Small ONNX files, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser

import asynctriton  # noqa: F401 (it turns onnxruntime's telemetry off)

AFFINE = """g (float[N, 3] x) => (float[N, 2] y, float[N, 3] z)
    <float[3, 2] w = {1, 2, 3, 4, 5, 6.5}> { y = MatMul(x, w) z = Neg(x) }"""
LOOKUP = (
    "g (int64[N, L] at) => (float[N, L] y) <float[3] table = {5, 6, 7}> { y = Gather(table, at) }"
)
ROW_SUM = """g (float[N, 3] x) => (float[N] y)
    <int64[1] axes = {1}> { y = ReduceSum<keepdims = 0>(x, axes) }"""
X = np.arange(12, dtype=np.float32).reshape(4, 3) / 7


def write_graph(path, text, weights=None, **saving):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    for name, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **saving)
    return path


def run_directly(path, **inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(response, expected):
    assert set(response) == set(expected)
    for name in expected:
        np.testing.assert_array_equal(response[name], expected[name], strict=True)
