"""Turns Triton's response cache on, behind the guard in the extension."""

import ctypes
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import _native
from .core.library import CONTAINER, EMBEDDED
from .core.settings import Call
from .errors import NotFoundError
from .options import Options

_GUARD = "asynctriton"
_LOCAL = "caches/local/libtritoncache_local.so"
_SMALLEST_ENTRY = 128
_ENTRIES_IN_ANOTHER_CACHE = 1_000_000


def cache_settings(folder: Path, options: Options) -> Iterator[Call]:
    if options.cache:
        library, settings = options.cache
    elif options.response_cache:
        library = (CONTAINER if (CONTAINER / _LOCAL).exists() else EMBEDDED) / _LOCAL
        settings = {"size": options.response_cache}
    else:
        return
    try:
        _native.wrap_cache(ctypes.CDLL(os.fspath(library))._handle)
    except OSError as error:
        raise NotFoundError(f"the response cache could not be opened: {error}") from None
    (folder / _GUARD).mkdir(parents=True)
    (folder / _GUARD / f"libtritoncache_{_GUARD}.so").symlink_to(_native.__file__)
    yield "SetCacheDirectory", folder
    yield "SetCacheConfig", _GUARD, json.dumps(dict(settings))


def cache_entries(config: dict[str, Any], options: Options) -> int:
    """How many of a model's responses to keep track of. 0 if it is not to be cached."""
    is_safe = not (
        # Responses would reach us apart from their insertion, and so be mistaken for one another.
        config.get("dynamic_batching", {}).get("preserve_ordering")
        # A hit is reshaped a second time.
        or any("reshape" in output for output in config["output"])
    )
    if not (is_safe and config.get("response_cache", {}).get("enable")):
        return 0
    return _ENTRIES_IN_ANOTHER_CACHE if options.cache else options.response_cache // _SMALLEST_ENTRY
