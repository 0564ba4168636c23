"""An installed package: which library it chooses, and `python -m mylib build`. check_install.py really installs."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from buildtools.graph import Graph
from buildtools.once import run_every_step
from buildtools.wheel import torch_requirement
from mylib import _build, _library, _places

# In place of the compilers, it brings the library that these tests run on.
PRETENDED_BUILD = """
import shutil, time
print("compiling")
time.sleep(1)
for file in {files}:
    shutil.copy(file, "mylib")
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    package = tmp_path / "site-packages/mylib"
    (package / "_sources").mkdir(parents=True)
    (package / "_sources/digest.txt").write_text("0123")
    monkeypatch.setattr(_places, "PACKAGE", package)
    monkeypatch.setattr(_places, "SOURCES", package / "_sources")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return package


def add_library(folder):
    folder.mkdir(parents=True)
    (folder / _places.LIBRARY_NAME).touch()


@pytest.mark.parametrize(
    ("release", "cuda", "expected"),
    [
        ("2.14.1", "13", "torch-2.14.1-cu13"),
        ("2.14.1", "12", "torch-2.14.1"),
        ("2.14.1", "", "torch-2.14.1"),
        ("2.13.0", "13", "torch-2.13.0"),
        ("2.14.0", "13", "mylib"),
    ],
)
def test_chooses_the_library_for_this_torch(installed, monkeypatch, release, cuda, expected):
    for name in ("torch-2.13.0", "torch-2.14.1", "torch-2.14.1-cu13"):
        add_library(installed / "lib" / name)
    monkeypatch.setattr(_places, "TORCH_RELEASE", release)
    monkeypatch.setattr(_places, "TORCH_CUDA_MAJOR", cuda)
    assert _places.library_folder().name == expected
    add_library(_places.cache_folder())
    assert _places.library_folder() == _places.cache_folder()
    (installed / "_sources/digest.txt").write_text("4567")
    assert _places.library_folder().name == expected


@pytest.mark.subprocess
def test_one_of_two_processes_builds_and_later_imports_find_it(installed):
    leave_out = shutil.ignore_patterns("libmylib.*", "_build_info.json")
    shutil.copytree(os.path.dirname(_library.__file__), installed, ignore=leave_out, dirs_exist_ok=True)
    add_library(installed / "lib/torch-2.3.0")
    files = [str(_library.library_path), str(_library.library_path.with_name("_build_info.json"))]
    (installed / "_sources/buildtools").mkdir()
    (installed / "_sources/buildtools/__init__.py").touch()
    (installed / "_sources/buildtools/once.py").write_text(PRETENDED_BUILD.format(files=files))
    environment = {name: value for name, value in os.environ.items() if name != "MYLIB_LIBRARY"}

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *arguments], cwd=installed.parent, env=environment, **pipes)

    error = start("-c", "import mylib").communicate()[0].splitlines()[-1]
    assert "came built for torch 2.3.0" in error and error.endswith("Run `python -m mylib build`.")
    outputs = [builder.communicate()[0] for builder in [start("-m", "mylib", "build") for _ in range(2)]]
    assert all("mylib is built for torch" in output for output in outputs), outputs
    assert sum("compiling" in output for output in outputs) == 1
    prefix = start("-c", "import mylib; print(mylib.cmake_prefix_path)").communicate()[0]
    assert prefix == f"{_places.cache_folder() / 'share/cmake'}\n"


def test_the_cache_is_rebuilt_when_other_cuda_kernels_are_asked_for(installed, monkeypatch, capsys):
    builds = []

    def compile_in(work, module):
        builds.append(module)
        (work / "mylib").mkdir()
        (work / "mylib" / _places.LIBRARY_NAME).touch()
        cuda = "12.8" if os.environ.get("FORCE_CUDA") == "1" else None
        (work / "mylib/_build_info.json").write_text(json.dumps({"cuda": cuda}))

    def builds_and_has_cuda(**variables):
        builds.clear()
        for name in ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"):
            monkeypatch.setenv(name, variables.get(name, ""))
        _build.main([])
        return len(builds), "with CUDA kernels" in capsys.readouterr().out

    monkeypatch.setattr(_build, "_run_in", compile_in)
    monkeypatch.setattr(_build, "PACKAGE", installed)
    monkeypatch.setattr(_build, "SOURCES", installed / "_sources")
    assert builds_and_has_cuda() == (1, False)
    assert builds_and_has_cuda(TORCH_CUDA_ARCH_LIST="8.0") == (0, False)
    assert builds_and_has_cuda(FORCE_CUDA="1") == (1, True)
    assert builds_and_has_cuda(FORCE_CUDA="1") == builds_and_has_cuda() == (0, True)
    assert builds_and_has_cuda(FORCE_CUDA="1", TORCH_CUDA_ARCH_LIST="8.0") == (1, True)
    assert builds_and_has_cuda(FORCE_CUDA="1", TORCH_CUDA_ARCH_LIST="8.0") == (0, True)
    assert builds_and_has_cuda(FORCE_CUDA="0") == (1, False)


def test_a_wheel_asks_for_no_torch_newer_than_it_serves(tmp_path):
    for name in ("torch-2.9.1", "torch-2.16.0-cu13", "torch-2.16.0", "torch-2.14.1"):
        add_library(tmp_path / name)
    assert torch_requirement(str(tmp_path)) == "torch>=2.9,<=2.16.0"
    assert torch_requirement(None) == "torch>=2.9"


def test_a_build_without_ninja_keeps_the_order_and_reports_a_failure(tmp_path, capsys):
    graph, first, second = Graph(tmp_path), tmp_path / "a/first", tmp_path / "b/second"
    graph.add(second, [first], ["cp", str(first), str(second)])
    graph.add(first, [], ["sh", "-c", f'test "$0" = again && sleep 0.1 && echo made > "{first}"'], else_with="again")
    run_every_step(graph)
    assert second.read_text() == "made\n" and "2 of 2 steps" in capsys.readouterr().err
    graph.add(first, [], ["sh", "-c", "echo the cause >&2; exit 1"])
    with pytest.raises(SystemExit, match="the cause\nmylib did not compile"):
        run_every_step(graph)
