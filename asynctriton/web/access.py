"""Keeps out web pages from other origins, and clients without the key."""

import functools
import hashlib
import hmac
import ipaddress

from asynctriton.errors import shorten

from .errors import HttpError
from .exchange import Exchange
from .settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._hosts = {_host_name(host) for host in settings.allowed_hosts}
        self._origins = {each.lower().rstrip("/").encode() for each in settings.allowed_origins}
        self._key = None if settings.api_key is None else _digest(settings.api_key.encode())
        self._knows_host = functools.lru_cache(64)(self._is_our_host)

    def check_caller(self, exchange: Exchange) -> None:
        headers = exchange.headers
        host = headers.get(b"host", b"localhost")
        if not self._knows_host(host):
            raise HttpError(
                403,
                f"this server does not answer to the host {shorten(host.decode('latin-1'))}; "
                "name it with --allow-host (allowed_hosts)",
            )
        origin = headers.get(b"origin")
        if origin is None:
            # A browser sends no origin for an image or a script, but it does say this.
            if headers.get(b"sec-fetch-site") not in (b"cross-site", b"same-site"):
                return
        elif origin in self._origins or b"*" in self._origins:
            exchange.add_header(b"access-control-allow-origin", origin)
            exchange.add_header(b"access-control-expose-headers", b"*")
            exchange.add_header(b"vary", b"origin")
            return
        elif origin.partition(b"://")[2] == host:
            return
        raise HttpError(
            403,
            "a web page from another origin may not call this server; "
            "name it with --allow-origin (allowed_origins)",
        )

    def check_key(self, exchange: Exchange) -> None:
        if self._key is None:
            return
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(_digest(key), self._key) and scheme.lower() == b"bearer"):
            raise HttpError(
                401,
                "the API key is missing or wrong: send 'Authorization: Bearer KEY'",
                headers={"www-authenticate": "Bearer"},
            )

    def _is_our_host(self, host: bytes) -> bool:
        """DNS rebinding needs a name that someone else controls, so an address is always safe."""
        name = _host_name(host.decode("latin-1"))
        if name == "localhost" or name in self._hosts or "*" in self._hosts:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _host_name(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdecimal() else host).strip("[]").lower()


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not even tell the key's."""
    return hashlib.sha256(key).digest()
