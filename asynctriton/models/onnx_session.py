"""Opens onnxruntime sessions that share a machine politely with an event loop."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cores import usable_cores
from ..errors import InvalidArgumentError, NotFoundError, UnsupportedError, check_number
from ..extras import needs_extra
from .huge_pages import on_huge_pages

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

type Provider = str | tuple[str, dict[str, Any]]

_ONLY_FATAL = 4


def onnx_session(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    providers: Sequence[Provider] = ("CPUExecutionProvider",),
    options: Mapping[str, Any] | None = None,
    huge_pages: bool = False,
) -> InferenceSession:
    """A session with a thread for each usable core, none of which spins between runs.

    `options` holds attributes of onnxruntime's `SessionOptions`, or its dotted config keys.
    `huge_pages` lengthens the load, and shortens runs that mostly read weights.
    """
    with needs_extra("onnx"):
        import onnxruntime

    threads = usable_cores() if threads is None else threads
    check_number("threads", threads, least=1)
    if not Path(path).is_file():
        raise NotFoundError(f"there is no ONNX file {os.fspath(path)!r}")
    available = onnxruntime.get_available_providers()
    for provider in providers:
        # onnxruntime would only warn, and run on the CPU.
        if (name := provider if isinstance(provider, str) else provider[0]) not in available:
            raise UnsupportedError(f"this onnxruntime has no {name}, only {available}")

    settings = onnxruntime.SessionOptions()
    # Left at 0, it counts the machine's cores and pins a thread to each, whatever our affinity.
    settings.intra_op_num_threads = threads
    settings.log_severity_level = _ONLY_FATAL  # Errors are raised too, so none is lost.
    try:
        for key, value in {"session.force_spinning_stop": "1", **(options or {})}.items():
            if "." in key:
                settings.add_session_config_entry(key, value)
            else:
                setattr(settings, key, value)
        with on_huge_pages() if huge_pages else nullcontext():
            return onnxruntime.InferenceSession(
                path, settings, list(providers), enable_fallback=False
            )
    except Exception as error:  # Its errors share no base class.
        raise InvalidArgumentError(f"onnxruntime can't load {os.fspath(path)}: {error}") from None
