"""Helpers that tests import by name."""

import asyncio
import ctypes
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


async def eventually(condition, seconds=10):
    """Waits for something that another thread is about to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.001)


class _MallocCounts(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def allocated_bytes():
    """What malloc has handed out from its heaps, which is where Triton's own objects lie."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocCounts
    return mallinfo().in_use


def run_python(code, *arguments, timeout=60, **keywords):
    """Runs a program in an interpreter of its own, with warnings as errors."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **keywords)


def preloading(library):
    """The environment with one more library, after any sanitizer's."""
    return os.environ | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}


def write_model(repository, name, config, versions=(1,), files=None):
    """Makes a model's folder, with `files` in each version."""
    for version in versions:
        (folder := repository / name / str(version)).mkdir(parents=True, exist_ok=True)
        for file, text in (files or {}).items():
            (folder / file).write_text(textwrap.dedent(text))
    if config is not None:
        (repository / name / "config.pbtxt").write_text(textwrap.dedent(config))
    return repository / name


def probe_config(*, batch=0, extra="", optional=False, **inputs):
    """A config for the probe backend. Each input is given as `name=("FP32", [-1])`."""
    lines = ['backend: "probe"', f"max_batch_size: {batch}", extra]
    for name, (kind, dims) in (inputs or {"x": ("FP32", [-1])}).items():
        tensor = f"data_type: TYPE_{kind} dims: {dims}"
        lines.append(f'input {{ name: "{name}" {tensor} optional: {str(optional).lower()} }}')
        lines.append(f'output {{ name: "{name}_out" {tensor} }}')
    return "\n".join([*lines, "instance_group { kind: KIND_CPU }"])


def compile_backend(source, directory):
    """Builds `<name>.c` as the native backend of that name."""
    from asynctriton.core.library import open_library

    target = directory / source.stem / f"libtriton_{source.stem}.so"
    target.parent.mkdir(exist_ok=True)
    link = ["-Wl,--no-as-needed", open_library().path]
    command = ["cc", "-O1", "-shared", "-fPIC", source, *link, "-o", target]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return target
