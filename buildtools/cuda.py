"""The build steps for csrc/cuda/."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from buildtools.cpu import CSRC, PORTABLE_HEADER, Toolchain, add_objects, torch_stamp
from buildtools.graph import ROOT, Graph, relative
from buildtools.toolkit import Toolkit

SOURCES = CSRC / "cuda"
RUNTIME = SOURCES / "base/runtime.cpp"

# Flags for nvcc, by the folder of their objects.
_KINDS = {
    "cuda": ["-Xcompiler=-fvisibility=hidden"],
    "cuda-strict": ["-Xcompiler=-fvisibility=hidden", "--Werror=all-warnings", "-Xptxas=--warn-on-spills"],
    "cuda-exported": ["-Xfatbin=-compress-all"],  # for a library of their own
}


def kernel_sources() -> list[Path]:
    return sorted(SOURCES.rglob("*.cu"))


def add_object(graph: Graph, group: str, source: Path, command: Sequence[str], needs: Sequence[Path] = ()) -> Path:
    target = graph.directory / group / f"{source.relative_to(ROOT)}.o"
    return graph.add(
        target, [source, *needs], [*command, "-c", relative(source), "-o", relative(target)], compiles=True
    )


def add_operator_objects(graph: Graph, toolchain: Toolchain) -> list[Path]:
    """The tensor side of each operator. It sees no CUDA header, so it is compiled like any other source."""
    sources = [path for path in sorted(SOURCES.rglob("*.cpp")) if path != RUNTIME]
    return add_objects(graph, toolchain, "portable", sources, ["-O2"], PORTABLE_HEADER)


def add_host_objects(graph: Graph, toolchain: Toolchain, toolkit: Toolkit) -> list[Path]:
    """The part that faces torch, and so serves one release of it."""
    command = toolchain.compile_command(["-O2", *(f"-isystem{folder}" for folder in toolkit.include_folders)])
    runtime = add_object(graph, "cuda", RUNTIME, command, [torch_stamp(graph, toolchain)])
    return [*add_operator_objects(graph, toolchain), runtime]


def add_kernel_objects(graph: Graph, toolchain: Toolchain, toolkit: Toolkit, kind: str = "cuda") -> list[Path]:
    """The kernels and their launchers, which know nothing of torch."""
    nvcc = [
        *shlex.split(os.environ.get("MYLIB_COMPILER_LAUNCHER", "")),
        *[toolkit.nvcc, "-std=c++17", "-O2", "-I", relative(CSRC), *toolkit.architectures],
        *(["-ccbin", shlex.split(toolchain.compiler)[-1]] if os.environ.get("CXX") else []),
        # As on the CPU, geometry must round the same everywhere, so kernels ask for each fused multiply-add.
        *["--fmad=false", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-ffp-contract=off"],
        *_KINDS[kind],
        *shlex.split(os.environ.get("NVCC_FLAGS", "")),
    ]
    return [add_object(graph, kind, source, nvcc) for source in kernel_sources()]
