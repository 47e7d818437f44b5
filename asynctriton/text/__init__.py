"""Ready-made text models. Each is imported on first use, so that it needs only its own extra."""

import importlib

__all__ = ["embedder", "generator"]

_MODULES = {"embedder": "embedding", "generator": "generation"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
