"""Adds nodes to the graph of either exporter: `op.Add(a, b)`. Nodes are spelled as in opset 18."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

# A tensor of the graph. An operator's arguments have a `shape`, and a `dtype` that is one of ONNX's numbers.
Value = Any

ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}
TORCH_TYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}
FLOAT, DOUBLE, INT32, INT64 = (ONNX_TYPES[dtype] for dtype in (torch.float32, torch.float64, torch.int32, torch.int64))


class Graph(Protocol):
    opset: int

    def node(self, kind: str, *inputs: Value | None, **attributes: Any) -> Any: ...

    def constant(self, tensor: Tensor) -> Value: ...


_graph: ContextVar[Graph] = ContextVar("graph")


@contextmanager
def adding_to(graph: Graph) -> Iterator[None]:
    token = _graph.set(graph)
    try:
        yield
    finally:
        _graph.reset(token)


class _Operators:
    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind.startswith("_"):
            raise AttributeError(kind)
        return partial(_graph.get().node, kind)


op = _Operators()


def opset() -> int:
    return _graph.get().opset


def require_opset(first: int, what: str) -> None:
    if opset() < first:
        raise NotImplementedError(f"mylib's {what} needs opset_version={first} or later")


def ints(*values: int) -> Value:
    return _graph.get().constant(torch.tensor(values, dtype=torch.int64, device="cpu"))


def scalar(value: float, dtype: int = FLOAT) -> Value:
    return _graph.get().constant(torch.tensor(value, dtype=TORCH_TYPES[dtype], device="cpu"))


def size(value: int | Value) -> Value:
    """A size that may be known only at run time, as a tensor of one element."""
    return ints(value) if isinstance(value, int) else op.Reshape(value, ints(1))


def size_of(tensor: Value, dim: int) -> Value:
    return op.Gather(op.Shape(tensor), ints(dim))


def smaller(first: Value, second: Value) -> Value:
    """Min takes integers only from opset 12."""
    return op.Where(op.Less(first, second), first, second)


def cast(tensor: Value, dtype: int) -> Value:
    return tensor if tensor.dtype == dtype else op.Cast(tensor, to=int(dtype))


def is_floating(tensor: Value) -> bool:
    return TORCH_TYPES[tensor.dtype].is_floating_point


def column(matrix: Value, index: int) -> Value:
    return op.Gather(matrix, scalar(index, INT64), axis=1)


def positions_of(flags: Value) -> Value:
    """[count, rank]: where the flags are set, as GatherND and ScatterND take it."""
    return op.Transpose(op.NonZero(flags), perm=[1, 0])


def fixed_pair(argument: str, value: Any) -> list[int]:
    """ONNX holds these in attributes, which cannot depend on the input."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(number, int) for number in values):
        raise ValueError(f"{argument} must be fixed for ONNX, got a dynamic size")
    return values * 2 if len(values) == 1 else values
