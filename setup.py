"""Hands the native build to buildtools/. The project's metadata is in pyproject.toml."""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from buildtools.library import build_library, copy_headers
from buildtools.sources import copy_sources
from buildtools.wheel import PREBUILT_VARIABLE, torch_requirement


class BuildAfresh(build):
    """setuptools would pack whatever an earlier build left in its folder."""

    def run(self) -> None:
        if Path(self.build_lib).resolve() != Path.cwd():
            shutil.rmtree(Path(self.build_lib, "mylib"), ignore_errors=True)
        super().run()


class BuildLibrary(build_ext):
    def run(self) -> None:
        if self.inplace or self.editable_mode:
            build_library()
            return
        package = Path(self.build_lib).resolve() / "mylib"
        if prebuilt := os.environ.get(PREBUILT_VARIABLE):
            shutil.copytree(prebuilt, package / "lib")
            copy_headers(package)
        else:
            build_library(package)
        copy_sources(package)


class WheelForAnyPython(bdist_wheel):
    """The library does not link against Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    install_requires=[torch_requirement(os.environ.get(PREBUILT_VARIABLE))],
    ext_modules=[Extension("mylib.libmylib", sources=[])],
    cmdclass={"build": BuildAfresh, "build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
