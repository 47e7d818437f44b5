"""The loading and unloading of models by a `model.py`."""

import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ... import errors
from .errors import TritonModelException, as_text
from .scripting import calling_model

if TYPE_CHECKING:
    from ...engine import Engine


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    model_name = as_text(model_name)
    if model_name == calling_model().name:
        raise TritonModelException(f"model {model_name!r} can't load itself")
    paths = {key.removeprefix("file:"): data for key, data in files.items()} if files else None
    _on_server(_load, model_name, json.loads(config) if config else None, paths)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    """Returns when the model has gone, unless it is the one that calls."""
    model_name = as_text(model_name)
    if model_name == calling_model().name:
        _on_server(_unload_later, model_name, unload_dependents)
    else:
        _on_server(_unload, model_name, unload_dependents)


def is_model_ready(model_name: str, model_version: str | int = "") -> bool:
    return _on_server(_is_ready, as_text(model_name), int(model_version or -1))


def _on_server[T](function: Callable[..., T], *arguments: object) -> T:
    try:
        return calling_model().host.with_engine(function, *arguments)
    except errors.TritonError as error:
        raise TritonModelException(str(error)) from error


def _load(engine: Engine, name: str, config: Any, files: Any) -> None:
    engine.repository.load(name, engine._host.loop, config, files)


def _unload(engine: Engine, name: str, dependents: bool) -> None:
    with suppress(errors.NotFoundError):  # Triton's own unload takes any name.
        engine.repository.unload(name, engine.options.close_timeout, dependents)


def _unload_later(engine: Engine, name: str, dependents: bool) -> None:
    def unload() -> None:
        with suppress(errors.UnavailableError):  # The server is closing, which does it too.
            engine.use(_unload, engine, name, dependents)

    threading.Thread(target=unload, name="asynctriton-unload", daemon=True).start()


def _is_ready(engine: Engine, name: str, version: int) -> bool:
    return name in engine.dispatcher.routes and engine.repository.catalog.is_ready(name, version)
