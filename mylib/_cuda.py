"""In a CPU-only build, an operator that cannot run on a CUDA tensor raises an error that says how to rebuild."""

from __future__ import annotations

import functools
from typing import NoReturn

import torch

from mylib._library import build_info, rebuild_command
from mylib._torch import all_operator_names, has_kernel

_KEYS_THAT_SERVE_CUDA = ("CUDA", "CompositeExplicitAutograd")  # a kernel, or a definition


def _refuse(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        f"{name} got a CUDA tensor, but this mylib was built without CUDA. Set FORCE_CUDA=1, and run "
        f"{rebuild_command()}. Before CUDA 13, that needs nvcc on PATH; this torch has CUDA {torch.version.cuda}."
    )


def refuse_cuda_tensors() -> torch.library.Library:
    """Registers a refusal for each operator that would need a CUDA kernel. It lasts as long as the result is kept."""
    refusals = torch.library.Library("mylib", "IMPL")
    if build_info["cuda"] or not torch.version.cuda:
        return refusals
    for name in all_operator_names():
        is_ours = name.startswith("mylib::") and has_kernel(name, "CPU")
        if is_ours and not any(has_kernel(name, key) for key in _KEYS_THAT_SERVE_CUDA):
            refusals.impl(name.removeprefix("mylib::"), functools.partial(_refuse, name), "CUDA")
    return refusals
