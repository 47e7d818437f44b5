"""NVIDIA's own HTTP client, unchanged, against `serve`."""

import asyncio

import numpy as np
import pytest
import tritonclient.http as blocking
import tritonclient.http.aio as aio
from support import probe_config, write_model
from tritonclient.utils import InferenceServerException
from web.served import DATATYPES, FLOATS, double, listening, mirror

from asynctriton import Server, Spec, current_context, model

pytestmark = pytest.mark.one_loop


def given(name, array, datatype="FP32", binary=True):
    return blocking.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def extremes(datatype):
    if datatype == "BYTES":
        return np.array([[b"", "Grüße 世界".encode()], [b'a"\\\0[', b"NaN"]], object)
    dtype = Spec(datatype).dtype
    if dtype.kind == "b":
        return np.array([[True, False]])
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]], dtype)
    limits = np.finfo(dtype)
    values = [limits.min, limits.max, limits.smallest_subnormal, 0.1, np.nan, np.inf, -np.inf, 0]
    return np.array(values, dtype).reshape(2, 4)


async def with_blocking_client(port, program):
    def run():
        with blocking.InferenceServerClient(f"127.0.0.1:{port}", concurrency=4) as client:
            program(client)

    await asyncio.to_thread(run)


async def test_every_datatype_survives_json_and_binary_in_both_directions():
    def program(client):
        for datatype in sorted(set(DATATYPES) - {"BF16"}):
            array = extremes(datatype)
            for binary_in, binary_out in [(True, True), (True, False), (False, True)]:
                output = blocking.InferRequestedOutput(datatype, binary_out)
                inputs = [given(datatype, array, datatype, binary_in)]
                result = client.infer("mirror", inputs, outputs=[output]).as_numpy(datatype)
                if datatype == "BYTES" and not binary_out:
                    result = np.frompyfunc(str.encode, 1, 1)(result)
                np.testing.assert_array_equal(result, array, datatype, strict=True)

    async with listening(Server(models=[mirror])) as port:
        await with_blocking_client(port, program)


async def test_the_blocking_client_inspects_infers_and_compresses():
    x = np.arange(200_000, dtype=np.float32).reshape(2, -1)

    def program(client):
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("double") and client.is_model_ready("double", "1")
        assert not client.is_model_ready("double", "2") and not client.is_model_ready("none")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_config("double")["max_batch_size"] == 4
        declared = client.get_model_metadata("double")["outputs"]
        assert {"name": "total", "datatype": "FP32", "shape": [-1, 1]} in declared
        client.unregister_system_shared_memory()

        for coding in None, "gzip", "deflate":
            for binary in True, False:
                result = client.infer(
                    "double",
                    [given("x", x, binary=binary)],
                    model_version="1",
                    request_id="mine",
                    request_compression_algorithm=coding,
                    response_compression_algorithm=coding,
                    parameters={"a": 1, "b": "two", "c": True},
                )
                np.testing.assert_array_equal(result.as_numpy("y"), 2 * x)
                assert result.as_numpy("total").shape == (2, 1)
                assert result.get_response()["id"] == "mine"
                assert result.get_response()["parameters"] == {"a": 1, "b": "two", "c": True}
        assert client.get_inference_statistics("double")["model_stats"][0]["inference_count"] == 12
        assert len(client.get_inference_statistics()["model_stats"]) == 1

        pending = [client.async_infer("double", [given("x", x[:, [i]])]) for i in range(4)]
        assert [each.get_result().as_numpy("y")[0, 0] for each in pending] == [0, 2, 4, 6]
        with pytest.raises(InferenceServerException, match=r"\[404\].*did you mean 'double'"):
            client.infer("doubel", [given("x", x)])

    async with listening(Server(models=[double])) as port:
        await with_blocking_client(port, program)


async def test_the_async_client_runs_interleaved_sequences():
    @model(inputs={"x": FLOATS}, outputs={"y": FLOATS}, stateful=True)
    def total(x):
        state = current_context().state
        state["total"] = state.get("total", 0) + x
        return {"y": state["total"]}

    async def run(client, id, values):
        for step, value in enumerate(values):
            result = await client.infer(
                "total",
                [given("x", np.float32([value]))],
                sequence_id=id,
                sequence_start=step == 0,
                sequence_end=step == len(values) - 1,
            )
        return result.as_numpy("y").item()

    async with (
        listening(Server(models=[total])) as port,
        aio.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        runs = run(client, 2**64 - 1, [1, 2, 3]), run(client, "named", [10, 20])
        assert await asyncio.gather(*runs) == [6, 30]
        with pytest.raises(InferenceServerException, match=r"\[400\].*START"):
            await client.infer("total", [given("x", np.float32([1]))], sequence_id=5)


async def test_classification_gives_tritons_strings_with_the_labels(tmp_path, backends):
    config = probe_config(batch=4, x=("FP32", [3]))
    config = config.replace('"x_out"', '"x_out" label_filename: "labels.txt"')
    (write_model(tmp_path, "labelled", config) / "labels.txt").write_text("a\nb\nc\n")
    async with (
        listening(Server(tmp_path, backend_directory=backends, models=[mirror])) as port,
        aio.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):

        async def classes(model, output, tensor):
            outputs = [aio.InferRequestedOutput(output, class_count=2)]
            return (await client.infer(model, [tensor], outputs=outputs)).as_numpy(output).tolist()

        assert await classes(
            "labelled", "x_out", given("x", np.float32([[1, 2, 3], [6, 5, 4]]))
        ) == [
            [b"3.000000:2:c", b"2.000000:1:b"],
            [b"6.000000:0:a", b"5.000000:1:b"],
        ]
        counts = given("INT8", np.int8([[1, 7, 3]]), "INT8")
        assert await classes("mirror", "INT8", counts) == [b"7:1", b"3:2"]
        with pytest.raises(InferenceServerException, match=r"\[400\].*no classification"):
            await classes("mirror", "BYTES", given("BYTES", extremes("BYTES"), "BYTES"))


async def test_the_repository_calls_load_and_unload_but_take_no_code(serve):
    async with (
        listening(serve(), allow_loading=True) as port,
        aio.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        await client.unload_model("echo")
        await client.unload_model("echo", unload_dependents=True)
        states = {it["name"]: it["state"] for it in await client.get_model_repository_index()}
        assert states == {"echo": "UNAVAILABLE", "flow": "READY"}
        for upload in {"config": "{}"}, {"config": "{}", "files": {"file:1/model.py": b"x"}}:
            with pytest.raises(InferenceServerException, match=r"\[403\].*config or files"):
                await client.load_model("echo", **upload)
        assert not await client.is_model_ready("echo")
        await client.load_model("echo")
        result = await client.infer(
            "echo", [given("x", np.float32([3]))], priority=1, timeout=10**7
        )
        assert result.as_numpy("x_out") == [3]
