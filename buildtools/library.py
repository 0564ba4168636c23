"""Links the library and puts it, its public headers and its build record into the package."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path

from buildtools.cpu import BESIDE_THE_PACKAGE, PUBLIC_HEADERS, Toolchain, add_cpu_objects
from buildtools.cuda import add_host_objects, add_kernel_objects
from buildtools.graph import ROOT, Graph, write_if_changed
from buildtools.toolkit import choose_toolkit
from buildtools.torch_install import require_torch

LIBRARY_NAME = "libmylib.dylib" if sys.platform == "darwin" else "libmylib.so"


def write_record(library: Path, cuda_version: str | None) -> None:
    write_if_changed(library.with_name("_build_info.json"), json.dumps({"cuda": cuda_version}) + "\n")


def copy_headers(package: Path) -> None:
    for header in PUBLIC_HEADERS.glob("*.h"):
        write_if_changed(package / "include/mylib" / header.name, header.read_text(encoding="utf-8"))


def build_library(
    package: Path = ROOT / "mylib", *, sanitize: bool = False, run: Callable[[Graph], None] = Graph.run
) -> None:
    """Builds into the folder `package`; a sanitized library stays in its build folder instead."""
    toolchain = Toolchain(require_torch(), sanitize)
    graph = Graph(ROOT / "build" / ("sanitize" if sanitize else "release"))
    is_for_a_wheel = package != ROOT / "mylib"  # and so will lie beside torch
    site_packages = BESIDE_THE_PACKAGE if is_for_a_wheel else str(toolchain.torch.root.parent)
    if sanitize:
        package = graph.directory
    objects, flags = add_cpu_objects(graph, toolchain), []
    if cuda := None if sanitize else choose_toolkit(toolchain.torch):
        objects = [*add_host_objects(graph, toolchain, cuda), *add_kernel_objects(graph, toolchain, cuda), *objects]
        flags = cuda.link_flags(site_packages)
    library = package / LIBRARY_NAME
    graph.add(library, objects, toolchain.link_command(library, objects, flags, site_packages))
    run(graph)
    copy_headers(package)
    if not is_for_a_wheel:
        write_if_changed(package / "_torch_root.txt", f"{toolchain.torch.root}\n")  # for CMake
    write_record(library, cuda.version if cuda else None)
