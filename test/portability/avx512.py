"""Usage: python test/portability/avx512.py [--sanitize] PYTHON_ARGUMENT...

Runs Python on a library whose AVX-512 kernels are compiled for AVX2, with their intrinsics emulated: qemu has no
AVX-512. The other objects are those of `python -m buildtools`, and are never sanitized. Needs GCC.
"""

import os
import sys
from pathlib import Path

from support.sanitized import sanitizer_environment

from buildtools.cpu import Toolchain, add_cpu_objects, add_objects, simd_sources
from buildtools.graph import ROOT, Graph
from buildtools.library import LIBRARY_NAME, write_record
from buildtools.torch_install import require_torch

HERE = Path(__file__).resolve().parent


def build(sanitize: bool) -> Path:
    toolchain = Toolchain(require_torch(), sanitize)
    release = Graph(ROOT / "build/release")
    objects = [path for path in add_cpu_objects(release, toolchain) if release.directory / "avx512" not in path.parents]

    graph = Graph(ROOT / "build" / ("avx512-sanitize" if sanitize else "avx512"))
    sources = [*simd_sources(), HERE / "avx512_capability.cpp"]
    flags = ["-O2", "-w", "-Wno-psabi", *toolchain.instruction_sets["AVX2"]]
    flags += ["-DCPU_CAPABILITY=AVX512", "-DCPU_CAPABILITY_AVX512"]
    objects += add_objects(graph, toolchain, "emulated", sources, flags, HERE / "avx512_intrinsics.h")
    library = graph.directory / LIBRARY_NAME
    # The library must call its own get_cpu_capability, though torch's is loaded first.
    graph.add(library, objects, toolchain.link_command(library, objects, ["-Wl,-Bsymbolic-functions"]))
    graph.run()
    write_record(library, None)
    return library


def main():
    sanitize = sys.argv[1:2] == ["--sanitize"]
    environment = (sanitizer_environment() if sanitize else os.environ) | {"MYLIB_LIBRARY": str(build(sanitize))}
    environment.pop("ATEN_CPU_CAPABILITY", None)
    os.execve(sys.executable, [sys.executable, *sys.argv[1 + sanitize :]], environment)


if __name__ == "__main__":
    main()
