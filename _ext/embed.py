"""Unpacks Triton's core into the package, on the machine that builds it.

NVIDIA publishes the core for pip only inside the nvidia-pytriton wheel, whose pins rule it out as
a dependency. ASYNCTRITON_CORE names a local copy of that wheel, or is "none" to embed no core.
"""

import hashlib
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

REPAIRS = Path(__file__).with_name("repairs.py")
REQUIREMENT = "nvidia-pytriton==0.7.0"
SHA256 = {
    "x86_64": "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
    "aarch64": "f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898",
}
OLDEST_GLIBC = (2, 35)
# Only the Python backend and the tritonserver program need these.
LEFT_OUT = ("libpython3", "libarchive", "libacl", "libb64", "libbz2", "liblz4")


def check_machine(compiler: str) -> None:
    libc, version = platform.libc_ver()
    is_supported = (
        sys.platform == "linux"
        and platform.machine() in SHA256
        and libc == "glibc"
        and tuple(map(int, version.split(".")[:2])) >= OLDEST_GLIBC
    )
    if not is_supported:
        sys.exit(
            "asynctriton needs Linux on x86_64 or aarch64 with glibc 2.35 or newer, "
            f"and this is {platform.platform()}."
        )
    if not shutil.which(compiler):
        sys.exit(f"asynctriton needs a C compiler to build, and {compiler!r} was not found.")


def embed_core(runtime: Path, compiler: list[str]) -> None:
    source = os.environ.get("ASYNCTRITON_CORE")
    loader = runtime / "lib/libtritonserver.so"
    if source == "none":
        shutil.rmtree(runtime, ignore_errors=True)
    elif not loader.exists() or loader.stat().st_mtime < REPAIRS.stat().st_mtime:
        shutil.rmtree(runtime, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            _unpack(Path(source) if source else _download(Path(scratch)), runtime)
        [core] = loader.parent.glob("libtritonserver-*.so")
        runpy.run_path(str(REPAIRS))["repair"](core)
        _link_loader(loader, core, compiler)


def _download(folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    if subprocess.run([*command, "--only-binary", ":all:", REQUIREMENT]).returncode:
        sys.exit(
            f"asynctriton could not download {REQUIREMENT}; set ASYNCTRITON_CORE to its wheel."
        )
    return next(folder.glob("*.whl"))


def _unpack(wheel: Path, runtime: Path) -> None:
    with wheel.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != SHA256[platform.machine()]:
            sys.exit(f"{wheel} is not NVIDIA's wheel of {REQUIREMENT}: its SHA-256 differs.")
    with zipfile.ZipFile(wheel) as archive:
        for member in map(Path, archive.namelist()):
            if member.parent.name == "nvidia_pytriton.libs" and not member.name.startswith(
                LEFT_OUT
            ):
                target = runtime / "lib" / member.name
            elif member.name == "libtritoncache_local.so":
                target = runtime / "caches/local" / member.name
            elif member.name == "LICENSE":
                target = runtime / "LICENSE"
            else:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(archive.read(str(member)))


def _link_loader(loader: Path, core: Path, compiler: list[str]) -> None:
    """An empty library that needs the core, under the name that backends ask for.

    The core's own RUNPATH doesn't reach the needs of its needs. This library's RPATH does.
    """
    flags = f"-Wl,-soname,{loader.name},--disable-new-dtags,-rpath,$ORIGIN,--no-as-needed"
    empty = ["-x", "c", os.devnull, "-x", "none"]
    subprocess.run([*compiler, "-shared", *empty, flags, core, "-o", loader], check=True)
