"""Decides whether to compile CUDA, and finds an nvcc that suits torch: on the machine, or in NVIDIA's wheels."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtools import architectures
from buildtools.download import UnavailableError, install_into
from buildtools.graph import ROOT
from buildtools.torch_install import TorchInstall

USUAL_HOME = "/usr/local/cuda"
DOWNLOADS = ROOT / "build/toolkit"
_FIRST_MAJOR_WITH_NVCC_WHEELS = 13  # those of CUDA 12 hold only ptxas


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str
    include_folders: Sequence[str]
    library_folders: Sequence[str]
    architectures: Sequence[str]

    def runtime_flags(self, site_packages: str) -> list[str]:
        """Links the CUDA runtime, which at run time is the one that pip put beside torch."""
        major = self.version.partition(".")[0]
        return [
            *(f"-L{folder}" for folder in self.library_folders),
            f"-l:libcudart.so.{major}",  # the wheels have no libcudart.so
            *(f"-Wl,-rpath,{site_packages}/nvidia/{package}/lib" for package in ("cuda_runtime", f"cu{major}")),
        ]

    def link_flags(self, site_packages: str) -> list[str]:
        return ["-lc10_cuda", *self.runtime_flags(site_packages)]


def _plan_of(nvcc: str, torch: TorchInstall) -> tuple[str, str]:
    """nvcc's version, and the commands that it would run. It may be a wrapper, so only they show its folders."""
    plan = subprocess.run([nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True).stderr
    release = re.search(r"__CUDACC_VER_MAJOR__=(\d+).*?__CUDACC_VER_MINOR__=(\d+)", plan)
    if release is None:
        raise UnavailableError(f"{nvcc} does not run: {plan.strip()}")
    version = f"{release[1]}.{release[2]}"
    if int(release[1]) != torch.cuda_major:
        raise UnavailableError(f"{nvcc} is CUDA {version}, but torch was built with CUDA {torch.cuda_version}")
    return version, plan


def _named_home() -> str | None:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")


def _installed_nvcc(torch: TorchInstall) -> str:
    if home := _named_home():
        folders, reason = [f"{home}/bin"], f"nvcc is not in {home}/bin"
    else:
        wheels = [f"{place}/nvidia/cu{torch.cuda_major}/bin" for place in sys.path if place]
        folders, reason = [*os.get_exec_path(), f"{USUAL_HOME}/bin", *wheels], "nvcc is not on PATH"
    for nvcc in filter(None, (shutil.which("nvcc", path=folder) for folder in folders)):
        try:
            _plan_of(nvcc, torch)
        except UnavailableError as error:
            reason = str(error)
        else:
            return nvcc
    raise UnavailableError(reason)


def missing_wheels(torch: TorchInstall) -> list[str]:
    """The requirement that brings nvcc, if the machine has none that suits, and CUDA_HOME names none."""
    if _named_home() or (torch.cuda_major or 0) < _FIRST_MAJOR_WITH_NVCC_WHEELS:
        return []
    try:
        _installed_nvcc(torch)
    except UnavailableError:
        return [f"cuda-toolkit[nvcc,cccl,cudart]=={torch.cuda_version}.*"]
    return []


def find_toolkit(torch: TorchInstall, listing: str) -> Toolkit:
    """`listing` names architectures, as TORCH_CUDA_ARCH_LIST does."""
    if torch.cuda_version is None:
        raise UnavailableError(f"torch {torch.version} was built without CUDA")
    if wheels := missing_wheels(torch):
        nvcc = str(install_into(DOWNLOADS / torch.cuda_version, *wheels) / f"nvidia/cu{torch.cuda_major}/bin/nvcc")
    else:
        nvcc = _installed_nvcc(torch)
    version, plan = _plan_of(nvcc, torch)
    includes, libraries = (list(dict.fromkeys(re.findall(f'"-{flag}([^"]+)"', plan))) for flag in "IL")
    libraries += [str(Path(folder).with_name("lib")) for folder in includes]  # the wheels have no lib64
    codes = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout
    known = {int(number) for number in re.findall(r"sm_(\d+)", codes)}
    return Toolkit(nvcc, version, includes, libraries, architectures.architecture_flags(listing, known))


def is_cuda_wanted() -> bool:
    """FORCE_CUDA=1 insists and FORCE_CUDA=0 declines."""
    force = os.environ.get("FORCE_CUDA")
    return force == "1" or (force != "0" and bool(architectures.visible_gpus()))


def choose_toolkit(torch: TorchInstall) -> Toolkit | None:
    """The toolkit to build with, or None for a CPU-only library."""
    try:
        return find_toolkit(torch, architectures.requested()) if is_cuda_wanted() else None
    except UnavailableError as reason:
        if os.environ.get("FORCE_CUDA") == "1":
            raise SystemExit(f"FORCE_CUDA=1 asks for mylib's CUDA kernels, but {reason}") from None
        print(f"There is a GPU, but mylib is built for the CPU only, because {reason}", file=sys.stderr)
        return None
