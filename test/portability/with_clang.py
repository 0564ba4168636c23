"""Usage: python test/portability/with_clang.py PYTHON_ARGUMENT...

Runs Python on a library that clang has compiled, which is also one without OpenMP. CLANG names the compiler.
"""

import os
import sys

from buildtools.cpu import Toolchain, add_cpu_objects
from buildtools.graph import ROOT, Graph
from buildtools.library import LIBRARY_NAME, write_record
from buildtools.torch_install import require_torch


def main():
    toolchain = Toolchain(require_torch(), compiler=os.environ.get("CLANG", "clang++"))
    graph = Graph(ROOT / "build/clang")
    library, objects = graph.directory / LIBRARY_NAME, add_cpu_objects(graph, toolchain)
    graph.add(library, objects, toolchain.link_command(library, objects, ["-Wl,-z,defs"]))
    graph.run()
    write_record(library, None)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | {"MYLIB_LIBRARY": str(library)})


if __name__ == "__main__":
    main()
