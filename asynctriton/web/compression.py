"""gzip and deflate, the two codings of Triton's protocol."""

import re
import zlib
from collections.abc import Iterator

from .errors import HttpError

_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_PIECE = 1 << 18
_WEIGHTED = re.compile(rb"(gzip|deflate|identity)\s*(?:;\s*q=(\d(?:\.\d*)?))?")


def decompress(body: bytes, coding: str) -> Iterator[bytes]:
    """The content in small pieces, so that the caller can stop at its limit."""
    inflater = zlib.decompressobj(_WINDOWS[coding])
    try:
        for start in range(0, len(body), _PIECE):
            yield inflater.decompress(body[start : start + _PIECE], _PIECE)
            while not inflater.eof and (
                piece := inflater.decompress(inflater.unconsumed_tail, _PIECE)
            ):
                yield piece
            if inflater.unused_data:
                raise HttpError(400, f"the body goes on after the end of its {coding} data")
    except zlib.error as error:
        raise HttpError(400, f"the body is not valid {coding}: {error}") from None
    if not inflater.eof:
        raise HttpError(400, f"the body's {coding} data is cut short")


def compress(body: bytes, coding: str) -> bytes:
    return zlib.compress(body, 1, _WINDOWS[coding])


def preferred_coding(accepted: bytes) -> str | None:
    """The coding that a client has chosen, by naming it alone or by giving weights.

    A plain list is what HTTP libraries send unasked, and compressing tensors for them would take
    far longer than sending them.
    """
    if b"," in accepted and b"q=" not in accepted:
        return None
    weights = {name.decode(): float(q or 1) for name, q in _WEIGHTED.findall(accepted.lower())}
    best = max(weights, key=weights.__getitem__, default="identity")
    return best if best != "identity" and weights[best] else None
