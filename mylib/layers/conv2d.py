"""The convolution layer."""

import torch

from ._convolution import IntOrPair, filter_shapes, window
from ._helper import Activation, Attr, Attrs, Inputs, LayerHelper
from ._variable import Variable


def conv2d(
    input: Inputs,
    out_channels: int,
    kernel_size: IntOrPair,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    param_attr: Attrs = None,
    bias_attr: Attr | bool = None,
    act: Activation = None,
    name: str | None = None,
) -> Variable:
    """A convolution of ``[N, C, H, W]`` inputs, as ``torch.nn.Conv2d``.

    Several inputs get a weight each and are summed. ``LayerHelper`` describes the keyword-only arguments.
    """
    with LayerHelper("conv2d", input, name=name, param_attr=param_attr, bias_attr=bias_attr, act=act) as helper:
        weights = helper.weights(filter_shapes(helper, out_channels, kernel_size, groups))
        stride, border, dilation = window(stride, 0 if isinstance(padding, str) else padding, dilation)
        padding = padding if isinstance(padding, str) else border  # "same" or "valid"
        terms = [
            helper.call(torch.conv2d, x, weight, bias, stride, padding, dilation, groups)
            for x, weight, bias in zip(helper.inputs, weights, helper.biases(out_channels), strict=True)
        ]
        return helper.finish(helper.sum(terms), feature_dim=1)
