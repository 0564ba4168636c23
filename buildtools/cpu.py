"""Compiler flags and build steps for everything but CUDA."""

from __future__ import annotations

import os
import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtools.compiler import is_clang, openmp_flags
from buildtools.graph import ROOT, Graph, relative, write_if_changed
from buildtools.torch_install import TorchInstall

CSRC = ROOT / "csrc"
PUBLIC_HEADERS = CSRC / "include/mylib"
PORTABLE_HEADER, SIMD_HEADER = CSRC / "precompiled/portable.h", CSRC / "precompiled/simd.h"
BESIDE_THE_PACKAGE = "@loader_path/.." if sys.platform == "darwin" else "$ORIGIN/.."

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
_GCC_TUNING = ["-mno-avx256-split-unaligned-load"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-w"]  # GCC 12 warns in its own intrinsics
# clang would instantiate the precompiled templates in each source again, and warn of each loop that it leaves scalar
# and of each `&` in a formula that serves vectors too.
_FOR_CLANG = ["-fpch-instantiate-templates", "-Wno-pass-failed", "-Wno-bitwise-instead-of-logical"]
_SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]

# A source that does not compile against this torch's internals can leave out the feature that needs them.
WITHOUT_OPTIONAL_FEATURE = {CSRC / "autograd/node.cpp": "-DMYLIB_WITHOUT_COMPILED_AUTOGRAD"}


@dataclass(frozen=True)
class Toolchain:
    torch: TorchInstall
    sanitize: bool = False
    machine: str = platform.machine()
    compiler: str = os.environ.get("CXX") or "c++"

    @property
    def standard(self) -> str:
        return "c++20" if self.torch.release >= (2, 12) else "c++17"

    @property
    def instruction_sets(self) -> dict[str, list[str]]:
        """Oldest first. The linker keeps the first copy of an inline function, which must suit every caller."""
        if self.machine not in ("x86_64", "AMD64"):
            return {"DEFAULT": ["-Wno-psabi"]}
        avx2 = _AVX2 if is_clang(self.compiler) else [*_AVX2, *_GCC_TUNING]
        return {"DEFAULT": ["-O2", "-Wno-psabi"], "AVX2": avx2, "AVX512": [*avx2, *_AVX512]}

    @property
    def includes(self) -> list[str]:
        return [
            "-I",
            relative(CSRC),
            "-I",
            relative(PUBLIC_HEADERS.parent),
            "-isystem",
            str(self.torch.root / "include"),
        ]

    @property
    def _shared_flags(self) -> list[str]:
        return [*openmp_flags(self.compiler), *([*_SANITIZERS, "-g1"] if self.sanitize else [])]

    def compile_command(self, flags: Sequence[str]) -> list[str]:
        return [
            *shlex.split(os.environ.get("MYLIB_COMPILER_LAUNCHER", "")),
            *shlex.split(self.compiler),
            f"-std={self.standard}",
            *["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-Wall", "-Wno-unknown-pragmas"],
            # Geometry must round alike on every instruction set, so kernels ask for each fused multiply-add.
            *["-ffp-contract=off", "-fno-math-errno", "-DNDEBUG"],
            *(_FOR_CLANG if is_clang(self.compiler) else []),
            f"-ffile-prefix-map={self.torch.root}=torch",
            *self.includes,
            *self._shared_flags,
            *flags,
            *(["-O1"] if self.sanitize else []),
            *shlex.split(os.environ.get("CXXFLAGS", "")),
        ]

    def link_command(
        self, library: Path, objects: Sequence[Path], flags: Sequence[str] = (), site_packages: str = BESIDE_THE_PACKAGE
    ) -> list[str]:
        """`site_packages` is where the library will look for torch."""
        naming = [
            f"-Wl,-install_name,@rpath/{library.name}" if sys.platform == "darwin" else f"-Wl,-soname,{library.name}",
            f"-Wl,-rpath,{site_packages}/torch/lib",
        ]
        return [
            *shlex.split(self.compiler),
            *["-shared", "-o", relative(library), *map(relative, objects)],
            *[f"-L{self.torch.root / 'lib'}", "-lc10", "-ltorch_cpu", *naming, *self._shared_flags, *flags],
            *shlex.split(os.environ.get("LDFLAGS", "")),
        ]


def torch_stamp(graph: Graph, toolchain: Toolchain) -> Path:
    """A source that names the torch. Whatever reads torch's headers depends on it: their dates do not show an upgrade.

    It is also compiled into the library, where `mylib/_library.py` reads it before it loads any code.
    """
    path = graph.directory / "built_for.cpp"
    declaration = 'extern "C" __attribute__((visibility("default"))) const char mylib_built_for[]'
    write_if_changed(path, f'{declaration} = "mylib was built for torch {toolchain.torch.version}";\n')
    return path


def add_objects(
    graph: Graph, toolchain: Toolchain, group: str, sources: Sequence[Path], flags: Sequence[str], header: Path
) -> list[Path]:
    """Compiles `sources` into the folder `group`, with `header` precompiled: parsing torch is most of the cost."""
    folder, command = graph.directory / group, toolchain.compile_command(flags)
    precompiled = folder / f"{header.name}.gch"
    graph.add(
        precompiled,
        [header, torch_stamp(graph, toolchain)],
        [*command, "-x", "c++-header", "-c", relative(header), "-o", relative(precompiled)],
        compiles=True,
    )
    use_header = ["-include", relative(folder / header.name), "-fpch-preprocess", "-Winvalid-pch"]
    objects = []
    for source in sources:
        target = folder / f"{source.relative_to(ROOT)}.o"
        step = [*command, *use_header, "-c", relative(source), "-o", relative(target)]
        else_with = WITHOUT_OPTIONAL_FEATURE.get(source, "")
        objects.append(graph.add(target, [source, precompiled], step, compiles=True, else_with=else_with))
    return objects


def simd_sources() -> list[Path]:
    return sorted(CSRC.glob("cpu/*/simd/*.cpp"))


def add_simd_objects(graph: Graph, toolchain: Toolchain) -> list[Path]:
    objects = []
    for name, flags in toolchain.instruction_sets.items():
        flags = ["-O3", *flags, f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]
        objects += add_objects(graph, toolchain, name.lower(), simd_sources(), flags, SIMD_HEADER)
    return objects


def add_stamp_object(graph: Graph, toolchain: Toolchain) -> Path:
    stamp = torch_stamp(graph, toolchain)
    target = stamp.with_suffix(".o")
    return graph.add(target, [stamp], toolchain.compile_command(["-c", relative(stamp), "-o", relative(target)]))


def add_portable_objects(graph: Graph, toolchain: Toolchain) -> list[Path]:
    """The part that faces torch, and so serves one release of it."""
    sources = sorted({*CSRC.rglob("*.cpp")} - {*simd_sources(), *CSRC.glob("cuda/**/*.cpp")})
    objects = add_objects(graph, toolchain, "portable", sources, ["-O2"], PORTABLE_HEADER)
    return [*objects, add_stamp_object(graph, toolchain)]


def add_cpu_objects(graph: Graph, toolchain: Toolchain) -> list[Path]:
    """Every object of a CPU-only library, in the order in which they must be linked."""
    return [*add_portable_objects(graph, toolchain), *add_simd_objects(graph, toolchain)]
