"""Triton's `generate` and `generate_stream`: a flat JSON object in, and such objects out."""

from typing import Annotated, Any

import msgspec

from asynctriton import Response, Server, Signature
from asynctriton.errors import shorten

from .errors import HttpError
from .events import event, send_events
from .exchange import Exchange, sized
from .inference import describe
from .json import read_body, read_part
from .parameters import MAX_PARAMETERS, Parameters, Value, to_keywords
from .tensors import Array, datatype_for, shape_for, to_json

_FIELDS = msgspec.json.Decoder(
    Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=MAX_PARAMETERS)]
)
_PARAMETERS = msgspec.json.Decoder(Parameters)
_VALUE = msgspec.json.Decoder(Value)
_TEXT = msgspec.json.Decoder(str)


async def generate(server: Server, exchange: Exchange) -> None:
    inputs, keywords = await _read(server, exchange)
    async with server.stream(exchange.model, inputs, **keywords) as responses:
        response = await anext(responses, None)
        if response is None or await anext(responses, None) is not None:
            raise HttpError(
                400,
                f"model {exchange.model!r} did not give exactly 1 response: use generate_stream",
            )
    size = sum(array.nbytes for array in response.values())
    await exchange.answer_json(await sized(size, _answer, response))


async def generate_stream(server: Server, exchange: Exchange) -> None:
    inputs, keywords = await _read(server, exchange)
    async with server.stream(exchange.model, inputs, **keywords) as responses:
        events = (event(_answer(response)) async for response in responses)
        await send_events(events, exchange.start, exchange.send)


def flatten(response: Response) -> dict[str, Any]:
    """Parameters and outputs side by side. An output of one element is that element."""
    return response.parameters | {
        name: to_json(array.reshape(() if array.size == 1 else -1), name)
        for name, array in response.items()
    }


def _answer(response: Response) -> dict[str, Any]:
    return describe(response) | flatten(response)


async def _read(server: Server, exchange: Exchange) -> tuple[dict[str, Array], dict[str, Any]]:
    body = await exchange.read()
    signature = server.signature(exchange.model, exchange.version)
    fields = await sized(len(body), read_body, _FIELDS, body)
    data = {name: bytes(fields.pop(name)) for name in signature.inputs if name in fields}
    exchange.charge_for_tensors(sum(_size(signature, *each) for each in data.items()))
    inputs = {name: await sized(len(body), _tensor, signature, name, data[name]) for name in data}

    parameters = read_part(_PARAMETERS, fields.pop("parameters", b"{}"), "'parameters'")
    keywords: dict[str, Any] = {"version": exchange.version, "device": "cpu"}
    if "id" in fields:
        keywords["request_id"] = read_part(_TEXT, fields.pop("id"), "'id'")
    for name, value in fields.items():
        what = f"{shorten(name)} is none of the inputs {list(signature.inputs)}, and as a parameter"
        parameters[name] = read_part(_VALUE, value, what)
    return inputs, keywords | to_keywords(parameters)


def _size(signature: Signature, name: str, data: bytes) -> int:
    datatype = datatype_for(signature.inputs[name].dtype)
    return 0 if datatype.is_bytes else (data.count(b",") + 1) * datatype.least_size


def _tensor(signature: Signature, name: str, data: bytes) -> Array:
    spec, label = signature.inputs[name], f"input {name!r}"
    listed = data if data.startswith(b"[") else b"[%b]" % data
    array = datatype_for(spec.dtype).from_json(listed, None, label)
    shape = shape_for(len(array), spec, signature.max_batch_size > 0, label)
    if listed.lstrip(b"[ \t\r\n") != listed[1:].lstrip():
        raise HttpError(400, f"{label}: generate takes a flat list; send a shape with infer")
    return array.reshape(shape)
