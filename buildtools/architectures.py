"""Which GPUs to compile for."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Collection, Sequence

from buildtools.download import UnavailableError

# Code for one minor version also runs on the later ones of its major version.
USUAL = "7.5;8.0;9.0;10.0;12.0+PTX"
_WITHOUT_A_GPU = "7.5;8.0;9.0+PTX"
_OLDEST = 70  # nvcc refuses __grid_constant__ parameters for older ones
_JETSON = {53, 62, 72, 87, 101, 110}  # their code runs on no other GPU
_NAMED = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;12.0+PTX",
    "Common": USUAL,
    "All": USUAL,
}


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


def _native() -> str:
    """The visible GPUs, with PTX for any that is newer."""
    gpus = sorted(set(visible_gpus()), key=float)
    return ";".join(gpus) + "+PTX" if gpus else _WITHOUT_A_GPU


def requested(default: str = "native") -> str:
    return os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or default


def _entries(listing: str) -> list[tuple[int, str, bool]]:
    """For "9.0a+PTX": (90, "a", True)."""
    named = {name.lower(): numbers for name, numbers in _NAMED.items()}
    entries = []
    for word in re.findall(r"[^;,\s]+", listing):
        name = word.lower().removesuffix("+ptx")
        with_ptx = name != word.lower()
        if parts := re.fullmatch(r"(\d+)\.(\d)([af]?)", name):
            entries.append((int(parts[1] + parts[2]), parts[3], with_ptx))
        elif name in named or name == "native":
            *earlier, (number, suffix, has_ptx) = _entries(named.get(name) or _native())
            entries += [*earlier, (number, suffix, has_ptx or with_ptx)]
        else:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}; expected entries such as 8.0, 9.0+PTX, Hopper or native"
            )
    return entries


def architecture_flags(listing: str, known: Collection[int]) -> Sequence[str]:
    """nvcc's flags for a value of TORCH_CUDA_ARCH_LIST. `known` has 90 if nvcc can compile for 9.0.

    An architecture that nvcc does not know gets the nearest older code that runs on it, or else is left out.
    """
    flags = set()
    for number, suffix, with_ptx in _entries(listing):
        usable = (code for code in known if _OLDEST <= code <= number and (code == number or code not in _JETSON))
        nearest = max(usable, default=None)
        if nearest is None:
            culprit = "mylib's kernels" if number < _OLDEST else "this nvcc"
            print(f"Compute capability {number / 10} is too old for {culprit}, so it is left out", file=sys.stderr)
            continue
        name, runs_as_it_is = f"{nearest}{suffix if nearest == number else ''}", nearest // 10 == number // 10
        if runs_as_it_is:
            flags.add(f"-gencode=arch=compute_{name},code=sm_{name}")
        if with_ptx or not runs_as_it_is:
            flags.add(f"-gencode=arch=compute_{name},code=compute_{name}")
    if not flags:
        raise UnavailableError(f"every architecture of {listing!r} is too old")
    return sorted(flags)
