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


@pytest.mark.parametrize(("refused", "expected"), [("-fopenmp", ["-fopenmp-simd"]), ("-fopenmp*", [])])
def test_a_compiler_without_openmp_is_not_asked_for_it(tmp_path, refused, expected):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nfor word; do case $word in {refused}) exit 1;; esac; done\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    toolchain = cpu.Toolchain(require_torch(), compiler=str(compiler))
    for command in (toolchain.compile_command([]), toolchain.link_command(tmp_path / "library.so", [])):
        assert [word for word in command if word.startswith("-fopenmp")] == expected


def test_a_missing_compiler_is_named():
    with pytest.raises(SystemExit, match=r"cannot run 'no-such-compiler': install g\+\+ or clang"):
        cpu.Toolchain(require_torch(), compiler="no-such-compiler").compile_command([])
