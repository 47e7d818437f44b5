"""KServe requests as other clients write them, and as nobody should."""

import gzip
import json
import struct

import ml_dtypes
import numpy as np
import pytest
from web.served import FLOATS, Held, double, events_in, in_memory, mirror, request, tensor, words

from asynctriton import Spec, model

pytestmark = pytest.mark.one_loop
INFER = "/v2/models/double/infer"
MIRROR = "/v2/models/mirror/infer"
JSON_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture
async def client():
    async with in_memory(double, mirror, words) as client:
        yield client


def mirrored(datatype, data, shape=(1, 1)):
    return {"inputs": [tensor(data, datatype, datatype, shape=shape)]}


async def test_the_answer_has_tritons_form(client):
    response = await client.post(INFER, json=request(id="a"))
    assert response.json() == {
        "id": "a",
        "model_name": "double",
        "model_version": "1",
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [1, 2], "data": [2, 4]},
            {"name": "total", "datatype": "FP32", "shape": [1, 1], "data": [3]},
        ],
    }


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_every_half_precision_number_survives_json(client, dtype):
    datatype = Spec(dtype).triton_type
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
    body = json.dumps(mirrored(datatype, values.tolist(), (1, 2**16)))
    [output] = (await client.post(MIRROR, content=body)).json()["outputs"]
    np.testing.assert_array_equal(np.array(output["data"]).astype(dtype).astype(float), values)


@pytest.mark.parametrize(
    ("datatype", "data", "shape", "flat"),
    [
        ("INT8", [[1, 2], [3, 4]], (2, 2), [1, 2, 3, 4]),
        ("BYTES", [["[a", "b,"], ["]", "NaN"]], (2, 2), ["[a", "b,", "]", "NaN"]),
        ("BYTES", ["[" * 200], (1, 1), ["[" * 200]),
        ("BYTES", ['\\"' + "{" * 200], (1, 1), ['\\"' + "{" * 200]),
        ("FP32", [], (0, 3), []),
        ("BYTES", [], (0, 3), []),
    ],
)
async def test_nested_empty_and_pretty_printed_data_is_read(client, datatype, data, shape, flat):
    body = json.dumps(mirrored(datatype, data, shape), indent=2)
    [output] = (await client.post(MIRROR, content=body)).json()["outputs"]
    assert (output["data"], output["shape"]) == (flat, list(shape))


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", 400, "not valid JSON"),
        ('{"inputs": [', 400, "not valid JSON"),
        (b'{"id": "\xff", "inputs": []}', 400, "not valid JSON"),
        ("[]", 400, "Expected `object`"),
        ({}, 400, "`inputs`"),
        ('{"other": ' + "[" * 100_000, 400, "nested more than 64"),
        (mirrored("FP32", [1, 2]), 400, "shape has 1 elements, and its data has 2"),
        (mirrored("FP32", [[], []], (1, 2)), 400, "input 'FP32'"),
        (mirrored("FP32", 1), 400, "array"),
        (mirrored("FP32", ["1"]), 400, "got `str`"),
        (mirrored("FP32", [None]), 400, "got `null`"),
        (mirrored("FP32", [1e39]), 400, "input 'FP32'"),
        (mirrored("FP16", [65520]), 400, "input 'FP16'"),
        (mirrored("INT8", [128]), 400, "does not fit INT8"),
        (mirrored("UINT64", [-1]), 400, "does not fit UINT64"),
        (mirrored("INT32", [1.5]), 400, "Expected `int`"),
        (mirrored("INT32", [float("nan")]), 400, "Expected `int`"),
        (mirrored("BOOL", [1]), 400, "Expected `bool`"),
        (mirrored("BYTES", [float("nan")]), 400, "Expected `str`"),
        (mirrored("BYTES", ["\ud800"]), 400, "JSON"),
        (mirrored("FP32", [1], (-1, -1)), 400, "shape"),
        (mirrored("FP32", [1], (1,)), 400, "expected shape"),
        (mirrored("FP32", [1], (2**40, 2**40)), 413, "max_body_size"),
        (mirrored("FP32", [], (0, 2**70)), 400, "too long"),
        ({"inputs": [tensor(name="FP32", datatype="INT8")]}, 400, "expected datatype FP32"),
        ({"inputs": [tensor(name="FP32", datatype="float32")]}, 400, "not one of Triton's"),
        ({"inputs": [tensor(name="FP33")]}, 400, "did you mean 'FP32'"),
        ({"inputs": [tensor(name="FP32")] * 2}, 400, "given twice"),
        ({"inputs": [{"name": "FP32", "datatype": "FP32", "shape": [1]}]}, 400, "'data'"),
        (mirrored("FP32", [1]) | {"outputs": [{"name": "z"}]}, 400, "no output 'z'"),
        (mirrored("FP32", [1]) | {"id": "a\0b"}, 400, "NUL"),
        (mirrored("FP32", [1]) | {"parameters": {"a": [1]}}, 400, "parameters"),
        (mirrored("FP32", [1]) | {"parameters": {"triton_a": 1}}, 400, "reserved"),
        (mirrored("FP32", [1]) | {"parameters": {"priority": "high"}}, 400, "priority"),
        (
            {"inputs": [tensor(name="FP32", parameters={"shared_memory_region": "r"})]},
            400,
            "shared_memory_region",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_malformed_request_is_refused_by_its_cause(client, body, status, cause):
    response = await client.post(MIRROR, content=json.dumps(body) if type(body) is dict else body)
    assert response.status_code == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("datatype", "size", "data", "cause"),
    [
        ("FP32", 4, b"abc", "over the 3 bytes"),
        ("FP32", 3, b"abc", "needs 4 bytes"),
        ("FP32", 4, b"abcde", "1 bytes of binary data belong to no input"),
        ("BYTES", 2, b"\0\0", "not 1 strings"),
        ("BYTES", 5, b"\xff\xff\xff\xffa", "not 1 strings"),
        ("BYTES", 5, b"\0\0\0\0a", "not 1 strings"),
        ("BYTES", 5, b"\1\0\0\0\xff", "not UTF-8"),
    ],
)
async def test_binary_data_must_match_its_description(client, datatype, size, data, cause):
    described = {"name": datatype, "datatype": datatype, "shape": [1, 1]}
    head = json.dumps({"inputs": [described | {"parameters": {"binary_data_size": size}}]}).encode()
    response = await client.post(MIRROR, content=head + data, headers={JSON_LENGTH: str(len(head))})
    assert response.status_code == 400
    assert cause in response.json()["error"]


@pytest.mark.parametrize("length", ["-1", "3", "x", "9" * 5000])
async def test_a_wrong_json_length_is_refused(client, length):
    response = await client.post(MIRROR, content="{}", headers={JSON_LENGTH: length})
    assert response.status_code == 400
    assert JSON_LENGTH in response.json()["error"]


@pytest.mark.parametrize("padding", range(4))
async def test_a_model_gets_aligned_arrays_whatever_the_length_of_the_json(padding):
    @model(inputs={"x": FLOATS}, outputs={"aligned": Spec("bool")})
    def check(x):
        return {"aligned": x.flags.aligned}

    described = {"name": "x", "datatype": "FP32", "shape": [1]}
    head = json.dumps({"inputs": [described | {"parameters": {"binary_data_size": 4}}]})
    head += " " * padding
    async with in_memory(check) as client:
        headers = {JSON_LENGTH: str(len(head))}
        response = await client.post(
            "/v2/models/check/infer", content=head + "abcd", headers=headers
        )
    assert response.json()["outputs"][0]["data"] == [True]


async def test_a_raw_body_fills_the_one_input(client):
    response = await client.post(INFER, content=struct.pack("2f", 1, 2), headers={JSON_LENGTH: "0"})
    assert struct.unpack("3f", response.content[int(response.headers[JSON_LENGTH]) :]) == (2, 4, 3)


@pytest.mark.parametrize(
    ("accepted", "used"),
    [
        ("gzip", "gzip"),
        ("gzip;q=0.5, deflate", "deflate"),
        ("gzip;q=0", None),
        ("br", None),
        ("gzip, deflate", None),
    ],
)
async def test_the_answer_is_compressed_only_by_the_clients_choice(client, accepted, used):
    response = await client.post(INFER, json=request(), headers={"Accept-Encoding": accepted})
    assert response.headers.get("content-encoding") == used
    assert response.json()["outputs"][0]["data"] == [2, 4]


@pytest.mark.parametrize(
    ("coding", "body", "status", "cause"),
    [
        ("br", b"{}", 415, "'br'"),
        ("gzip", b"{}", 400, "not valid gzip"),
        ("gzip", gzip.compress(b"{}")[:-3], 400, "cut short"),
        ("gzip", gzip.compress(b"{}") + b"more", 400, "goes on"),
    ],
    ids=["unknown", "plain", "short", "long"],
)
async def test_broken_compression_is_named(client, coding, body, status, cause):
    response = await client.post(INFER, content=body, headers={"Content-Encoding": coding})
    assert (response.status_code, cause in response.text) == (status, True)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", INFER, 405),
        ("GET", "/nothing", 404),
        ("GET", "/v2/models/double/versions/2", 404),
        ("GET", "/v2/models/double/versions/x", 404),
        ("GET", "/v2/models/none/config", 404),
        ("GET", "/v2/models/none/ready", 400),
        ("GET", "/v2/logging", 501),
        ("POST", "/v2/models/words/infer", 501),
    ],
)
async def test_a_wrong_path_gets_its_status(client, method, path, status):
    response = await client.request(method, path)
    assert (response.status_code, list(response.json())) == (status, ["error"])


async def test_the_timeout_parameter_is_in_microseconds():
    async with in_memory(*Held().models) as client:
        body = request([1], parameters={"timeout": 20_000})
        response = await client.post("/v2/models/slow/infer", json=body)
    assert (response.status_code, "0.02 s" in response.text) == (504, True)


async def test_metrics_count_the_requests(client):
    await client.post(INFER, json=request())
    metrics = (await client.get("/metrics")).text
    assert 'nv_inference_request_success{model="double",version="1"} 1' in metrics


async def test_generate_maps_fields_to_inputs_and_parameters(client):
    body = {"x": [1, 2], "id": "a", "mode": "fast", "parameters": {"k": 0.5}}
    response = await client.post("/v2/models/double/generate", json=body)
    assert response.json() == {
        "id": "a",
        "model_name": "double",
        "model_version": "1",
        "k": 0.5,
        "mode": "fast",
        "y": [2, 4],
        "total": 3,
    }


@pytest.mark.parametrize(
    ("model", "body", "cause"),
    [
        ("words", {"text": "a b"}, "generate_stream"),
        ("words", {"text": ["a", "b"]}, "don't fill its shape"),
        ("words", {"txet": "a"}, "'text' of model 'words' is required"),
        ("double", {"x": [[1], [2]]}, "flat list"),
        ("double", {"x": 1, "z": [1]}, "'z' is none of the inputs"),
    ],
)
async def test_generate_refuses_what_it_cant_map(client, model, body, cause):
    response = await client.post(f"/v2/models/{model}/generate", json=body)
    assert (response.status_code, cause in response.json()["error"]) == (400, True)


async def test_generate_stream_sends_an_event_for_each_response_then_the_error(client):
    text = "a \n\ndata:forged fail"
    response = await client.post("/v2/models/words/generate_stream", json={"text": text})
    *good, (_, failure) = events_in(response)
    assert [data["word"] for _, data in good] == ["a", "\n\ndata:forged"]
    assert failure == {"error": "model 'words' raised RuntimeError: it broke in <path>"}


async def test_a_stream_that_fails_at_once_gets_a_status(client):
    response = await client.post("/v2/models/words/generate_stream", json={"text": "fail"})
    assert response.status_code == 500
