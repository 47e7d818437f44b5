"""Report the core, backends, GPUs and extras that are found here.

It starts the core and runs one request through it. Exit status: 0 if that works, or else 1.
"""

import argparse
import asyncio
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from asynctriton import Server, Spec, TritonError, model, usable_cores

_CONTAINER_BACKENDS = Path("/opt/tritonserver/backends")
_REQUIREMENT = re.compile(r"([\w.-]+)(?:\[(.*?)\])?.*extra == .([\w-]+).")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend-directory", metavar="FOLDER", type=Path, help="where native backends are"
    )


def run(arguments: argparse.Namespace) -> int:
    print(
        f"asynctriton {metadata.version('asynctriton')} on Python {platform.python_version()}, "
        f"{platform.machine()}, {usable_cores()} cores"
    )
    status = 0
    try:
        core = asyncio.run(_try_core(arguments.backend_directory))
    except TritonError as error:
        core, status = [f"does not work: {error}"], 1
    for title, lines in [
        ("Core", core),
        ("Backends", _backends(arguments.backend_directory)),
        ("GPUs", _gpus()),
        ("Extras", _extras()),
    ]:
        print(title, *lines, sep="\n  ")
    return status


async def _try_core(backend_directory: Path | None) -> list[str]:
    ports = {"x": Spec("int32")}
    echo = model(name="echo", inputs=ports, outputs=ports)(lambda x: {"x": x})
    async with Server(models=[echo], backend_directory=backend_directory) as server:
        await server.infer("echo", {"x": 1})
        core = await server.metadata()
    major, minor = core.api_version
    mapped = re.findall(r"/.*/libtritonserver[^/\n]*", Path("/proc/self/maps").read_text())
    folders = dict.fromkeys(str(Path(file).parent) for file in mapped)
    return [f"Triton {core.version}, C API {major}.{minor}: a request works", *folders]


def _backends(users: Path | None) -> list[str]:
    found = {
        "python": "built in",
        "onnxruntime": "built in" if _version("onnxruntime") else "needs the onnx extra",
    }
    for folder in filter(None, [_CONTAINER_BACKENDS, users]):
        found |= {backend.name: str(backend) for backend in sorted(folder.glob("*/"))}
    return [f"{name}: {place}" for name, place in found.items()]


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return ["none: there is no nvidia-smi, which comes with NVIDIA's driver"]
    fields = "index,name,memory.total,driver_version"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [f"unknown: {error}"]
    if answer.returncode:
        return [f"none: {(answer.stdout + answer.stderr).strip()}"]
    return answer.stdout.splitlines()


def _extras() -> Iterator[str]:
    for extra in metadata.metadata("asynctriton").get_all("Provides-Extra", []):
        versions = {name: _version(name) for name in _packages(extra)}
        if missing := [name for name, version in versions.items() if not version]:
            yield f'{extra}: lacks {", ".join(missing)}; in a clone, run pip install ".[{extra}]"'
        else:
            yield f"{extra}: {', '.join(f'{name} {it}' for name, it in versions.items())}"


def _packages(extra: str) -> Iterator[str]:
    for requirement in metadata.requires("asynctriton") or ():
        match = _REQUIREMENT.match(requirement)
        if match and match[3] == extra:
            if match[1] != "asynctriton":
                yield match[1]
                continue
            for included in match[2].split(","):
                yield from _packages(included.strip())


def _version(package: str) -> str | None:
    """Of the package, or of its GPU build."""
    found = [*metadata.distributions(name=package), *metadata.distributions(name=f"{package}-gpu")]
    return found[0].version if found else None
