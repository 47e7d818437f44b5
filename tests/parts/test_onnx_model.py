import asyncio
import os
import pickle
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from parts.graphs import AFFINE, LOOKUP, ROW_SUM, X, assert_same, run_directly, write_graph
from support import run_python

from asynctriton import (
    InvalidArgumentError,
    NotFoundError,
    Server,
    Spec,
    UnsupportedError,
    onnx_model,
    onnx_session,
    usable_cores,
)
from asynctriton.cores import cgroup_quotas
from asynctriton.models import onnx_graph

pytestmark = pytest.mark.one_loop


@pytest.fixture
def file(tmp_path):
    return lambda text, **keywords: write_graph(tmp_path / "m.onnx", text, **keywords)


async def answer(model, **inputs):
    async with Server(models=[model]) as server:
        return await server.infer(model.name, inputs)


@pytest.mark.parametrize(
    ("text", "x", "batched"),
    [
        (AFFINE, X, True),
        (ROW_SUM, X, True),
        ("g (float[4, 3] x) => (float[4, 3] y) { y = Exp(x) }", X, False),
        ("g (float x) => (float y) { y = Exp(x) }", np.array(2, np.float32), False),
        ("g (float[N, 3] x) => (float y) { y = ReduceMax<keepdims = 0>(x) }", X, False),
        ("g (float[N, 3] x) => (int64[2, M] y) { y = NonZero(x) }", 0 * X, False),
        ("g (float16[N, 3] x) => (float16[N, 3] y) { y = Exp(x) }", X.astype(np.float16), True),
        ("g (double[N, 3] x) => (double[N, 3] y) { y = Sqrt(x) }", X.astype(np.float64), True),
        ("g (bool[N, 3] x) => (bool[N, 3] y) { y = Not(x) }", X > 1, True),
        ("g (uint8[N, 3] x) => (uint8[N, 3] y) { y = Add(x, x) }", X.astype(np.uint8), True),
    ],
)
async def test_outputs_equal_a_direct_sessions(file, text, x, batched):
    model = onnx_model(path := file(text))
    assert (model.name, model.max_batch_size > 0) == ("m", batched)
    assert_same(await answer(model, x=x), run_directly(path, x=x))


async def test_bfloat16_goes_both_ways(file):
    text = "g (bfloat16[N, 3] x) => (bfloat16[N, 3] y, float[N, 3] z) { y = Identity(x) z = Cast<to = 1>(x) }"  # noqa: E501
    x = X.astype(ml_dtypes.bfloat16)
    assert_same(await answer(onnx_model(file(text)), x=x), {"y": x, "z": x.astype(np.float32)})


@pytest.mark.parametrize(("shape", "x"), [("[N]", ["é\0", b"b"]), ("", "é\0")])
async def test_strings_are_not_read_as_the_repr_of_bytes(file, shape, x):
    model = onnx_model(
        file(f"g (string{shape} x) => (string{shape} y) {{ y = StringConcat(x, x) }}")
    )
    assert (await answer(model, x=x)).texts("y") == ["é\0é\0", "bb"][: 1 + bool(shape)]


@pytest.mark.parametrize(
    "body",
    [
        "{ y = Softmax<axis = 0>(x) }",
        "<int64 axis = {0}> { y = CumSum(x, axis) }",
        # Only a large value anywhere in the batch scales the rest.
        """<float two = {2}> { top = ReduceMax<keepdims = 0>(x)
            scale = Max(top, two) y = Div(x, scale) }""",
        "{ q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero) }",
    ],
)
async def test_requests_are_not_joined_when_rows_affect_each_other(file, body):
    path = file(f"g (float[N, 3] x) => (float[N, 3] y) {body}")
    async with Server(models=[onnx_model(path, max_queue_delay=0.01)]) as server:
        responses = await asyncio.gather(*(server.infer("m", {"x": X * n}) for n in range(1, 9)))
    for n, response in enumerate(responses, start=1):
        assert_same(response, run_directly(path, x=X * n))


def test_a_graph_that_loops_forever_on_the_trial_still_loads(file, monkeypatch):
    monkeypatch.setattr(onnx_graph, "_TRIAL_SECONDS", 0.05)
    text = """g (float[N, 3] x) => (float[N, 3] y) <bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[N, 3] a) => (bool d, float[N, 3] e)
            { d = Identity(c) e = Neg(a) }> }"""
    assert onnx_model(file(text)).max_batch_size == 0


async def test_a_request_that_the_graph_refuses_fails_alone_and_prints_nothing(file, capfd):
    requests = [[[0, 1]], [[2, 99]], [[2, 2]], [[1, 0, 1]]]
    async with Server(models=[onnx_model(file(LOOKUP), max_queue_delay=0.02)]) as server:
        calls = (server.infer("m", {"at": each}) for each in requests)
        first, failed, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(failed, InvalidArgumentError)
    assert "99" in str(failed)
    assert [each["y"].tolist() for each in (first, *others)] == [[[5, 6]], [[7, 7]], [[6, 5, 6]]]
    assert capfd.readouterr() == ("", "")


async def test_outputs_can_be_chosen_and_those_that_are_no_tensor_are_left_out(file):
    assert list(await answer(onnx_model(file(AFFINE), outputs=["z"]), x=X)) == ["z"]
    text = "g (float[N] x) => (seq(float[N]) s, float[N] y) { s = SequenceConstruct(x) y = Neg(x) }"
    assert list(onnx_model(file(text)).outputs) == ["y"]


async def test_a_tensor_of_unknown_rank_can_be_declared(file):
    spec = Spec("float32", (3,))
    path = file("g (float[] x) => (float[] y) { y = Neg(x) }")
    model = onnx_model(path, inputs={"x": spec}, outputs={"y": spec}, max_batch_size=8)
    assert_same(await answer(model, x=X), {"y": -X})


async def test_a_pickled_model_runs_with_weights_in_another_file(file):
    text = "g (float[N, 3] self) => (float[N, 3] y) { y = Mul(self, w) }"
    path = file(text, weights={"w": X[1]}, save_as_external_data=True, size_threshold=0)
    model = pickle.loads(pickle.dumps(onnx_model(path)))
    assert_same(await answer(model, self=X), {"y": X * X[1]})


def test_the_model_stays_callable(file):
    assert_same(onnx_model(path := file(AFFINE))(x=X), run_directly(path, x=X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["Y"]}, "no output 'Y': did you mean 'y'"),
        ({"inputs": {"x": Spec("int32", (3,))}}, r"as INT32 \(-1, 3\).*graph has FP32 \(-1, 3\)"),
        ({"inputs": {"x": Spec("float32", (-1,))}}, r"as FP32 \(-1, -1\)"),
        ({"threads": 0}, "threads: expected an integer from 1"),
        ({"session_options": {"speed": 11}}, "speed"),
    ],
)
def test_a_wrong_option_is_named(file, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        onnx_model(file(AFFINE), **options)


def test_a_file_that_cannot_be_served_says_why(file, tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.onnx"):
        onnx_model(tmp_path / "absent.onnx")
    with pytest.raises(InvalidArgumentError, match=r"first axis.*'x' has the shape \(4,\)"):
        onnx_model(file("g (float[4] x) => (float[4] y) { y = Neg(x) }"), max_batch_size=2)
    with pytest.raises(UnsupportedError, match="no type for input 's'"):
        onnx_model(file("g (seq(float[2]) s) => (int64 n) { n = SequenceLength(s) }"))
    with pytest.raises(UnsupportedError, match="no QuantumExecutionProvider"):
        onnx_session(file(AFFINE), providers=["QuantumExecutionProvider"])
    (path := file(AFFINE)).write_bytes(path.read_bytes()[:40])
    with pytest.raises(InvalidArgumentError, match=r"can't load .*m\.onnx"):
        onnx_model(path)


def test_without_onnxruntime_the_error_names_the_extra():
    code = "import sys, asynctriton; sys.modules['onnxruntime'] = None; asynctriton.onnx_model('m')"
    assert "'onnx' extra" in run_python(code).stderr


@pytest.mark.parametrize(("cores", "instances", "threads"), [(1, 1, 1), (6, 1, 6), (20, 3, 6)])
def test_instances_and_threads_together_fit_the_cores(file, monkeypatch, cores, instances, threads):
    monkeypatch.setattr(os, "process_cpu_count", lambda: cores)
    monkeypatch.setattr("asynctriton.cores.cgroup_quotas", lambda *_: [])
    model = onnx_model(file(AFFINE))
    options = model.function.open(model.instances).session.get_session_options()
    assert (model.instances, options.intra_op_num_threads) == (instances, threads)


def test_a_narrow_affinity_mask_limits_the_cores():
    code = """
        import os, asynctriton
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(asynctriton.usable_cores())
    """
    assert run_python(code).stdout == "1\n"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000\n", "a/cpu.max": "75000 50000\n"}, [4, 1.5]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        # A container sees the host's path for its group, and that group mounted as the root.
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            [2],
        ),
    ],
)
def test_cgroup_quotas_are_found_at_every_level(tmp_path, membership, files, quotas):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path / "cgroup", tmp_path)) == quotas


@pytest.mark.parametrize("quota", [0.5, 1.9])
def test_a_quota_is_rounded_down_but_never_to_nothing(monkeypatch, quota):
    monkeypatch.setattr("asynctriton.cores.cgroup_quotas", lambda *_: [quota])
    assert usable_cores() == 1


def test_no_thread_spins_after_a_run(file):
    def states():
        tasks = set(Path("/proc/self/task").iterdir()) - before
        return [(task / "schedstat").read_text().split()[0] for task in tasks]

    path = file("g (float[N, N] x) => (float[N, N] y) { y = MatMul(x, x) }")
    before = set(Path("/proc/self/task").iterdir())
    session = onnx_session(path, threads=2)
    session.run(None, {"x": np.ones((512, 512), np.float32)})
    nanoseconds = sum(map(int, states()))
    time.sleep(0.1)
    assert states()
    assert sum(map(int, states())) - nanoseconds < 10e6  # A default session spins for over 30 ms.


def test_huge_pages_change_no_output(file):
    weights = np.random.default_rng(0).random((3, 2**20), np.float32)
    path = file("g (float[N, 3] x) => (float[N, M] y) { y = MatMul(x, w) }", weights={"w": weights})
    [y] = onnx_session(path, huge_pages=True).run(None, {"x": X})
    np.testing.assert_array_equal(y, run_directly(path, x=X)["y"])
