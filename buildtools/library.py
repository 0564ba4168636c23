"""Links the library and puts it, its public headers and its build record into the package."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from buildtools.cpu import CSRC, Toolchain, add_cpu_objects
from buildtools.graph import ROOT, Graph, relative, write_if_changed
from buildtools.torch_install import require_torch

LIBRARY_NAME = "libmylib.dylib" if sys.platform == "darwin" else "libmylib.so"


def build_library(package: Path = ROOT / "mylib", *, sanitize: bool = False) -> None:
    """Builds into the folder `package`; a sanitized library stays in its build folder instead."""
    toolchain = Toolchain(require_torch(), sanitize)
    graph = Graph(ROOT / "build" / ("sanitize" if sanitize else "release"))
    if sanitize:
        package = graph.directory
    objects = add_cpu_objects(graph, toolchain)
    library = package / LIBRARY_NAME
    graph.add(library, objects, toolchain.link_command(library, objects))
    for header in sorted(CSRC.glob("*.h")):
        copy = package / "include/mylib" / header.name
        graph.add(copy, [header], ["cp", relative(header), relative(copy)])
    graph.run()
    record = {"torch": toolchain.torch.version, "cuda": None}
    write_if_changed(package / "_build_info.json", json.dumps(record) + "\n")
