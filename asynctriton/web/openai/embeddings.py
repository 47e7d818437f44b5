"""`/v1/embeddings`."""

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from asynctriton import Response, Server

from ..errors import HttpError
from ..exchange import Exchange, sized
from ..json import dumps, numbers
from .protocol import Reader, signature_of

_MAX_TEXTS = 2048


class _Request(msgspec.Struct, gc=False):
    model: str
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=_MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


_read = Reader(_Request, neutral={})


async def embeddings(server: Server, exchange: Exchange) -> None:
    body = await exchange.read()
    request = await sized(len(body), _read, body)
    signature = signature_of(server, request.model, "text", "embedding", "embeddings")
    shape = signature.outputs["embedding"].shape
    if request.dimensions is not None and (request.dimensions,) != shape:
        message = f"'dimensions' is not supported: this model's vectors have the shape {shape}"
        raise HttpError(400, message, field="dimensions")

    texts = [request.input] if isinstance(request.input, str) else request.input
    spec = signature.inputs["text"]
    rows = signature.max_batch_size or (len(texts) if spec.shape == (-1,) else 1)
    axes = (-1,) + (1,) * len(spec.shape) * bool(signature.max_batch_size)
    column = np.array(texts, object).reshape(axes)
    # One after another, so that other clients' requests get their turn in between.
    responses = [
        await server.infer(request.model, {"text": column[start : start + rows]}, device="cpu")
        for start in range(0, len(texts), rows)
    ]
    size = len(responses) * responses[0]["embedding"].nbytes
    await exchange.answer(await sized(size, _write, request, responses, len(texts)))


def _write(request: _Request, responses: list[Response], count: int) -> bytes:
    parts = [each["embedding"].ravel() for each in responses]
    vectors = np.concatenate(parts, dtype="<f4").reshape(count, -1)
    encode = _base64 if request.encoding_format == "base64" else numbers
    counts: list[Any] = [each.parameters.get("prompt_tokens") for each in responses]
    tokens = None if None in counts else sum(counts)
    return dumps(
        {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": encode(vector)}
                for index, vector in enumerate(vectors)
            ],
            "model": request.model,
            "usage": None if tokens is None else {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )


def _base64(vector: Any) -> str:
    return base64.b64encode(vector).decode()
