"""KServe's `infer`, with tensors in the JSON or as binary data after it."""

import math
from collections.abc import Buffer
from typing import Annotated, Any

import msgspec
import numpy as np

from asynctriton import Response, Server, Signature
from asynctriton.errors import shorten, suggest

from .compression import compress, preferred_coding
from .errors import HttpError
from .exchange import JSON, Exchange, sized
from .json import dumps, read_body
from .parameters import Count, Parameters, to_keywords
from .tensors import Array, Datatype, datatype_for, datatype_named, shape_for, to_binary, to_json

_JSON_LENGTH = b"inference-header-content-length"
_BINARY = b"application/octet-stream"


class _InputParameters(msgspec.Struct, gc=False):
    binary_data_size: Count | None = None
    shared_memory_region: str | None = None


class _Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: Annotated[list[Count], msgspec.Meta(max_length=64)]
    data: msgspec.Raw = msgspec.Raw()
    parameters: _InputParameters | None = None


class _OutputParameters(msgspec.Struct, frozen=True, gc=False):
    binary_data: bool = False
    classification: Count = 0
    shared_memory_region: str | None = None


_AS_JSON = _OutputParameters()
_AS_BINARY = _OutputParameters(binary_data=True)


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _OutputParameters = _AS_JSON


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: Parameters | None = None
    id: str | None = None


_REQUEST = msgspec.json.Decoder(_Request)


async def infer(server: Server, exchange: Exchange) -> None:
    body = await exchange.read()
    signature = server.signature(exchange.model, exchange.version)
    if signature.decoupled:
        raise HttpError(
            501, f"model {signature.name!r} is decoupled: it streams, so call generate_stream"
        )
    request, binary = await sized(len(body), _split, body, exchange, signature)
    tensors = _declared_tensors(request, signature, exchange)
    inputs = await sized(len(body), _read_inputs, request, tensors, binary)
    keywords = to_keywords(request.parameters) if request.parameters else {}
    if forms := _output_forms(request):
        keywords["outputs"] = list(forms)
    response = await server.infer(
        exchange.model,
        inputs,
        version=exchange.version,
        request_id=request.id,
        device="cpu",
        **keywords,
    )
    if not forms:
        is_binary = request.parameters and request.parameters.get("binary_data_output")
        forms = dict.fromkeys(response, _AS_BINARY if is_binary else _AS_JSON)

    size = 0
    for array in response.values():
        size += array.nbytes
    answer, *tails = await sized(size, _write, response, signature, forms)
    if tails:
        exchange.add_header(_JSON_LENGTH, b"%d" % len(answer))
        answer = b"".join([answer, *tails])
    accepted = exchange.headers.get(b"accept-encoding")
    if accepted and (coding := preferred_coding(accepted)):
        answer = await sized(len(answer), compress, answer, coding)
        exchange.add_header(b"content-encoding", coding.encode())
    await exchange.answer(answer, _BINARY if tails else JSON)


def _split(body: bytes, exchange: Exchange, signature: Signature) -> tuple[_Request, Buffer]:
    """The request's JSON, and the binary data after it."""
    declared = exchange.headers.get(_JSON_LENGTH)
    if declared is None:
        return read_body(_REQUEST, body), b""
    if not (declared.isdigit() and len(declared) < 20 and (length := int(declared)) <= len(body)):
        raise HttpError(
            400,
            f"Inference-Header-Content-Length: expected 0 to {len(body)}, the size of the body, "
            f"got {shorten(declared.decode('latin-1'))}",
        )
    if length == 0:
        return _raw_request(body, signature)
    return read_body(_REQUEST, body[:length]), memoryview(body)[length:]


def _raw_request(body: bytes, signature: Signature) -> tuple[_Request, Buffer]:
    """A body with no JSON is the data of the model's one input."""
    if len(signature.inputs) != 1:
        raise HttpError(400, f"a raw request fills one input, not {list(signature.inputs)}")
    [(name, spec)] = signature.inputs.items()
    datatype = datatype_for(spec.dtype)
    data = to_binary(np.array([body], object)) if datatype.is_bytes else body
    count = 1 if datatype.is_bytes else len(body) // datatype.least_size
    shape = shape_for(count, spec, signature.max_batch_size > 0, f"input {name!r}")
    size = _InputParameters(len(memoryview(data)))
    only = _Input(name, datatype.name, shape, parameters=size)
    return _Request([only], parameters={"binary_data_output": True}), data


def _declared_tensors(
    request: _Request, signature: Signature, exchange: Exchange
) -> dict[str, tuple[Datatype, int]]:
    """Each input's type and number of elements, checked before any memory is taken for them."""
    tensors: dict[str, tuple[Datatype, int]] = {}
    size = 0
    for each in request.inputs:
        spec = signature.inputs.get(each.name)
        if spec is None:
            raise HttpError(
                400,
                f"model {signature.name!r} has no input {shorten(each.name)}: "
                f"{suggest(each.name, signature.inputs)}",
            )
        if each.name in tensors:
            raise HttpError(400, f"input {each.name!r} is given twice")
        datatype = datatype_for(spec.dtype)
        if each.datatype != datatype.name:
            raise HttpError(
                400,
                f"input {each.name!r} of model {signature.name!r}: expected datatype "
                f"{datatype.name}, got {datatype_named(each.datatype).name}",
            )
        count = math.prod(each.shape)
        tensors[each.name] = datatype, count
        size += count * datatype.least_size
    exchange.charge_for_tensors(size)
    return tensors


def _read_inputs(
    request: _Request, tensors: dict[str, tuple[Datatype, int]], binary: Buffer
) -> dict[str, Array]:
    inputs = {}
    rest = memoryview(binary)
    for each in request.inputs:
        datatype, count = tensors[each.name]
        label = f"input {each.name!r}"
        size = None
        if each.parameters:
            _refuse_shared_memory(each.parameters)
            size = each.parameters.binary_data_size
        if (size is None) != bool(each.data):
            raise HttpError(400, f"{label} needs either 'data' or 'binary_data_size'")
        if size is None:
            array = datatype.from_json(bytes(each.data), count, label)
        elif size > len(rest):
            raise HttpError(
                400, f"{label}: its binary_data_size is over the {len(rest)} bytes that are left"
            )
        else:
            array, rest = datatype.from_binary(rest[:size], count, label), rest[size:]
        try:
            inputs[each.name] = array.reshape(each.shape)
        except ValueError:
            raise HttpError(400, f"{label}: an axis of its shape is too long") from None
    if rest:
        raise HttpError(400, f"{len(rest)} bytes of binary data belong to no input")
    return inputs


def _output_forms(request: _Request) -> dict[str, _OutputParameters]:
    forms = {}
    for each in request.outputs or ():
        _refuse_shared_memory(each.parameters)
        forms[each.name] = each.parameters
    return forms


def _refuse_shared_memory(parameters: _InputParameters | _OutputParameters) -> None:
    if parameters.shared_memory_region is not None:
        raise HttpError(400, "shared_memory_region is not supported: send tensors as binary data")


def _write(
    response: Response, signature: Signature, forms: dict[str, _OutputParameters]
) -> list[Any]:
    """The response's JSON, then the data of each binary output."""
    outputs, tails = [], []
    for name, array in response.items():
        form = forms.get(name, _AS_JSON)
        spec = signature.outputs.get(name)
        if form.classification:
            array = _classes(response, name, form.classification, signature)
        elif spec and not spec.shape and array.ndim == (signature.max_batch_size > 0):
            array = array[..., np.newaxis]  # Triton has no shape (), and its metadata says [1].
        datatype = datatype_for(array.dtype).name
        output: dict[str, object] = {"name": name, "datatype": datatype, "shape": array.shape}
        if form.binary_data:
            tails.append(tail := to_binary(array))
            output["parameters"] = {"binary_data_size": len(memoryview(tail))}
        else:
            output["data"] = to_json(array.ravel(), name)
        outputs.append(output)
    answer = describe(response)
    if response.parameters:
        answer["parameters"] = response.parameters
    answer["outputs"] = outputs
    return [dumps(answer), *tails]


def describe(response: Response) -> dict[str, Any]:
    answer = {"model_name": response.model, "model_version": str(response.version)}
    return {"id": response.id} | answer if response.id else answer


def _classes(response: Response, name: str, count: int, signature: Signature) -> Array:
    """Triton's "score:index:label" for the best of each row."""
    if response[name].dtype.kind in "bO":
        raise HttpError(400, f"output {name!r} holds no scores, so it has no classification")
    form = "d" if response[name].dtype.kind in "iu" else "f"
    rows = [
        [
            f"{each.score:{form}}:{each.index}{f':{each.label}' if each.label else ''}".encode()
            for each in row
        ]
        for row in response.top_k(name, count)
    ]
    return np.array(rows if signature.max_batch_size else rows[0], object)
