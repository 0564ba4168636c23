"""deform_conv2d, the reductions and new_empty_tensor in ONNX."""

from collections.abc import Callable, Sequence
from typing import Any

from mylib.onnx._nodes import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Value,
    cast,
    fixed_pair,
    ints,
    is_floating,
    op,
    require_opset,
    size,
)


def deform_conv2d(
    input: Value,
    offset: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    mask: Value | None = None,
) -> Value:
    require_opset(19, "deform_conv2d")
    kernel = fixed_pair("the size of deform_conv2d's kernel", list(weight.shape[2:]))
    channels, group_channels, offset_channels = fixed_pair(
        "deform_conv2d's channel counts", [tensor.shape[1] for tensor in (input, weight, offset)]
    )
    wide = DOUBLE if input.dtype == DOUBLE else FLOAT  # ONNX has one type for all, and offsets must not be narrowed
    operands: Any = [None if tensor is None else cast(tensor, wide) for tensor in (input, weight, offset, bias, mask)]
    output = op.DeformConv(
        *operands,
        dilations=fixed_pair("dilation", dilation),
        group=channels // group_channels,
        kernel_shape=kernel,
        offset_group=offset_channels // (2 * kernel[0] * kernel[1]),
        pads=fixed_pair("padding", padding) * 2,
        strides=fixed_pair("stride", stride),
    )
    return cast(output, input.dtype)


def _reduce(node: Callable[..., Value], input: Value, dim: int | Sequence[int] | None, keepdim: bool) -> Value:
    if not len(input.shape):
        return op.Identity(input)
    axes = None if dim is None else ints(*([dim] if isinstance(dim, int) else dim))
    narrow = FLOAT if is_floating(input) else INT32  # runtimes lack most types below 32 bits
    wide = input.dtype if input.dtype in (DOUBLE, INT64) else narrow
    return cast(node(cast(input, wide), axes, keepdims=int(keepdim)), input.dtype)


def reduce_min(input: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
    return _reduce(op.ReduceMin, input, dim, keepdim)


def reduce_max(input: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
    return _reduce(op.ReduceMax, input, dim, keepdim)


def new_empty_tensor(input: Value, shape: Sequence[int | Value]) -> Value:
    return cast(op.ConstantOfShape(op.Concat(*map(size, shape), axis=0)), input.dtype)
