"""Builds examples/cpp against the package's CMake config, and runs both programs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import PROJECT_ROOT

import mylib

pytestmark = pytest.mark.subprocess
EXAMPLES = PROJECT_ROOT / "examples/cpp"


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT_ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    options = [f"-DCMAKE_PREFIX_PATH={mylib.cmake_prefix_path}", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed"]
    output_of("cmake", "-S", EXAMPLES, "-B", folder, *options)
    output_of("cmake", "--build", folder)
    return folder


def test_operators_and_their_backward_run_without_python(programs):
    assert output_of(programs / "call_operators") == "kept [1, 2]\npooled [2, 8, 7, 7]\ngradient sum 784\n"
    assert "libpython" not in output_of("ldd", programs / "call_operators")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_linking_is_enough_to_run_a_scripted_model(programs):
    output_of(sys.executable, "-m", "examples.cpp.save_scripted", programs / "model.pt")
    assert output_of(programs / "run_scripted", programs / "model.pt") == "pooled [2, 8, 7, 7]\nsum 784\n"


def test_every_operator_is_declared_in_a_header_that_needs_no_private_one():
    headers = {path.name: path.read_text() for path in (Path(mylib.__file__).parent / "include/mylib").glob("*.h")}
    text = "".join(headers.values())
    included = {line.split('"')[1] for line in text.splitlines() if line.startswith('#include "')}
    assert included <= set(headers)
    assert [name for name in mylib.ops.__all__ if name.islower() and f" {name}(" not in text] == []
