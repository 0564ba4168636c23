"""Usage: python test/portability/aarch64.py PYTHON_ARGUMENT...

Cross-compiles the library for aarch64, and runs an aarch64 Python on it under qemu-user. That Python comes from the
distribution's arm64 packages, unpacked in build/: nothing is installed. Needs apt, qemu-user and g++-aarch64-linux-gnu.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from buildtools.cpu import Toolchain, add_cpu_objects
from buildtools.download import install_into
from buildtools.graph import ROOT, Graph
from buildtools.library import LIBRARY_NAME, write_record
from buildtools.torch_install import torch_in

FOLDER = ROOT / "build/aarch64-machine"
SYSTEM = FOLDER / "system"
# The last release whose aarch64 wheel on PyPI needs no CUDA libraries.
TORCH = ["torch==2.10.0", "torchvision==0.25.0"]
# What those two import, and what the records' references do.
OTHERS = ["filelock", "fsspec", "jinja2", "networkx", "numpy", "pillow", "setuptools", "sympy", "typing-extensions"]
OTHERS += ["pycocotools", "scipy", "shapely"]


def unpack_python() -> str:
    """Gives its version."""
    if not SYSTEM.exists():
        apt = FOLDER / "apt"
        for folder in ("lists/partial", "archives/partial"):
            (apt / folder).mkdir(parents=True, exist_ok=True)
        settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State={apt}", f"Dir::Cache={apt}"]
        settings += [f"Dir::State::status={os.devnull}", "Debug::NoLocking=true", "Acquire::Languages=none"]
        command = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
        subprocess.run([*command, "update"], check=True)
        packages = ["python3", "libstdc++6", "libgomp1"]
        subprocess.run([*command, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in apt.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, apt / "unpacked"], check=True)
        (apt / "unpacked").rename(SYSTEM)
        shutil.rmtree(apt)
    return (SYSTEM / "usr/bin/python3").resolve().name.removeprefix("python")


def fetch_packages(python_version: str) -> list[Path]:
    options = ["--only-binary=:all:", f"--python-version={python_version}"]
    options += [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
    # pip would choose torch's dependencies for this machine.
    return [
        install_into(FOLDER / "torch", *options, "--no-deps", *TORCH),
        install_into(FOLDER / "others", *options, *OTHERS),
    ]


def build(site_packages: Path) -> Path:
    toolchain = Toolchain(torch_in(site_packages / "torch"), machine="aarch64", compiler="aarch64-linux-gnu-g++")
    graph = Graph(FOLDER)
    library, objects = FOLDER / LIBRARY_NAME, add_cpu_objects(graph, toolchain)
    graph.add(library, objects, toolchain.link_command(library, objects, ["-Wl,-z,defs"], str(site_packages)))
    graph.run()
    write_record(library, None)
    return library


def main():
    packages = fetch_packages(unpack_python())
    search_path = os.pathsep.join(map(str, [ROOT, ROOT / "test", *packages]))
    environment = os.environ | {"MYLIB_LIBRARY": str(build(packages[0])), "PYTHONPATH": search_path}
    environment.pop("ATEN_CPU_CAPABILITY", None)
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", SYSTEM]
    os.execvpe(emulator[0], [*emulator, SYSTEM / "usr/bin/python3", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
