"""Reshapes whose ONNX nodes are right for empty tensors too.

The tracing exporter writes a Reshape in which a size of 0 stands for the input's size in that place, and flattens with
a -1, which cannot be solved for beside a 0.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.ops._jit_trace import size_row

_FIRST_OPSET_WITH_TRUE_ZEROS = 14


class _Reshape(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, shape: Tensor) -> Tensor:
        return input.reshape(shape.tolist()).clone()

    @staticmethod
    def symbolic(graph: Any, input: Any, shape: Any) -> Any:
        options = {"allowzero_i": 1} if graph.opset >= _FIRST_OPSET_WITH_TRUE_ZEROS else {}
        return graph.op("Reshape", input, shape, **options)


def reshape(input: Tensor, *shape: Any) -> Tensor:
    sizes = shape[0] if isinstance(shape[0], Sequence) else shape
    if torch.jit.is_tracing() and any(isinstance(size, Tensor) for size in sizes):
        return _Reshape.apply(input, size_row(sizes))
    return input.reshape(sizes)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if not input.dim():
        return input.reshape(1)
    first, end = start_dim % input.dim(), end_dim % input.dim() + 1
    return reshape(input, *input.shape[:first], math.prod(input.shape[first:end]), *input.shape[end:])


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= input.dim()
    return reshape(input, *input.shape[:dim], *sizes, *input.shape[dim + 1 :])
