import os
import subprocess
import sys
import tarfile

from support import ROOT, run_python


def setup_py(*arguments, **environment):
    command = [sys.executable, "setup.py", "--quiet", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_the_sdist_has_every_source_and_no_binary(tmp_path):
    assert setup_py("sdist", "--dist-dir", tmp_path).returncode == 0
    with tarfile.open(next(tmp_path.iterdir())) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "_ext").glob("*.*")}
    assert sources | {"asynctriton/py.typed", "asynctriton/_native.pyi"} <= names
    assert not [name for name in names if ".so" in name or "_runtime" in name]


def test_a_missing_compiler_gets_one_sentence():
    result = setup_py("--version", CC="no-such-cc")
    assert (
        result.stderr
        == "asynctriton needs a C compiler to build, and 'no-such-cc' was not found.\n"
    )


def test_an_unsupported_platform_gets_one_sentence():
    code = (
        "import platform, runpy; platform.machine = lambda: 'riscv64'; runpy.run_path('setup.py')"
    )
    [sentence] = run_python(code, cwd=ROOT).stderr.splitlines()
    assert sentence.startswith("asynctriton needs Linux on x86_64 or aarch64 with glibc 2.35")


def test_a_wheel_with_the_wrong_hash_is_refused(tmp_path):
    (tmp_path / "core.whl").write_bytes(b"not NVIDIA's")
    code = "import pathlib, runpy, sys; runpy.run_path('_ext/embed.py')['embed_core']"
    result = run_python(
        f"{code}(pathlib.Path(sys.argv[1]), ['cc'])",
        tmp_path / "runtime",
        cwd=ROOT,
        env={"ASYNCTRITON_CORE": str(tmp_path / "core.whl")},
    )
    assert "its SHA-256 differs" in result.stderr and not (tmp_path / "runtime").exists()
