import math

import torch
from torch import Tensor

from mylib import ops
from records import BadInput, Draw, Record


def plain_deform_conv2d(input, offset, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), mask=None):
    """Gathers the four corners of every tap into the whole column matrix."""
    images, channels, height, width = input.shape
    filters, group_channels, rows, columns = weight.shape
    out_height, out_width = offset.shape[2:]
    offset_groups, groups = offset.shape[1] // (2 * rows * columns), channels // group_channels
    samples = rows * columns * out_height * out_width
    offset = offset.to(torch.promote_types(offset.dtype, input.dtype))
    offset = offset.reshape(images, offset_groups, rows, columns, 2, out_height, out_width)

    def positions(axis: int, taps: Tensor, pixels: Tensor) -> Tensor:
        grid = taps * dilation[axis] + pixels * stride[axis] - padding[axis]
        return (grid + offset[:, :, :, :, axis]).reshape(images, offset_groups, 1, samples)

    y = positions(0, torch.arange(rows).view(-1, 1, 1, 1), torch.arange(out_height).view(-1, 1))
    x = positions(1, torch.arange(columns).view(-1, 1, 1), torch.arange(out_width))
    # Not a plain clamp, whose gradient would drop a NaN weight: that meets every sample, off the map too.
    y, x = ((p.detach().clamp(-2, n) + (p - p.detach()).nan_to_num(0)).double() for p, n in ((y, height), (x, width)))
    top, left = y.detach().floor(), x.detach().floor()
    maps = input.double().reshape(images, offset_groups, channels // offset_groups, height * width)
    values = 0
    for row, row_share in ((top, 1 - (y - top)), (top + 1, y - top)):
        for column, column_share in ((left, 1 - (x - left)), (left + 1, x - left)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = torch.where(inside, row * width + column, 0).long().expand(-1, -1, maps.shape[2], -1)
            corner = torch.where(inside, maps.gather(3, index), 0)
            # At -1 a position has a slope but no value, whatever the pixel holds.
            corner = torch.where(((y == -1) | (x == -1)) & ~corner.isfinite(), 0, corner)
            values = values + row_share * column_share * corner
    if mask is not None:
        values = values * mask.reshape(images, offset_groups, 1, samples)

    depth = group_channels * rows * columns
    matrix = weight.double().reshape(groups, filters // groups, depth)
    output = matrix @ values.reshape(images, groups, depth, out_height * out_width)
    output = output.reshape(images, filters, out_height, out_width)
    return output if bias is None else output + bias.view(-1, 1, 1)


def sample(draw: Draw) -> dict:
    tiny = draw.size == "tiny"
    images = draw.count_up_to(2, 3, 3)
    groups, offset_groups = draw.choice((1, 1), (1, 1), (2, 1), (1, 2), (2, 2), *([] if tiny else [(3, 2), (2, 3)]))
    unit = math.lcm(groups, offset_groups)
    channels = unit * draw.extent(2, 40 // unit, 96 // unit)
    depthwise = not tiny and draw.integer(0, 5) == 0
    groups = channels if depthwise else groups
    filters = groups * (draw.integer(1, 2) if depthwise else draw.extent(2, 19, 32))

    kernel = [draw.extent(2, 3, 3), draw.extent(1, 3, 3)]
    output = [draw.extent(1, 7, 28), draw.extent(2, 9, 28)]
    stride, dilation = ([draw.choice(1, 1, 2), draw.choice(1, 1, 2 if tiny else 3)] for _ in range(2))
    spans = [(o - 1) * s + (k - 1) * d + 1 for o, s, k, d in zip(output, stride, kernel, dilation, strict=True)]
    padding = [draw.integer(0, min(2, (span - 1) // 2)) for span in spans]
    extent = [span - 2 * p + draw.integer(0, s - 1) for span, p, s in zip(spans, padding, stride, strict=True)]

    taps = offset_groups * kernel[0] * kernel[1]
    # Fractions stay clear of whole pixels, where the derivative jumps, in every dtype.
    whole = (draw.normal(images, 2 * taps, *output) * (0.5 if tiny else 1.5)).floor()
    return {
        "input": draw.normal(images, channels, *extent),
        "offset": whole + draw.uniform(0.1, 0.9, *whole.shape),
        "weight": draw.normal(filters, channels // groups, *kernel) / math.sqrt(channels // groups * math.prod(kernel)),
        "bias": draw.choice(draw.normal(filters), None),
        "stride": tuple(stride),
        "padding": tuple(padding),
        "dilation": tuple(dilation),
        "mask": draw.choice(draw.uniform(0, 1, images, taps, *output), None),
    }


def module(a: dict) -> tuple[ops.DeformConv2d, tuple]:
    channels, (filters, group_channels, *kernel) = a["input"].shape[1], a["weight"].shape
    options = a["stride"], a["padding"], a["dilation"], channels // group_channels, a["bias"] is not None
    layer = ops.DeformConv2d(channels, filters, kernel, *options, device=a["input"].device, dtype=a["input"].dtype)
    layer.load_state_dict({name: a[name] for name in ("weight", "bias") if a[name] is not None})
    return layer, (a["input"], a["offset"], a["mask"])


def torchvision_deform_conv2d(**arguments) -> Tensor:
    import torchvision

    return torchvision.ops.deform_conv2d(**arguments)


def rounding_before_a_wider_bias(a: dict) -> float:
    """As in torchvision, such a bias is added to a result that has the input's dtype."""
    dtype = a["input"].dtype
    widens = a["bias"] is not None and torch.promote_types(dtype, a["bias"].dtype) != dtype
    return torch.finfo(dtype).eps if widens else 0.0


def zeros(**shapes):
    """A valid call, with zeros of other shapes for some of its tensors."""
    shapes = {"input": (2, 6, 5, 5), "offset": (2, 18, 3, 3), "weight": (4, 6, 3, 3)} | shapes
    options = {"bias": None, "mask": None, "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}
    return lambda a: options | {name: a["input"].new_zeros(shape) for name, shape in shapes.items()}


BAD_INPUTS = (
    BadInput("no batch", zeros(input=(6, 5, 5)), r"input must have shape \[N, C, H, W\], got \[6, 5, 5\]"),
    BadInput("flat offset", zeros(offset=(2, 162)), "offset must have shape"),
    BadInput("flat weight", zeros(weight=(4, 54)), "weight must have shape"),
    BadInput("no rows", zeros(input=(2, 6, 0, 5)), "input must have at least one channel, row and column"),
    BadInput("no channels", zeros(input=(2, 0, 5, 5)), "input must have at least one channel"),
    BadInput("no taps", zeros(weight=(4, 6, 0, 3)), "weight must have at least one"),
    BadInput("too many taps", zeros(weight=(1, 1, 257, 256)), "weight must have at most 65536 taps"),
    BadInput("uneven groups", zeros(weight=(4, 4, 3, 3)), r"weight.shape\[1\] must divide input's 6 channels, got 4"),
    BadInput("uneven filters", zeros(weight=(4, 2, 3, 3)), "must be a multiple of the 3 groups, got 4"),
    BadInput("few offsets", zeros(offset=(2, 9, 3, 3)), r"positive multiple of 2 \* kH \* kW = 18, got 9"),
    BadInput("no offsets", zeros(offset=(2, 0, 3, 3)), "positive multiple"),
    BadInput(
        "uneven offset groups", zeros(offset=(2, 72, 3, 3)), "offset groups must divide input's 6 channels, got 4"
    ),
    BadInput(
        "offset size", zeros(offset=(2, 18, 5, 5)), r"offset must have shape \[2, 18, 3, 3\], got \[2, 18, 5, 5\]"
    ),
    BadInput("offset batch", zeros(offset=(1, 18, 3, 3)), "offset must have shape"),
    BadInput("mask channels", zeros(mask=(2, 18, 3, 3)), r"mask must have shape \[2, 9, 3, 3\]"),
    BadInput("bias length", zeros(bias=(5,)), r"bias must have shape \[4\], got \[5\]"),
    BadInput("small map", zeros(input=(2, 6, 5, 2)), "width with padding must be at least the dilated kernel's, 3"),
    BadInput("zero stride", {"stride": (1, 0)}, r"stride must be from 1 to 16777216, got \[1, 0\]"),
    BadInput("negative padding", {"padding": (-1, 0)}, "padding must be from 0"),
    BadInput("zero dilation", {"dilation": (0, 1)}, "dilation must be from 1"),
    BadInput("huge dilation", {"dilation": (2**62, 1)}, "dilation must be from 1"),
    BadInput("huge padding", {"padding": (2**23, 0)}, "height with padding must be at most 16777216"),
    BadInput("three strides", {"stride": (1, 1, 1)}, "stride must be one number or two"),
    BadInput("integer input", lambda a: {"input": a["input"].long()}, "input must be float64"),
    BadInput("integer offset", lambda a: {"offset": a["offset"].long()}, "offset must be float64"),
    BadInput("weight dtype", lambda a: {"weight": a["weight"].double()}, "weight must have input's dtype, Float"),
    BadInput("complex bias", lambda a: {"bias": a["weight"][:, 0, 0, 0].cfloat()}, "bias must have input's dtype"),
)

RECORDS = [
    Record(
        name="deform_conv2d",
        schemas=(
            "mylib::deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, "
            "SymInt[2] stride=[1, 1], SymInt[2] padding=[0, 0], SymInt[2] dilation=[1, 1], Tensor? mask=None) "
            "-> Tensor",
            "mylib::_deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight, SymInt[2] stride, "
            "SymInt[2] padding, SymInt[2] dilation, Tensor? mask, int wanted) "
            "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        ),
        sample=sample,
        reference=plain_deform_conv2d,
        data=("input", "weight", "bias"),
        coordinates=("offset", "mask"),
        differentiable=("input", "offset", "weight", "bias", "mask"),
        bad_inputs=BAD_INPUTS,
        torchvision=torchvision_deform_conv2d,
        module=module,
        autocast=("input", "weight", "bias"),
        tolerance=rounding_before_a_wider_bias,
    )
]
