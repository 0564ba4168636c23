"""Cross-compiles the SIMD sources for aarch64, and checks that each source computes on NEON vectors."""

import re
import subprocess

from buildtools.cpu import Toolchain, add_simd_objects
from buildtools.graph import ROOT, Graph, relative, write_if_changed
from buildtools.torch_install import require_torch

TOOLS = "aarch64-linux-gnu-"
# Arithmetic and comparisons on whole registers. Vector moves alone would not show much.
VECTOR_ARITHMETIC = re.compile(r"\t(?:f(?:ml[as]|mul|add|sub|div|max\w*|min\w*|cm\w+)|smax|smin)\tv\d+\.(?:4s|2d)")
# The source that packs masks into bits does no arithmetic: it compares whole registers with zero.
SIGN_OF_VECTORS = {"bits.cpp": re.compile(r"\tcmeq\tv\d+\.(?:4s|2d)")}
# The compiler may vectorise at::vec's scalar fallback too, so the type itself is checked.
PROBE = """\
#include "cpu/base/simd/vec.h"
static_assert(std::is_convertible_v<mylib::cpu::Vec<float>, float32x4_t>, "Vec<float> is not a NEON register");
"""


def main():
    toolchain = Toolchain(require_torch(), machine="aarch64", compiler=f"{TOOLS}g++")
    graph = Graph(ROOT / "build/aarch64")
    objects = add_simd_objects(graph, toolchain)
    source, target = graph.directory / "probe.cpp", graph.directory / "probe.o"
    write_if_changed(source, PROBE)
    command = toolchain.compile_command(["-DCPU_CAPABILITY=DEFAULT", "-DCPU_CAPABILITY_DEFAULT"])
    graph.add(target, [source], [*command, "-c", relative(source), "-o", relative(target)], compiles=True)
    graph.run()

    counts = {}
    for path in objects:
        listing = subprocess.run([f"{TOOLS}objdump", "-d", path], capture_output=True, text=True, check=True).stdout
        counts[path.stem] = len(SIGN_OF_VECTORS.get(path.stem, VECTOR_ARITHMETIC).findall(listing))
        print(f"{path.stem:32}{counts[path.stem]:6} NEON arithmetic instructions")
    if scalar := [name for name, count in counts.items() if count == 0]:
        raise SystemExit(f"compiled to scalar code: {', '.join(scalar)}")


if __name__ == "__main__":
    main()
