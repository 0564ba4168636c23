"""Decides whether to compile csrc/cuda/, and for which GPUs, and adds the steps that do."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtools.cpu import CSRC, PORTABLE_HEADER, Toolchain, add_objects, torch_stamp
from buildtools.graph import ROOT, Graph, relative
from buildtools.torch_install import TorchInstall

SOURCES = CSRC / "cuda"
RUNTIME = SOURCES / "base/runtime.cpp"

_WITHOUT_A_GPU = "7.5;8.0;9.0+PTX"
_NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class UnavailableError(Exception):
    """Why CUDA cannot be compiled here."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str
    include_folders: tuple[str, ...]
    library_folders: tuple[str, ...]
    architectures: tuple[str, ...]

    @property
    def link_flags(self) -> list[str]:
        # pip puts the runtime beside torch: in nvidia/cuda_runtime for CUDA 12, and in nvidia/cu13 for CUDA 13.
        packages = ["cuda_runtime", f"cu{self.version.partition('.')[0]}"]
        return [
            *(f"-L{folder}" for folder in self.library_folders),
            *["-lc10_cuda", "-lcudart"],
            *(f"-Wl,-rpath,$ORIGIN/../nvidia/{package}/lib" for package in packages),
        ]


def architecture_flags(listing: str) -> tuple[str, ...]:
    """nvcc's flags for a value of TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX"."""
    for name, numbers in _NAMED_ARCHITECTURES.items():
        listing = listing.replace(name, numbers)
    flags = set()
    for entry in listing.replace(";", " ").split():
        parts = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if parts is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; expected entries such as 8.0, 9.0+PTX or Hopper")
        number = parts[1] + parts[2]
        flags.add(f"-gencode=arch=compute_{number},code=sm_{number}")
        if parts[3]:
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    return tuple(sorted(flags))


def visible_gpus() -> list[str]:
    """The compute capability of each GPU, from the driver: importing torch would cost every build seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    capabilities = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        capabilities.append(f"{major.value}.{minor.value}")
    return capabilities


def find_toolkit(torch: TorchInstall, architectures: str) -> Toolkit:
    if torch.cuda_version is None:
        raise UnavailableError(f"torch {torch.version} was built without CUDA")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        raise UnavailableError(
            f"nvcc is not in {home}/bin" if home else "nvcc is not on PATH, and CUDA_HOME is not set"
        )
    # nvcc may be a wrapper or a link, so only nvcc knows where its toolkit is.
    plan = subprocess.run([nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True).stderr
    release = re.search(r"__CUDACC_VER_MAJOR__=(\d+).*?__CUDACC_VER_MINOR__=(\d+)", plan)
    if release is None:
        raise UnavailableError(f"{nvcc} does not run: {plan.strip()}")
    version = f"{release[1]}.{release[2]}"
    if release[1] != torch.cuda_version.partition(".")[0]:
        raise UnavailableError(f"{nvcc} is CUDA {version}, but torch was built with CUDA {torch.cuda_version}")
    includes, libraries = (tuple(dict.fromkeys(re.findall(f'"-{flag}([^"]+)"', plan))) for flag in "IL")
    return Toolkit(nvcc, version, includes, libraries, architecture_flags(architectures))


def choose_toolkit(torch: TorchInstall) -> Toolkit | None:
    """The toolkit to build with, or None for a CPU-only library. FORCE_CUDA=1 insists and FORCE_CUDA=0 declines."""
    force = os.environ.get("FORCE_CUDA")
    gpus = [] if force == "0" else visible_gpus()
    if force != "1" and not gpus:
        return None
    listing = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or ";".join(gpus) or _WITHOUT_A_GPU
    try:
        return find_toolkit(torch, listing)
    except UnavailableError as reason:
        if force == "1":
            raise SystemExit(f"FORCE_CUDA=1 asks for mylib's CUDA kernels, but {reason}") from None
        print(f"There is a GPU, but mylib is built for the CPU only, because {reason}", file=sys.stderr)
        return None


def add_operator_objects(graph: Graph, toolchain: Toolchain) -> list[Path]:
    """The tensor side of each operator. It sees no CUDA header, so it is compiled like any other source."""
    sources = [path for path in sorted(SOURCES.rglob("*.cpp")) if path != RUNTIME]
    return add_objects(graph, toolchain, "portable", sources, ["-O2"], PORTABLE_HEADER)


def add_object(graph: Graph, group: str, source: Path, command: Sequence[str], needs: Sequence[Path] = ()) -> Path:
    target = graph.directory / group / f"{source.relative_to(ROOT)}.o"
    return graph.add(
        target, [source, *needs], [*command, "-c", relative(source), "-o", relative(target)], compiles=True
    )


def add_cuda_objects(graph: Graph, toolchain: Toolchain, toolkit: Toolkit, *, strict: bool = False) -> list[Path]:
    """Every object that a CUDA library has beyond a CPU-only one. `strict` refuses warnings and register spills."""
    nvcc = [
        *shlex.split(os.environ.get("MYLIB_COMPILER_LAUNCHER", "")),
        *[toolkit.nvcc, "-std=c++17", "-O2", "-I", relative(CSRC), *toolkit.architectures],
        *(["-ccbin", shlex.split(toolchain.compiler)[-1]] if "CXX" in os.environ else []),
        # As on the CPU, geometry must round the same everywhere, so kernels ask for each fused multiply-add.
        *["--fmad=false", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"],
        *(["--Werror=all-warnings", "-Xptxas=--warn-on-spills"] if strict else []),
        *shlex.split(os.environ.get("NVCC_FLAGS", "")),
    ]
    includes = [f"-isystem{folder}" for folder in toolkit.include_folders]
    return [
        *add_operator_objects(graph, toolchain),
        add_object(
            graph, "cuda", RUNTIME, toolchain.compile_command(["-O2", *includes]), [torch_stamp(graph, toolchain)]
        ),
        *(add_object(graph, "cuda-strict" if strict else "cuda", source, nvcc) for source in kernel_sources()),
    ]


def kernel_sources() -> list[Path]:
    return sorted(SOURCES.rglob("*.cu"))
