"""KServe's calls about the server and its models."""

from contextlib import suppress

import msgspec

from asynctriton import NotFoundError, Server
from asynctriton.errors import shorten

from .errors import HttpError, without_paths
from .exchange import Exchange, sized
from .json import read_body
from .parameters import Parameters

_TEXT = b"text/plain"
_PROMETHEUS = b"text/plain; version=0.0.4; charset=utf-8"
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
)


class _RepositoryRequest(msgspec.Struct):
    ready: bool = False
    parameters: Parameters = {}


_REPOSITORY_REQUEST = msgspec.json.Decoder(_RepositoryRequest)


async def live(server: Server, exchange: Exchange) -> None:
    await _confirm(exchange, await server.is_live(), "the server is not live")


async def ready(server: Server, exchange: Exchange) -> None:
    await _confirm(exchange, await server.is_ready(), "the server is not ready")


async def model_ready(server: Server, exchange: Exchange) -> None:
    is_ready = await server.is_ready(exchange.model, exchange.version)
    await _confirm(exchange, is_ready, f"model {exchange.model!r} is not ready")


async def _confirm(exchange: Exchange, holds: bool, denial: str) -> None:
    if not holds:
        raise HttpError(400, denial)  # The protocol's "false".
    await exchange.answer(b"", _TEXT)


async def metadata(server: Server, exchange: Exchange) -> None:
    core = await server.metadata()
    await exchange.answer_json(core.to_json() | {"extensions": _EXTENSIONS})


async def model_metadata(server: Server, exchange: Exchange) -> None:
    report = await server.model_metadata(exchange.model, exchange.version)
    await exchange.answer_json(report.to_json())


async def config(server: Server, exchange: Exchange) -> None:
    report = await server.config(exchange.model, exchange.version)
    await exchange.answer_json(_hide_paths(report.to_json()))


async def statistics(server: Server, exchange: Exchange) -> None:
    reports = await server.statistics(exchange.model or None, exchange.version)
    await exchange.answer_json({"model_stats": [each.to_json() for each in reports]})


async def metrics(server: Server, exchange: Exchange) -> None:
    await exchange.answer((await server.metrics()).encode(), _PROMETHEUS)


async def index(server: Server, exchange: Exchange) -> None:
    only_ready = (await _read(exchange)).ready
    entries = [each.to_json() for each in await server.index()]
    for entry in entries:
        if "reason" in entry:
            entry["reason"] = without_paths(entry["reason"])
    await exchange.answer_json(
        [it for it in entries if not only_ready or it.get("state") == "READY"]
    )


async def load(server: Server, exchange: Exchange) -> None:
    # Files are code, and a config can name code anywhere on the machine.
    for name in await _change(exchange):
        raise HttpError(
            403, f"parameter {shorten(name)} is refused: a request can't supply a config or files"
        )
    await server.load(exchange.model)
    await exchange.answer(b"")


async def unload(server: Server, exchange: Exchange) -> None:
    dependents = (await _change(exchange)).get("unload_dependents", False)
    if not isinstance(dependents, bool):
        raise HttpError(400, "parameter 'unload_dependents': expected true or false")
    with suppress(NotFoundError):  # As in Triton, unloading twice is no error.
        await server.unload(exchange.model, dependents=dependents)
    await exchange.answer(b"")


async def shared_memory_status(server: Server, exchange: Exchange) -> None:
    await exchange.answer_json([])


async def unregister_shared_memory(server: Server, exchange: Exchange) -> None:
    """Programs clear the regions before they start, and there are never any."""
    await exchange.answer(b"")


async def unsupported(server: Server, exchange: Exchange) -> None:
    raise HttpError(501, "shared memory, and trace and log settings, are not supported over HTTP")


async def _change(exchange: Exchange) -> Parameters:
    if not exchange.traffic.settings.allow_loading:
        raise HttpError(
            403, "loading and unloading are off; turn them on with --allow-loading (allow_loading)"
        )
    return (await _read(exchange)).parameters


async def _read(exchange: Exchange) -> _RepositoryRequest:
    body = await exchange.read()
    return await sized(len(body), read_body, _REPOSITORY_REQUEST, body or b"{}")


def _hide_paths(value: object) -> object:
    match value:
        case dict():
            return {key: _hide_paths(each) for key, each in value.items()}
        case list():
            return [_hide_paths(each) for each in value]
        case str() if value.startswith(("/", "~/")) and len(value) > 1:
            return "<path>"
    return value
