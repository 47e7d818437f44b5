import os
import runpy
import shlex
import sysconfig
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

embed = runpy.run_path("_ext/embed.py")
compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
embed["check_machine"](compiler[0])


class BuildWithCore(build_ext):
    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("asynctriton._native")).parent
        embed["embed_core"](package / "_runtime", compiler)


extension = Extension(
    "asynctriton._native",
    ["_ext/_native.pyx"],
    include_dirs=[np.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
    extra_compile_args=shlex.split(os.environ.get("CFLAGS", "-O2 -g0 -fno-plt")),
)
setup(ext_modules=cythonize([extension], build_dir="build"), cmdclass={"build_ext": BuildWithCore})
