"""Who may call an `App`, and how much they may ask of it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from asynctriton.errors import InvalidArgumentError, check_number


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """The keywords of `App`. Times are in seconds and sizes in bytes."""

    api_key: str | None = field(default=None, repr=False)
    """Required as `Authorization: Bearer KEY`, on everything but the health checks."""
    allowed_hosts: Collection[str] = ()
    """Names that clients may call the server by, besides localhost and IP addresses."""
    allowed_origins: Collection[str] = ()
    """Web pages that may call it, such as "https://app.example"."""
    allow_loading: bool = False
    """Whether clients may load and unload the models that the server already has."""
    max_body_size: int = 64 << 20
    """Of one request: as it is sent, after decompression, and as tensors."""
    max_requests: int = 1024
    """Requests being served at once. Further ones get 503."""
    max_total_size: int = 1 << 30
    """The same, for the size of their bodies. A larger request runs alone."""
    client_timeout: float = 30.0
    """How long a client may take over its request, or leave a response unread."""

    def __post_init__(self) -> None:
        for name in "max_body_size", "max_requests", "max_total_size":
            check_number(name, getattr(self, name), least=1)
        check_number("client_timeout", self.client_timeout, whole=False)
        if not self.client_timeout:
            raise InvalidArgumentError("client_timeout: expected a number above 0, got 0")
        key = self.api_key
        if key is not None and not (key and key.isprintable() and key == key.strip()):
            raise InvalidArgumentError("api_key: expected printable text with no space at its ends")
        for name in "allowed_hosts", "allowed_origins":
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        for origin in self.allowed_origins:
            if origin != "*" and "://" not in origin:
                raise InvalidArgumentError(
                    f"allowed_origins: expected one such as 'https://app.example', got {origin!r}"
                )
