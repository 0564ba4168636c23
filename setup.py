"""Hands the native build to buildtools/. The project's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from buildtools.library import build_library
from buildtools.torch_install import find_torch


class BuildLibrary(build_ext):
    def run(self) -> None:
        root = Path(__file__).parent if self.inplace or self.editable_mode else Path(self.build_lib)
        build_library(root.resolve() / "mylib")


setup(
    ext_modules=[Extension("mylib.libmylib", sources=[])],
    cmdclass={"build_ext": BuildLibrary},
    # Only an environment with no torch needs one for the build: the newest, which pip then installs too.
    setup_requires=[] if find_torch() else ["torch>=2.9"],
    # The library does not link against Python, so one wheel serves every version of it.
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
