"""Links the library and puts it, its public headers and its build record into the package."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from buildtools.cpu import PUBLIC_HEADERS, Toolchain, add_cpu_objects
from buildtools.cuda import add_cuda_objects, choose_toolkit
from buildtools.graph import ROOT, Graph, relative, write_if_changed
from buildtools.torch_install import require_torch

LIBRARY_NAME = "libmylib.dylib" if sys.platform == "darwin" else "libmylib.so"


def build_library(package: Path = ROOT / "mylib", *, sanitize: bool = False) -> None:
    """Builds into the folder `package`; a sanitized library stays in its build folder instead."""
    toolchain = Toolchain(require_torch(), sanitize)
    graph = Graph(ROOT / "build" / ("sanitize" if sanitize else "release"))
    if sanitize:
        package = graph.directory
    cuda = None if sanitize else choose_toolkit(toolchain.torch)
    objects = [*(add_cuda_objects(graph, toolchain, cuda) if cuda else []), *add_cpu_objects(graph, toolchain)]
    library = package / LIBRARY_NAME
    graph.add(library, objects, toolchain.link_command(library, objects, cuda.link_flags if cuda else []))
    for header in sorted(PUBLIC_HEADERS.glob("*.h")):
        copy = package / "include/mylib" / header.name
        graph.add(copy, [header], ["cp", relative(header), relative(copy)])
    graph.run()
    if package == ROOT / "mylib":  # for CMake; an installed package finds torch beside itself
        write_if_changed(package / "_torch_root.txt", f"{toolchain.torch.root}\n")
    record = {"cuda": cuda.version if cuda else None}
    write_if_changed(package / "_build_info.json", json.dumps(record) + "\n")
