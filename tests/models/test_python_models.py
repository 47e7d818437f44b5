"""A model.py's life, and its answers."""

import asyncio
import json
import logging
import sys
import threading
import types

import ml_dtypes
import numpy as np
import pytest
from python_folders import DECOUPLED, ITERATIVE, answering, values, write_python
from support import eventually, write_model

import asynctriton
from asynctriton import InternalError, Server, TritonError

BATCHED = "max_batch_size: 4 dynamic_batching { preferred_batch_size: 4 "
BATCHED += "max_queue_delay_microseconds: 5000000 }"
ONE = {"x": [1]}


@pytest.fixture
def shared(monkeypatch):
    """A module through which a test and its model talk."""
    module = types.ModuleType("shared")
    module.seen, module.go = [], threading.Event()
    monkeypatch.setitem(sys.modules, "shared", module)
    return module


async def test_each_instance_is_initialised_and_finalised_once(tmp_path, shared):
    methods = """
        def initialize(self, args):
            import shared
            self.seen = shared.seen
            self.seen.append(args | {"folder": pb.get_model_dir()})
        def execute(self, requests): return [y(2 * x(request)) for request in requests]
        def finalize(self): self.seen.append("finalised")
    """
    folder = write_python(tmp_path, "m", methods, "instance_group { count: 2 }", versions=[3])
    async with Server(tmp_path) as server:
        assert (await server.infer("m", {"x": [1, 2]}))["y"].tolist() == [2, 4]
    first, second, *rest = shared.seen
    assert rest == ["finalised"] * 2
    assert first.pop("model_instance_name") != second["model_instance_name"]
    assert json.loads(first.pop("model_config"))["input"][0]["dims"] == [-1]
    assert first == {
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
        "model_repository": str(folder),
        "model_version": "3",
        "model_name": "m",
        "folder": str(folder / "3"),
    }
    assert not list(folder.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_module", "absent_module"),
        ("def broken(", "SyntaxError"),
        ("class Other: pass", "no class TritonPythonModel"),
        ("raise SystemExit(3)", "SystemExit"),
        ("class TritonPythonModel:\n execute = 0\n def initialize(self, a): 1 / 0", "ZeroDivision"),
        ("class TritonPythonModel:\n execute = 0\n auto_complete_config = str", "its config"),
    ],
)
async def test_a_broken_file_fails_the_load_with_its_reason(tmp_path, source, message):
    (write_python(tmp_path, "m", "pass") / "1/model.py").write_text(source)
    with pytest.raises(TritonError, match=message) as caught:
        await Server(tmp_path).start()
    assert caught.value.__cause__
    assert not [name for name in sys.modules if name.startswith("_triton_model")]


COMPLETING = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_INT64", "dims": [2]})
            config.add_input({"name": "z", "data_type": "TYPE_BOOL", "dims": [1], "optional": True})
            config.add_output({"name": "y", "data_type": "TYPE_INT64", "dims": [2]})
            config.set_max_batch_size(4)
            config.set_dynamic_batching()
            config.set_model_transaction_policy({"decoupled": False})
            return config
        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("y", r.inputs()[0].as_numpy())])
                    for r in requests]
"""


@pytest.mark.parametrize("config", [None, 'backend: "python" input { name: "x" }'])
async def test_a_missing_config_is_completed_by_the_model(tmp_path, config):
    write_model(tmp_path, "m", config, files={"model.py": COMPLETING})
    async with Server(tmp_path) as server:
        assert server.signature("m").max_batch_size == 4
        assert (await server.infer("m", {"x": [[1, 2]]}))["y"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('input { name: "x" data_type: TYPE_FP32 }', "data_type of TYPE_FP32"),
        ("max_batch_size: 9", "allows only 4"),
        ("sequence_batching {}", "sequence_batching"),
        (DECOUPLED, "decoupled of True"),
    ],
)
async def test_completion_that_contradicts_the_config_fails(tmp_path, config, message):
    write_model(tmp_path, "m", config, files={"model.py": COMPLETING})
    with pytest.raises(TritonError, match=message):
        await Server(tmp_path).start()


async def test_a_request_shows_its_id_parameters_and_outputs(tmp_path):
    facts = "request.request_id(), request.parameters(), request.requested_output_names()"
    write_python(tmp_path, "m", answering(f"text([{facts}, request.correlation_id()])"))
    async with Server(tmp_path) as server:
        response = await server.infer("m", ONE, request_id="r", parameters={"a": 1, "b": True})
    assert json.loads(response.text("y")) == ["r", '{"a": 1, "b": true}', ["y"], 0]


async def test_response_parameters_arrive_and_unknown_outputs_are_left_out(tmp_path):
    tensors = "[pb.Tensor('y', x(request)), pb.Tensor('debug', x(request))]"
    write_python(tmp_path, "m", answering(f"pb.InferenceResponse({tensors}, None, {{'k': 2**40}})"))
    async with Server(tmp_path) as server:
        response = await server.infer("m", ONE)
    assert (list(response), response.parameters) == (["y"], {"k": 2**40})


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x(request)", ["é", ""]),
        ("np.array(['é', 'b'])", ["é", "b"]),
        ("np.array([b'a', b'bc'])", ["a", "bc"]),
        ("np.array([1, None], object)", ["1", "None"]),
        ("pb.deserialize_bytes_tensor(pb.serialize_byte_tensor(x(request)))", ["é", ""]),
    ],
)
async def test_strings_of_every_kind_go_out_as_bytes(tmp_path, expression, expected):
    write_python(tmp_path, "m", answering(f"y({expression})"), kind="STRING")
    async with Server(tmp_path) as server:
        assert (await server.infer("m", {"x": ["é", ""]})).texts("y") == expected


@pytest.mark.parametrize("source", ["request.inputs()[0]", "request.inputs()[0].to_dlpack()"])
@pytest.mark.parametrize(("kind", "dtype"), [("FP32", np.float32), ("BF16", ml_dtypes.bfloat16)])
async def test_tensors_survive_dlpack(tmp_path, source, kind, dtype):
    response = f"pb.InferenceResponse([pb.Tensor.from_dlpack('y', {source})])"
    write_python(tmp_path, "m", answering(response), kind=kind)
    async with Server(tmp_path) as server:
        result = (await server.infer("m", {"x": np.array([1.5, -2], dtype)}))["y"]
    assert (result.dtype, result.tolist()) == (dtype, [1.5, -2])


async def test_an_error_code_fails_only_its_own_request(tmp_path):
    error = "pb.InferenceResponse(error=pb.TritonError('odd', pb.TritonError.NOT_FOUND))"
    write_python(tmp_path, "m", answering(f"{error} if x(request) % 2 else y(x(request))"), BATCHED)
    async with Server(tmp_path) as server:
        calls = [server.infer("m", {"x": [[n]]}) for n in range(4)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert [results[0]["y"].item(), results[2]["y"].item()] == [0, 2]
    assert {type(results[1]), type(results[3])} == {asynctriton.NotFoundError}
    assert str(results[1]) == "model 'm': odd"


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize("error", ["pb.TritonModelException", "SystemExit", "KeyboardInterrupt"])
async def test_an_exception_fails_the_batch_without_a_second_call(tmp_path, shared, prefix, error):
    methods = f"""
        {prefix}def execute(self, requests):
            __import__("shared").seen.append(len(requests))
            raise {error}("no good")
    """
    write_python(tmp_path, "m", methods, BATCHED)
    async with Server(tmp_path) as server:
        calls = [server.infer("m", {"x": [[n]]}) for n in range(4)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert shared.seen == [4]
    for result in results:
        assert isinstance(result, InternalError) and "no good" in str(result)
        assert result.__cause__.__traceback__


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("None", "None in place of a response"),
        ("[]", "a list of 1 responses"),
        ("y([1])", "a list of 1 responses"),
        ("[3]", "expected a pb_utils.InferenceResponse"),
        ("[pb.InferenceResponse([None])]", "expected a pb_utils.Tensor"),
        ("[y([1j])]", "complex"),
        ("[y([1], parameters={'k': []})]", "parameter 'k'"),
        ("pb.Tensor.from_dlpack('y', 3)", "DLPack"),
        ("requests[0].get_response_sender() and None", "dropped the request"),
        ("requests[0].get_response_sender().send(flags=FINAL)", "exactly one response"),
        ("requests[0].set_release_flags(2)", "iterative_sequence"),
    ],
)
async def test_a_wrong_return_value_is_a_clear_error(tmp_path, returned, message):
    write_python(tmp_path, "m", f"def execute(self, requests): return {returned}")
    async with Server(tmp_path) as server:
        with pytest.raises(TritonError, match=message):
            await server.infer("m", ONE, timeout=5)


async def test_a_plain_model_may_answer_through_its_sender(tmp_path):
    methods = """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            threading.Timer(0.01, lambda: (sender.send(y([7])), sender.send(flags=FINAL))).start()
    """
    write_python(tmp_path, "m", methods)
    async with Server(tmp_path) as server:
        assert (await server.infer("m", ONE))["y"].item() == 7


async def test_a_sender_streams_until_final_and_no_further(tmp_path, shared):
    methods = """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for value in x(requests[0]):
                error = pb.TritonError("negative") if value < 0 else None
                sender.send(y([value], error=error))
            sender.send(flags=FINAL)
            try:
                sender.send(y([0]))
            except pb.TritonModelException as error:
                __import__("shared").seen.append(error.message())
    """
    write_python(tmp_path, "m", methods, DECOUPLED)
    async with Server(tmp_path) as server:
        assert await values(server.stream("m", {"x": [1, 2, 3]})) == [1, 2, 3]
        stream = server.stream("m", {"x": [1, -1, 3]})
        assert (await anext(stream))["y"].item() == 1
        with pytest.raises(InternalError, match="negative"):
            await anext(stream)
    assert shared.seen == ["this request has already had its FINAL flag"] * 2


async def test_a_cancel_reaches_the_running_request_and_the_queued_never_runs(tmp_path, shared):
    methods = """
        def execute(self, requests):
            import shared
            shared.seen.append(x(requests[0]).item())
            while x(requests[0]) == 1 and not requests[0].is_cancelled():
                time.sleep(0.001)
            return [y([0])]
    """
    write_python(tmp_path, "m", methods)
    async with Server(tmp_path) as server:
        running = asyncio.create_task(server.infer("m", ONE))
        await eventually(lambda: shared.seen)
        with pytest.raises(TimeoutError):
            await server.infer("m", {"x": [2]}, timeout=0.01)
        running.cancel()
        await server.infer("m", {"x": [3]})
    assert shared.seen == [1, 3]


async def test_async_decoupled_requests_overlap_and_end_when_the_server_closes(tmp_path, shared):
    methods = """
        async def execute(self, requests):
            try:
                requests[0].get_response_sender().send(y(x(requests[0])))
                await asyncio.sleep(60)
            finally:
                __import__("shared").seen.append("ended")
    """
    write_python(tmp_path, "m", methods, DECOUPLED)
    async with Server(tmp_path, close_timeout=0) as server:
        streams = [server.stream("m", {"x": [n]}) for n in range(3)]
        assert [(await anext(stream))["y"].item() for stream in streams] == [0, 1, 2]
    assert shared.seen == ["ended"] * 3


COUNTDOWN = """
    left = {}
    def execute(self, requests):
        [request] = requests
        key = request.correlation_id()
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.left[key] = x(request).item()
        self.left[key] -= 1
        if self.left[key]:
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        ANSWER
"""
SENDING = "request.get_response_sender().send(y([self.left[key]]), 0 if self.left[key] else FINAL)"


@pytest.mark.parametrize(
    ("answer", "extra", "expected"),
    [(SENDING, DECOUPLED, [2, 1, 0]), ("return [None if self.left[key] else y([0])]", "", [0])],
)
async def test_a_rescheduled_request_comes_again(tmp_path, answer, extra, expected):
    write_python(tmp_path, "m", COUNTDOWN.replace("ANSWER", answer), f"{ITERATIVE} {extra}")
    async with Server(tmp_path) as server:
        streams = [values(server.stream("m", {"x": [3]})) for _ in range(3)]
        assert await asyncio.gather(*streams) == [expected] * 3


async def test_a_cancelled_iterative_request_frees_its_slot(tmp_path):
    config = (
        "sequence_batching { iterative_sequence: true max_sequence_idle_microseconds: 60000000 }"
    )
    write_python(tmp_path, "m", COUNTDOWN.replace("ANSWER", SENDING), f"{config} {DECOUPLED}")
    async with Server(tmp_path) as server:
        for _ in range(30):
            async with server.stream("m", {"x": [10**9]}, timeout=5) as stream:
                await anext(stream)
        assert await values(server.stream("m", {"x": [2]}, timeout=5)) == [1, 0]


async def test_a_sequence_brings_its_control_inputs_and_no_request_twice(tmp_path, shared):
    config = """sequence_batching { oldest { max_candidate_sequences: 1 }
        control_input { name: "START" control { kind: CONTROL_SEQUENCE_START
        int32_false_true: [0, 1] } } }"""
    methods = """
        def execute(self, requests):
            start = pb.get_input_tensor_by_name(requests[0], "START").as_numpy().item()
            __import__("shared").seen.append((requests[0].correlation_id(), start))
            return [y([0])]
    """
    write_python(tmp_path, "m", methods, config)
    async with Server(tmp_path) as server, server.sequence("m", "chat") as sequence:
        await sequence.infer(ONE)
        await sequence.infer(ONE)
    assert shared.seen == [("chat", 1), ("chat", 0)]


async def test_closing_waits_for_an_execute_that_has_already_answered(tmp_path, shared):
    methods = """
        def execute(self, requests):
            requests[0].get_response_sender().send(y([1]), FINAL)
            time.sleep(0.1)
            __import__("shared").seen.append("returned")
    """
    config = "sequence_batching { oldest { max_candidate_sequences: 1 } }"
    write_python(tmp_path, "m", methods, config)
    async with Server(tmp_path) as server, server.sequence("m") as sequence:
        await sequence.infer(ONE, end=True)
    assert shared.seen == ["returned"]


async def test_the_logger_writes_to_logging_with_the_models_line(tmp_path, caplog):
    log = "pb.Logger.log_warn('100%s') or pb.Logger.log('fine', pb.Logger.VERBOSE)"
    write_python(tmp_path, "m", answering(f"{log} or y([0])"))
    caplog.set_level(logging.DEBUG, "asynctriton.models")
    async with Server(tmp_path) as server:
        await server.infer("m", ONE)
    records = [each for each in caplog.records if each.filename == "model.py"]
    assert [(each.levelname, each.getMessage()) for each in records] == [
        ("WARNING", "100%s"),
        ("DEBUG", "fine"),
    ]
