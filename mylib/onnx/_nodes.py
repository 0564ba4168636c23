"""Small pieces of ONNX graphs. A `Value` is a tensor of the graph that the exporter is recording."""

from typing import Any

import onnxscript
from onnxscript import ir

Value = Any
op: Any = onnxscript.opset18
FLOAT, DOUBLE, INT32, INT64 = (ir.DataType[name] for name in ("FLOAT", "DOUBLE", "INT32", "INT64"))


def ints(*values: int) -> Value:
    return op.Constant(value=ir.tensor(list(values), dtype=INT64))


def scalar(value: float, dtype: ir.DataType = FLOAT) -> Value:
    return op.Constant(value=ir.tensor(value, dtype=dtype))


def size(value: int | Value) -> Value:
    """A size that may be known only at run time, as a tensor of one element."""
    return ints(value) if isinstance(value, int) else op.Reshape(value, ints(1))


def size_of(tensor: Value, dim: int) -> Value:
    return op.Shape(tensor, start=dim, end=dim + 1)


def cast(tensor: Value, dtype: ir.DataType) -> Value:
    return tensor if tensor.dtype == dtype else op.Cast(tensor, to=dtype)


def column(matrix: Value, index: int) -> Value:
    return op.Gather(matrix, scalar(index, INT64), axis=1)


def fixed_pair(argument: str, value: Any) -> list[int]:
    """ONNX holds these in attributes, which cannot depend on the input."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(number, int) for number in values):
        raise ValueError(f"{argument} must be fixed for ONNX, got a dynamic size")
    return values * 2 if len(values) == 1 else values
