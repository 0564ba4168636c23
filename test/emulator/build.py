"""Builds the two libraries that check the CUDA sources without a GPU, from the CPU build's objects.

nvcc      build/cuda-host/nvcc/libmylib.so, the real thing for sm_80 and sm_90
emulator  build/cuda-host/emulator/libmylib.so, whose kernels run on the host
"""

import argparse
import shlex
from pathlib import Path

from buildtools import cuda
from buildtools.cpu import Toolchain, add_cpu_objects
from buildtools.download import UnavailableError
from buildtools.graph import ROOT, Graph, relative
from buildtools.library import write_record
from buildtools.toolkit import find_toolkit
from buildtools.torch_install import require_torch

HERE = Path(__file__).resolve().parent
OUTPUT = ROOT / "build/cuda-host"

# Every access of a kernel calls a hook in access.cpp. No sanitizer's own runtime is linked.
INSTRUMENTATION = ["-fsanitize=thread,alignment,bounds", "--param=tsan-instrument-func-entry-exit=0"]


def add_library(graph, toolchain, folder, objects, flags, cuda_version, needs=()):
    library = OUTPUT / folder / "libmylib.so"
    objects = [*objects, *add_cpu_objects(graph, toolchain)]
    write_record(library, cuda_version)
    return graph.add(library, [*objects, *needs], toolchain.link_command(library, objects, ["-Wl,-z,defs", *flags]))


def add_nvcc_library(graph, toolchain):
    try:
        toolkit = find_toolkit(toolchain.torch, "8.0;9.0")
    except UnavailableError as reason:
        raise SystemExit(f"the CUDA kernels cannot be compiled: {reason}") from None
    objects = cuda.add_host_objects(graph, toolchain, toolkit)
    objects += cuda.add_kernel_objects(graph, toolchain, toolkit, "cuda-strict")
    flags = toolkit.link_flags(str(toolchain.torch.root.parent))
    return add_library(graph, toolchain, "nvcc", objects, flags, toolkit.version)


def add_emulator_library(graph, toolchain):
    # The kernels get a library to themselves: all its thread-local storage is taken for shared memory.
    flags = ["-O1", "-fvisibility=default", "-fno-semantic-interposition", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    flags += ["-fno-extern-tls-init", "-I", relative(HERE / "include")]
    as_kernel = toolchain.compile_command([*flags, *INSTRUMENTATION, "-include", "cuda_runtime.h", "-x", "c++"])
    as_machine = toolchain.compile_command([*flags, "-O2"])
    objects = [cuda.add_object(graph, "emulator", source, as_kernel) for source in cuda.kernel_sources()]
    objects += [cuda.add_object(graph, "emulator", HERE / name, as_machine) for name in ("machine.cpp", "access.cpp")]
    kernels = OUTPUT / "emulator/libkernels.so"
    link = [*shlex.split(toolchain.compiler), "-shared", "-Wl,-Bsymbolic,-z,defs,--wrap=__assert_fail"]
    graph.add(kernels, objects, [*link, "-o", relative(kernels), *map(relative, objects)])

    objects = cuda.add_operator_objects(graph, toolchain)
    objects.append(cuda.add_object(graph, "emulator", HERE / "runtime.cpp", toolchain.compile_command(["-O2"])))
    flags = [f"-L{relative(kernels.parent)}", "-lkernels", "-Wl,-rpath,$ORIGIN"]
    return add_library(graph, toolchain, "emulator", objects, flags, "emulator", needs=[kernels])


def main():
    libraries = {"nvcc": add_nvcc_library, "emulator": add_emulator_library}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="+", choices=libraries)
    options = parser.parse_args()
    graph, toolchain = Graph(ROOT / "build/release"), Toolchain(require_torch())
    graph.run([libraries[name](graph, toolchain) for name in options.libraries])


if __name__ == "__main__":
    main()
