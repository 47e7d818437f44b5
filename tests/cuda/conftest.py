import subprocess
from pathlib import Path

import pytest
from support import preloading

# The fake has to be in a process before Triton's core is, so test_drivers.py starts one for these.
collect_ignore = ["suite"]


@pytest.fixture(scope="session")
def with_fake(tmp_path_factory):
    """The environment of a process whose CUDA driver is the fake."""
    library = tmp_path_factory.mktemp("fake") / "libcuda.so.1"
    sources = (Path(__file__).parent / "fake").glob("*.c")
    link = "-Wl,-soname,libcuda.so.1,-Bsymbolic"
    command = ["cc", "-O1", "-shared", "-fPIC", "-pthread", link, *sources, "-o", library]
    subprocess.run(command, check=True)
    environment = preloading(library)
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment
