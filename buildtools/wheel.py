"""Builds one wheel, into dist/, that holds a library for each of the torch releases named.

What does not depend on torch is compiled once: the SIMD loops, which each library links, and the CUDA kernels, which
are a library of their own. mylib/_places.py knows the folders.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from buildtools import architectures
from buildtools.cpu import BESIDE_THE_PACKAGE, Toolchain, add_portable_objects, add_simd_objects
from buildtools.cuda import add_host_objects, add_kernel_objects
from buildtools.download import UnavailableError, install_into, newest_release
from buildtools.graph import ROOT, Graph, relative
from buildtools.library import LIBRARY_NAME, write_record
from buildtools.toolkit import Toolkit, find_toolkit
from buildtools.torch_install import ANY_SUPPORTED, OLDEST_RELEASE, TorchInstall, find_torch, torch_in

CUDA_MAJOR = 13
NEWEST = "newest"  # the release that pip would install today
LIBRARIES = ROOT / "build/wheel/lib"
KERNELS = LIBRARIES / "libmylib_cuda_kernels.so"
PREBUILT_VARIABLE = "MYLIB_PREBUILT_LIBRARIES"  # hands them to setup.py

_FROM_TORCH = ["libc10*.so", "libtorch*.so", "libgomp.so.1", f"libcudart.so.{CUDA_MAJOR}"]
# Tensors are laid out differently in each release, so code that is compiled once must not touch them.
_TIED_TO_A_RELEASE = re.compile(r"\b(?:at::Tensor\w*|c10::(?:TensorImpl|StorageImpl|IValue|SymInt))\b")


def torch_requirement(libraries: str | None) -> str:
    """For a wheel with these prebuilt libraries, if any. pip must not choose a torch that is too new for them all."""
    if libraries is None:
        return ANY_SUPPORTED
    releases = (folder.name.split("-")[1] for folder in Path(libraries).glob("torch-*"))
    newest = max(releases, key=lambda release: [int(part) for part in release.split(".")])
    return f"{ANY_SUPPORTED},<={newest}"


def torch_of(release: str) -> TorchInstall:
    """This environment's, if it is that release. pip fetches any other."""
    installed = find_torch()
    if installed and installed.public_version == release:
        return installed
    return torch_in(install_into(ROOT / "build/torch" / release, "--no-deps", f"torch=={release}") / "torch")


def graph_for(torch: TorchInstall) -> Graph:
    """This environment's torch shares its objects with `python -m buildtools`."""
    return Graph(ROOT / "build" / ("release" if torch == find_torch() else f"for-torch-{torch.version}"))


def build_simd_objects(torch: TorchInstall) -> list[Path]:
    graph = graph_for(torch)
    objects = add_simd_objects(graph, Toolchain(torch))
    graph.run()
    for path in objects:
        symbols = subprocess.run(["nm", "--demangle", path], capture_output=True, text=True, check=True).stdout
        if name := _TIED_TO_A_RELEASE.search(symbols):
            raise SystemExit(f"{relative(path)} uses {name[0]}, so it cannot serve several releases of torch")
    return objects


def build_cuda_kernels(torch: TorchInstall) -> Toolkit:
    toolchain, graph = Toolchain(torch), Graph(ROOT / "build/wheel")
    toolkit = find_toolkit(torch, architectures.requested(default=architectures.USUAL))
    objects = add_kernel_objects(graph, toolchain, toolkit, "cuda-exported")
    link = [*shlex.split(toolchain.compiler), "-shared", "-o", relative(KERNELS), *map(relative, objects)]
    flags = [f"-Wl,-soname,{KERNELS.name},-Bsymbolic,-z,defs", *toolkit.runtime_flags(f"{BESIDE_THE_PACKAGE}/..")]
    graph.add(KERNELS, objects, [*link, *flags])
    graph.run()
    return toolkit


def build_release(torch: TorchInstall, simd_objects: Sequence[Path], toolkit: Toolkit | None) -> None:
    """A library for the CPU and, with a toolkit, a second that has the CUDA operators too."""
    toolchain, graph, site_packages = Toolchain(torch), graph_for(torch), f"{BESIDE_THE_PACKAGE}/../.."
    cpu_objects = [*add_portable_objects(graph, toolchain), *simd_objects]

    def add_library(suffix: str, objects: Sequence[Path], flags: Sequence[str], cuda_version: str | None) -> None:
        library = LIBRARIES / f"torch-{torch.public_version}{suffix}" / LIBRARY_NAME
        graph.add(library, objects, toolchain.link_command(library, objects, ["-Wl,-z,defs", *flags], site_packages))
        write_record(library, cuda_version)

    add_library("", cpu_objects, [], None)
    if toolkit:
        objects = [*add_host_objects(graph, toolchain, toolkit), *cpu_objects, KERNELS]
        flags = [*toolkit.link_flags(site_packages), "-Wl,-rpath,$ORIGIN/.."]
        add_library(f"-cu{CUDA_MAJOR}", objects, flags, toolkit.version)
    graph.run()


def build_libraries(releases: Sequence[str]) -> None:
    numbered = {newest_release("torch") if release == NEWEST else release for release in releases}
    torches = sorted(map(torch_of, sorted(numbered)), key=lambda torch: torch.release)
    declined = os.environ.get("FORCE_CUDA") == "0"
    with_cuda = [torch for torch in torches if torch.cuda_major == CUDA_MAJOR and not declined]
    shutil.rmtree(LIBRARIES, ignore_errors=True)
    simd_objects = build_simd_objects(torches[-1])
    toolkit = build_cuda_kernels(with_cuda[0]) if with_cuda else None
    for torch in torches:
        print(f"torch {torch.version}: {'CPU and CUDA' if torch in with_cuda else 'CPU only'}", flush=True)
        build_release(torch, simd_objects, toolkit if torch in with_cuda else None)


def pack() -> Path:
    """setuptools makes the wheel, and auditwheel tags it with the oldest glibc that it runs on."""
    tools = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {PREBUILT_VARIABLE: str(LIBRARIES), "PATH": tools}
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "build", "--quiet", "--wheel", "--no-isolation", "--skip-dependency-check"]
        subprocess.run([*build, "--outdir", folder, ROOT], cwd=folder, env=environment, check=True)
        (untagged,) = Path(folder).iterdir()
        repair = [sys.executable, "-m", "auditwheel", "repair", *(f"--exclude={name}" for name in _FROM_TORCH)]
        subprocess.run(
            [*repair, "--only-plat", "--wheel-dir", "tagged", untagged], cwd=folder, env=environment, check=True
        )
        (tagged,) = Path(folder, "tagged").iterdir()
        (ROOT / "dist").mkdir(exist_ok=True)
        return Path(shutil.move(tagged, ROOT / "dist" / tagged.name))


def torch_release(text: str) -> str:
    parts = re.fullmatch(r"(\d+)\.(\d+)\.\d+", text)
    if text != NEWEST and (not parts or (int(parts[1]), int(parts[2])) < OLDEST_RELEASE):
        raise argparse.ArgumentTypeError(
            f"expected {NEWEST!r} or a release from 2.9.0 on, such as 2.14.1, got {text!r}"
        )
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m buildtools.wheel", description=__doc__)
    parser.add_argument("releases", nargs="+", type=torch_release, metavar="TORCH_RELEASE")
    try:
        build_libraries(parser.parse_args().releases)
    except UnavailableError as reason:
        raise SystemExit(f"the wheel cannot be built, because {reason}") from None
    wheel = pack()
    print(f"{relative(wheel)}: {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
