"""The build on a torch that has changed."""

import dataclasses
import subprocess

import pytest

from buildtools import cpu
from buildtools.graph import Graph, relative
from buildtools.torch_install import require_torch

pytestmark = pytest.mark.subprocess


def test_another_torch_in_the_same_place_compiles_everything_again(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "ROOT", tmp_path)
    header, source = tmp_path / "empty.h", tmp_path / "empty.cpp"
    header.touch()
    source.touch()

    def build(version):
        graph, toolchain = (
            Graph(tmp_path / "build"),
            cpu.Toolchain(dataclasses.replace(require_torch(), version=version)),
        )
        (target,) = cpu.add_objects(graph, toolchain, "portable", [source], [], header)
        stamp = cpu.add_stamp_object(graph, toolchain)
        graph.run()
        assert f"mylib was built for torch {version}\0".encode() in stamp.read_bytes()
        return target.stat().st_mtime_ns

    assert build("2.14.0") == build("2.14.0") < build("2.14.1")


def test_the_autograd_node_compiles_without_compiled_autograd(tmp_path):
    changed = tmp_path / "torch/csrc/dynamo/compiled_autograd.h"
    changed.parent.mkdir(parents=True)
    changed.write_text("#error these names are gone\n")
    graph, source, target = Graph(tmp_path), cpu.CSRC / "autograd/node.cpp", tmp_path / "node.o"
    command = cpu.Toolchain(require_torch()).compile_command(["-I", str(tmp_path), "-Wfatal-errors"])
    command += ["-c", relative(source), "-o", relative(target)]
    graph.add(target, [source], command, compiles=True, else_with=cpu.WITHOUT_OPTIONAL_FEATURE[source])
    graph.run()
    symbols = subprocess.run(["nm", "-C", target], capture_output=True, text=True, check=True).stdout
    assert "OperatorNode::apply(" in symbols and "OperatorNode::apply_with_saved" not in symbols
