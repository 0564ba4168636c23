"""Sizes as arguments, which stay values under every tracer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

if TYPE_CHECKING:
    Sizes: TypeAlias = Sequence[int]
else:
    Sizes = list[int]  # what TorchScript understands; it takes a tuple too


def call_keeping_sizes(name: str, *arguments: Any) -> Tensor:
    """Calls an operator so that torch.jit.trace records where the sizes in its lists came from.

    The tracer hands out sizes as tensors, but stores a custom operator's lists of integers as constants. It does follow
    tensors into a scripted function, so one is made that takes each size apart and builds the lists itself.
    """
    lists = [argument for argument in arguments if isinstance(argument, (list, tuple))]
    if not any(isinstance(size, Tensor) for sizes in lists for size in sizes) or torch.onnx.is_in_onnx_export():
        return getattr(torch.ops.mylib, name)(*arguments)
    inputs: list[Any] = []

    def expression(argument: Any) -> str:
        if argument is None:
            return "None"
        if isinstance(argument, (list, tuple)):
            return f"[{', '.join(f'int({expression(size)})' for size in argument)}]"
        inputs.append(argument)
        return f"input{len(inputs) - 1}"

    call = f"torch.ops.mylib.{name}({', '.join(map(expression, arguments))})"
    types = ("Tensor" if isinstance(value, Tensor) else type(value).__name__ for value in inputs)
    parameters = ", ".join(f"input{position}: {kind}" for position, kind in enumerate(types))
    return _compiled(f"def call({parameters}):\n    return {call}\n").call(*inputs)


@functools.cache  # a trace points into the unit, and does not own it
def _compiled(source: str) -> Any:
    return torch.jit.CompilationUnit(source)
