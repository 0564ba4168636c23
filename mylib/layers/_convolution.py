"""The argument checks and weights that conv2d and deform_conv2d share."""

from collections.abc import Sequence

from ._helper import LayerHelper, check_int, declared_shape

IntOrPair = int | Sequence[int]


def _pair(argument: str, value: IntOrPair, minimum: int = 1) -> tuple[int, int]:
    values = value if isinstance(value, Sequence) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{argument} must be an int or a pair of ints, got {value!r}")
    return check_int(argument, values[0], minimum), check_int(argument, values[1], minimum)


def window(stride: IntOrPair, padding: IntOrPair, dilation: IntOrPair) -> tuple[tuple[int, int], ...]:
    return _pair("stride", stride), _pair("padding", padding, 0), _pair("dilation", dilation)


def filter_shapes(helper: LayerHelper, out_channels: int, kernel_size: IntOrPair, groups: int) -> list[tuple[int, ...]]:
    """The shape of each input's weight."""
    out_channels, groups = check_int("out_channels", out_channels), check_int("groups", groups)
    shapes: list[tuple[int, ...]] = []
    for shape in map(declared_shape, helper.inputs):
        channels = shape[1] if len(shape) == 4 else None
        if not channels:
            raise ValueError(f"an input must be [N, C, H, W] with a fixed, positive C, got {shape}")
        if channels % groups or out_channels % groups:
            raise ValueError(f"groups must divide {channels} input and {out_channels} output channels, got {groups}")
        shapes.append((out_channels, channels // groups, *_pair("kernel_size", kernel_size)))
    return shapes
