"""RoI pooling on ONNX's RoiAlign and MaxRoiPool."""

import math
from collections.abc import Sequence

from mylib.onnx._nodes import (
    DOUBLE,
    FLOAT,
    INT64,
    Value,
    cast,
    column,
    fixed_pair,
    ints,
    op,
    opset,
    positions_of,
    require_opset,
    scalar,
    size_of,
)

_FIRST_ALIGNED_OPSET = 16


def _columns(boxes: Value, *indices: int) -> Value:
    """OpenVINO must know the number of columns when it loads a file. Gather tells it, whatever came before."""
    return op.Gather(boxes, ints(*indices), axis=1)


def roi_align(
    input: Value,
    boxes: Value,
    output_size: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    if aligned:
        require_opset(_FIRST_ALIGNED_OPSET, "aligned, position-sensitive or rotated RoI pooling")
    mode = "half_pixel" if aligned else "output_half_pixel"
    height, width = fixed_pair("output_size", output_size)
    wide = DOUBLE if input.dtype == DOUBLE else FLOAT  # ONNX has one type for both, and boxes must not be narrowed
    pooled = op.RoiAlign(
        cast(input, wide),
        op.Cast(_columns(boxes, 1, 2, 3, 4), to=wide),
        op.Cast(column(boxes, 0), to=INT64),
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(spatial_scale),
        **({"coordinate_transformation_mode": mode} if opset() >= _FIRST_ALIGNED_OPSET else {}),
    )
    return cast(pooled, input.dtype)


def roi_pool(input: Value, boxes: Value, output_size: Sequence[int], spatial_scale: float = 1.0) -> Value:
    shape = fixed_pair("output_size", output_size)
    pooled = op.MaxRoiPool(
        cast(input, FLOAT),
        _columns(cast(boxes, FLOAT), 0, 1, 2, 3, 4),
        pooled_shape=shape,
        spatial_scale=float(spatial_scale),
    )
    return cast(pooled, input.dtype)


def multiscale_roi_align(
    features: Sequence[Value],
    boxes: Value,
    output_size: Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Value:
    if len(features) == 1:
        return roi_align(features[0], boxes, output_size, scales[0], sampling_ratio, aligned)
    x1, y1, x2, y2 = (op.Cast(column(boxes, index), to=FLOAT) for index in range(1, 5))
    side = op.Sqrt(op.Mul(op.Sub(x2, x1), op.Sub(y2, y1)))
    # The level rule, solved for the side at which each map takes over. With no logarithm, runtimes agree on it.
    lowest, highest = int(-math.log2(scales[0])), int(-math.log2(scales[-1]))
    starts = [canonical_scale * 2 ** (level - canonical_level - 1e-6) for level in range(lowest + 1, highest + 1)]
    bounds = [0.0, *starts, math.inf]

    shape = op.Concat(size_of(boxes, 0), size_of(features[0], 1), ints(*fixed_pair("output_size", output_size)), axis=0)
    result = op.Expand(cast(scalar(0.0), features[0].dtype), shape)
    rows, parts = [], []
    for feature, scale, low, high in zip(features, scales, bounds, bounds[1:], strict=False):
        on_level = op.And(op.Not(op.Less(side, scalar(low))), op.Less(side, scalar(high)))
        rows.append(positions_of(on_level))
        parts.append(roi_align(feature, op.GatherND(boxes, rows[-1]), output_size, scale, sampling_ratio, aligned))
    return op.ScatterND(result, op.Concat(*rows, axis=0), op.Concat(*parts, axis=0))
