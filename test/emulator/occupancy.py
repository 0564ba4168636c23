"""Compiles the kernels for every usual architecture, and checks their occupancy from what cuobjdump says."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from buildtools.download import install_into
from buildtools.toolkit import DOWNLOADS
from buildtools.torch_install import require_torch
from buildtools.wheel import KERNELS, build_cuda_kernels

LOWEST_OCCUPANCY = 0.125  # below one block of 256 threads, little hides the wait for memory
USUAL_BLOCK = 256  # the most that a kernel without __launch_bounds__ is launched with
REGISTERS, REGISTER_GRANULE, WARP = 65536, 8, 32


@dataclass(frozen=True)
class Multiprocessor:
    threads: int
    blocks: int
    shared_bytes: int


# From the table of compute capabilities in CUDA's programming guide.
MULTIPROCESSORS = {
    "75": Multiprocessor(1024, 16, 64 * 1024),
    "80": Multiprocessor(2048, 32, 164 * 1024),
    "90": Multiprocessor(2048, 32, 228 * 1024),
    "100": Multiprocessor(2048, 32, 228 * 1024),
    "120": Multiprocessor(1536, 24, 100 * 1024),
}


@dataclass(frozen=True)
class Kernel:
    architecture: str
    name: str
    registers: int
    shared_bytes: int
    threads: int

    @property
    def occupancy(self) -> float:
        """Dynamic shared memory is not known here, and would lower it."""
        limits = MULTIPROCESSORS[self.architecture]
        registers = -(-max(self.registers, 1) // REGISTER_GRANULE) * REGISTER_GRANULE
        warps_by_registers = REGISTERS // 4 // (registers * WARP) * 4  # each quarter has its own registers
        blocks = min(
            limits.blocks,
            limits.threads // self.threads,
            warps_by_registers * WARP // self.threads,
            limits.shared_bytes // max(self.shared_bytes, 1),
        )
        return blocks * self.threads / limits.threads


def parse(usage: str, elf: str) -> list[Kernel]:
    """From `cuobjdump --dump-resource-usage`, and from `--dump-elf`, which has the launch bounds."""
    bounds = {}
    for section in re.split(r"\n\.nv\.info\.", elf)[1:]:
        if bound := re.search(r"EIATTR_MAX_THREADS\s+Format:\s+\w+\s+Value:\s+(0x\w+)", section):
            bounds[section.split()[0]] = int(bound[1], 16)
    return [
        Kernel(part.split()[0], name, int(registers), int(shared), bounds.get(name, USUAL_BLOCK))
        for part in usage.split("arch = sm_")[1:]
        for name, registers, shared in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:\d+ SHARED:(\d+)", part)
    ]


def find_cuobjdump(nvcc: str) -> str:
    torch = require_torch()
    if found := shutil.which("cuobjdump", path=Path(nvcc).parent) or shutil.which("cuobjdump"):
        return found
    folder = install_into(DOWNLOADS / "cuobjdump", f"nvidia-cuda-cuobjdump=={torch.cuda_major}.*")
    return str(folder / f"nvidia/cu{torch.cuda_major}/bin/cuobjdump")


def output_of(*command, stdin: str | None = None) -> str:
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True).stdout


def main() -> int:
    cuobjdump = find_cuobjdump(build_cuda_kernels(require_torch()).nvcc)
    kernels = parse(*(output_of(cuobjdump, flag, KERNELS) for flag in ("--dump-resource-usage", "--dump-elf")))
    kernels = [kernel for kernel in kernels if kernel.architecture in MULTIPROCESSORS]
    names = output_of("c++filt", "--no-params", stdin="\n".join(kernel.name for kernel in kernels)).splitlines()
    worst = {}  # of each kernel's instances, on each architecture
    for kernel, name in sorted(zip(kernels, names, strict=True), key=lambda pair: -pair[0].occupancy):
        source = re.search(r"_[0-9a-f]{8}_\d+_(\w+)_cu_", kernel.name)
        label = f"{source[1] + ': ' if source else ''}{name.partition('<')[0].rpartition('::')[2]}"
        worst.setdefault(label, {})[kernel.architecture] = kernel
    print(f"{'Occupancy (registers, KB of shared memory)':48}" + "".join(f"{'sm_' + a:>18}" for a in MULTIPROCESSORS))
    for label, row in sorted(worst.items()):
        cells = (
            f"{k.occupancy:.0%} ({k.registers}, {k.shared_bytes // 1024})" if (k := row.get(a)) else ""
            for a in MULTIPROCESSORS
        )
        print(f"{label:48}" + "".join(f"{cell:>18}" for cell in cells))
    low = [label for label, row in worst.items() if any(k.occupancy < LOWEST_OCCUPANCY for k in row.values())]
    print(f"{len(kernels)} compiled kernels. Below {LOWEST_OCCUPANCY:.1%}: {', '.join(low) or 'none'}")
    return int(bool(low) or not kernels)


if __name__ == "__main__":
    sys.exit(main())
