"""Which handler serves which path."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from asynctriton import Server
from asynctriton.errors import shorten

from . import generation, inference, management
from .errors import HttpError
from .exchange import Exchange
from .openai import completions, embeddings, protocol

type Handler = Callable[[Server, Exchange], Awaitable[None]]

HEALTH_CHECKS = {management.live, management.ready}
"""They need no key."""
NEVER_REFUSED = {*HEALTH_CHECKS, management.model_ready, management.metrics}
"""They answer however loaded the server is."""

_NAME = r"(?P<model>[^/]{1,255})"
_MODEL = rf"/v2/models/{_NAME}(?:/versions/(?P<version>[0-9]{{1,18}}))?"
_SHARED_MEMORY = r"/v2/(?:system|cuda)sharedmemory(?:/region/[^/]{1,255})?"
_TABLE: list[tuple[str, str, Handler]] = [
    ("POST", f"{_MODEL}/infer", inference.infer),
    ("POST", f"{_MODEL}/generate", generation.generate),
    ("POST", f"{_MODEL}/generate_stream", generation.generate_stream),
    ("GET", "/v2", management.metadata),
    ("GET", "/v2/health/live", management.live),
    ("GET", "/v2/health/ready", management.ready),
    ("GET", "/v2/models/stats", management.statistics),
    ("GET", _MODEL, management.model_metadata),
    ("GET", f"{_MODEL}/ready", management.model_ready),
    ("GET", f"{_MODEL}/config", management.config),
    ("GET", f"{_MODEL}/stats", management.statistics),
    ("GET", "/metrics", management.metrics),
    ("POST", "/v2/repository/index", management.index),
    ("POST", f"/v2/repository/models/{_NAME}/load", management.load),
    ("POST", f"/v2/repository/models/{_NAME}/unload", management.unload),
    ("GET", f"{_SHARED_MEMORY}/status", management.shared_memory_status),
    ("POST", f"{_SHARED_MEMORY}/unregister", management.unregister_shared_memory),
    ("POST", f"{_SHARED_MEMORY}/register", management.unsupported),
    ("GET, POST", f"(?:/v2|{_MODEL})/trace/setting|/v2/logging", management.unsupported),
    ("GET", "/v1/models", protocol.list_models),
    ("GET", f"/v1/models/{_NAME}", protocol.retrieve_model),
    ("POST", "/v1/embeddings", embeddings.embeddings),
    ("POST", "/v1/completions", completions.completions),
    ("POST", "/v1/chat/completions", completions.chat_completions),
]


class Route(NamedTuple):
    handler: Handler
    model: str
    version: int | None


@functools.lru_cache(1024)
def find_route(method: str, path: str) -> Route:
    for methods, pattern, handler in _TABLE:
        if match := re.fullmatch(pattern, path):
            if method.replace("HEAD", "GET") not in methods.split(", "):
                raise HttpError(405, f"this path takes {methods}", headers={"allow": methods})
            model, version = map(match.groupdict().get, ("model", "version"))
            return Route(handler, model or "", int(version) if version else None)
    raise HttpError(404, f"there is no path {shorten(path)}: KServe is under /v2, OpenAI under /v1")
