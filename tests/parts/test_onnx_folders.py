import asyncio

import numpy as np
import pytest
from parts.graphs import AFFINE, LOOKUP, ROW_SUM, X, assert_same, run_directly, write_graph
from support import write_model

from asynctriton import Server, Spec, Step, TritonError, ensemble, usable_cores
from asynctriton.models import onnx_model

pytestmark = pytest.mark.one_loop
TENSORS = """
    input { name: "x" data_type: TYPE_FP32 dims: [3] }
    output { name: "y" data_type: TYPE_FP32 dims: [2] }
    output { name: "z" data_type: TYPE_FP32 dims: [-1] }
"""


@pytest.fixture
def folder(tmp_path):
    def write(text, config=None, file="model.onnx"):
        return write_graph(write_model(tmp_path, "m", config) / "1" / file, text)

    return write


@pytest.fixture
def sessions(monkeypatch):
    """The real sessions that get opened."""
    sessions, real = [], onnx_model.onnx_session
    monkeypatch.setattr(
        onnx_model, "onnx_session", lambda *a, **k: sessions.append(real(*a, **k)) or sessions[-1]
    )
    return sessions


@pytest.mark.parametrize(
    ("config", "file", "max_batch_size"),
    [
        (None, "model.onnx", 1024),
        (None, "model.onnx/model.onnx", 1024),
        ('backend: "onnxruntime"', "model.onnx", 1024),
        ('platform: "onnxruntime_onnx" max_batch_size: 8', "model.onnx", 8),
        ('backend: "onnxruntime" default_model_filename: "é.onnx"', "é.onnx", 1024),
        (f'backend: "onnxruntime" max_batch_size: 4 {TENSORS}', "model.onnx", 4),
        ('input { name: "x" dims: [-1, 3] }', "model.onnx", 0),
        ('input { name: "x" dims: [3] }', "model.onnx", 1024),
        (
            'output { name: "y" } output { name: "z" } instance_group { count: 3 }',
            "model.onnx",
            1024,
        ),
    ],
)
async def test_a_config_is_completed_from_the_file(folder, tmp_path, config, file, max_batch_size):
    path = folder(AFFINE, config, file)
    async with Server(tmp_path) as server:
        assert server.signature("m").max_batch_size == max_batch_size
        assert_same(await server.infer("m", {"x": X}), run_directly(path, x=X))


@pytest.mark.parametrize(
    "text",
    [
        ROW_SUM,
        "g (float[4, 3] x) => (float[4, 3] y) { y = Exp(x) }",
        "g (float[N, 3] x) => (float[N, 3] y) { y = Softmax<axis = 0>(x) }",
    ],
)
async def test_batching_is_not_assumed_where_it_would_change_an_output(folder, tmp_path, text):
    path = folder(text)
    async with Server(tmp_path) as server:
        assert server.signature("m").max_batch_size == 0
        assert_same(await server.infer("m", {"x": X}), run_directly(path, x=X))


async def test_one_value_for_each_row_gets_tritons_extra_axis(folder, tmp_path):
    folder("g (string[N] x) => (string[N] y) { y = StringConcat(x, x) }", "max_batch_size: 4")
    async with Server(tmp_path) as server:
        calls = (server.infer("m", {"x": [[text], ["-"]]}) for text in "aéc")
        for text, response in zip("aéc", await asyncio.gather(*calls), strict=True):
            assert response["y"].tolist() == [[2 * text.encode()], [b"--"]]


async def test_a_scalar_has_one_element(folder, tmp_path):
    folder("g (float x) => (float y) { y = Neg(x) }")
    async with Server(tmp_path) as server:
        assert (await server.infer("m", {"x": 2}))["y"].tolist() == [-2]


async def test_requests_of_any_length_are_answered_and_a_bad_one_fails_alone(folder, tmp_path):
    folder(LOOKUP, "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 20000 }")
    async with Server(tmp_path) as server:
        calls = (server.infer("m", {"at": [row]}) for row in ([0, 1], [2, 9], [2, 2], [1]))
        first, failed, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(failed, ValueError)
    assert [each["y"].tolist() for each in (first, *others)] == [[[5, 6]], [[7, 7]], [[6]]]


async def test_an_initializer_can_be_an_optional_input(folder, tmp_path):
    folder(
        "g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }",
        'input { name: "w" }',
    )
    async with Server(tmp_path) as server:
        assert (await server.infer("m", {"x": [3, 3]}))["y"].tolist() == [3, 6]
        assert (await server.infer("m", {"x": [3, 3], "w": [0, 1]}))["y"].tolist() == [0, 3]


async def test_a_sequence_gets_its_control_inputs(folder, tmp_path):
    folder(
        "g (float[N, 1] x, float[N, 1] first) => (float[N, 1] y) { y = Add(x, first) }",
        """max_batch_size: 2 sequence_batching { oldest { max_candidate_sequences: 2 }
        control_input { name: "first" control { fp32_false_true: [0, 100] } } }""",
    )
    async with Server(tmp_path) as server, server.sequence("m") as sequence:
        assert [(await sequence.infer({"x": [[1]]}))["y"].item() for _ in range(2)] == [101, 1]


@pytest.mark.parametrize("text", [AFFINE, AFFINE.replace("Neg(x)", "Softmax<axis = 0>(x)")])
async def test_a_folder_without_a_config_can_be_a_step(folder, tmp_path, text):
    path = folder(text)
    tensors = {"inputs": {"x": Spec("float32", (3,))}, "outputs": {"z": Spec("float32", (3,))}}
    step = Step("m", inputs={"x": "x"}, outputs={"z": "z"})
    async with Server(
        tmp_path, models=[ensemble("e", [step], max_batch_size=8, **tensors)]
    ) as server:
        np.testing.assert_array_equal(
            (await server.infer("e", {"x": X}))["z"], run_directly(path, x=X)["z"]
        )


@pytest.mark.parametrize(
    ("config", "threads"),
    [
        ("", [usable_cores()]),
        ("instance_group { count: 2 }", 2 * [max(1, usable_cores() // 2)]),
        ('parameters { key: "intra_op_thread_count" value { string_value: "3" } }', [3]),
    ],
)
async def test_instances_divide_the_cores(folder, tmp_path, sessions, config, threads):
    folder(AFFINE, config)
    async with Server(tmp_path):
        assert [each.get_session_options().intra_op_num_threads for each in sessions] == threads


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_batch_size: 4" + TENSORS.replace('"x"', '"X"'), "no input 'X': did you mean 'x'"),
        ("max_batch_size: 4" + TENSORS.replace("[2]", "[5]"), r"'y' is declared as FP32 \(-1, 5\)"),
        (TENSORS, r"'x' is declared as FP32 \(3,\), but the graph has FP32 \(-1, 3\)"),
        ('input { name: "x" data_type: TYPE_INT8 }', "'x' is declared as INT8"),
        ('default_model_filename: "other.onnx"', r"no ONNX file .*other\.onnx"),
        ('parameters { key: "execution_mode" value { string_value: "x" } }', "'execution_mode'"),
        ("model_transaction_policy { decoupled: true }", "does not support decoupled"),
    ],
)
async def test_a_config_that_the_file_contradicts_fails_to_load(folder, tmp_path, config, message):
    folder(AFFINE, f'backend: "onnxruntime" {config}')
    with pytest.raises(TritonError, match=message):
        await Server(tmp_path).start()


async def test_a_reload_reads_the_new_file(folder, tmp_path):
    folder(AFFINE)
    async with Server(tmp_path) as server:
        path = folder(ROW_SUM)
        await server.load("m")
        assert_same(await server.infer("m", {"x": X}), run_directly(path, x=X))


async def test_session_parameters_and_a_reshape_are_honoured(folder, tmp_path, sessions):
    config = """
        input { name: "x" data_type: TYPE_FP32 dims: [12] reshape { shape: [4, 3] } }
        output { name: "z" data_type: TYPE_FP32 dims: [12] reshape { shape: [4, 3] } }
        optimization { graph { level: 2 } }
        parameters { key: "enable_mem_arena" value { string_value: "false" } }
        parameters { key: "session.disable_prepacking" value { string_value: "1" } }
    """
    folder(AFFINE, config)
    async with Server(tmp_path) as server:
        assert_same(await server.infer("m", {"x": X.ravel()}), {"z": -X.ravel()})
    options = sessions[0].get_session_options()
    assert options.graph_optimization_level.name == "ORT_DISABLE_ALL"
    assert not options.enable_cpu_mem_arena
    assert options.get_session_config_entry("session.disable_prepacking") == "1"
