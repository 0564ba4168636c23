"""Makes a CPU-only build answer a CUDA tensor with the way to rebuild."""

from __future__ import annotations

import functools
from typing import NoReturn

import torch


def _refuse(name: str, rebuild_command: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        f"{name} got a CUDA tensor, but this mylib was built without CUDA. Put nvcc from CUDA {torch.version.cuda} "
        f"on PATH (or set CUDA_HOME), set FORCE_CUDA=1, and run {rebuild_command}."
    )


def refuse_cuda_tensors(rebuild_command: str) -> torch.library.Library:
    """Registers a refusal for each operator, which lasts for as long as the result is kept."""
    refusals = torch.library.Library("mylib", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("mylib::") and has_kernel(name, "CPU") and not has_kernel(name, "CUDA"):
            refusals.impl(name.removeprefix("mylib::"), functools.partial(_refuse, name, rebuild_command), "CUDA")
    return refusals
