"""What OpenAI's endpoints share: the list of models, the check of fields, and errors."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from asynctriton import NotFoundError, Server, Signature
from asynctriton.errors import shorten

from ..errors import HttpError
from ..exchange import Exchange
from ..json import read_body

_STARTED = int(time.time())
_FIELDS = msgspec.json.Decoder(Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=256)])
_LONGEST_NEUTRAL = 100
_WITHOUT_EFFECT = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
_KINDS = {401: "authentication_error", 403: "permission_error"}
_CODES = {401: "invalid_api_key"}


class Reader[T: msgspec.Struct]:
    """Reads a request, and refuses by name any field that would change the answer in vain.

    `neutral` gives, for fields that are not supported, the values that ask for nothing.
    """

    def __init__(self, kind: type[T], neutral: Mapping[str, list[Any]]) -> None:
        self._decoder = msgspec.json.Decoder(kind)
        self._accepted = _WITHOUT_EFFECT.union(kind.__struct_fields__)
        self._neutral = neutral

    def __call__(self, body: bytes) -> T:
        for name, raw in read_body(_FIELDS, body).items():
            if name not in self._accepted and not self._is_neutral(name, raw):
                raise HttpError(400, f"{shorten(name)} is not supported", field=name[:80])
        return read_body(self._decoder, body)

    def _is_neutral(self, name: str, raw: msgspec.Raw) -> bool:
        if len(raw) > _LONGEST_NEUTRAL:
            return False
        value = read_body(msgspec.json.Decoder(), bytes(raw))
        return value is None or value in self._neutral.get(name, ())


def signature_of(server: Server, model: str, given: str, taken: str, purpose: str) -> Signature:
    """The model's signature, if it has the input and the output that an endpoint uses."""
    signature = _find(server, model)
    spec = signature.inputs.get(given)
    if not (spec and isinstance(spec.dtype, type) and taken in signature.outputs):
        raise HttpError(
            400,
            f"model {model!r} can't give {purpose}, which need a text input {given!r} "
            f"and an output {taken!r}",
            field="model",
        )
    return signature


def _find(server: Server, model: str) -> Signature:
    try:
        return server.signature(model)
    except NotFoundError as error:
        raise HttpError(404, str(error), field="model") from None


async def list_models(server: Server, exchange: Exchange) -> None:
    await exchange.answer_json({"object": "list", "data": [*map(_describe, server.models)]})


async def retrieve_model(server: Server, exchange: Exchange) -> None:
    await exchange.answer_json(_describe(_find(server, exchange.model).name))


def _describe(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "asynctriton"}


def error_body(error: HttpError) -> dict[str, object]:
    is_model = (error.status, error.field) == (404, "model")
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": _KINDS.get(error.status, usual),
            "param": error.field,
            "code": "model_not_found" if is_model else _CODES.get(error.status),
        }
    }
