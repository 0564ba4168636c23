"""The deformable convolution layer, with the branch that predicts its offsets."""

from torch import nn

from .. import ops
from ._convolution import IntOrPair, filter_shapes, window
from ._helper import Activation, Attr, Attrs, Inputs, LayerHelper, ParamAttr, check_int
from ._variable import Variable
from .conv2d import conv2d


def deform_conv2d(
    input: Inputs,
    out_channels: int,
    kernel_size: IntOrPair,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    offset_groups: int = 1,
    modulated: bool = False,
    param_attr: Attrs = None,
    bias_attr: Attr | bool = None,
    act: Activation = None,
    name: str | None = None,
) -> Variable:
    """A deformable convolution that starts out equal to ``conv2d``, and takes its arguments.

    A convolution ``<name>.offset`` of all inputs, whose parameters start at zero, predicts ``offset_groups`` sets of
    offsets. With ``modulated``, a second one, ``<name>.mask``, scales each sample by twice its sigmoid.
    """
    with LayerHelper("deform_conv2d", input, name=name, param_attr=param_attr, bias_attr=bias_attr, act=act) as helper:
        shapes = filter_shapes(helper, out_channels, kernel_size, groups)
        weights, biases = helper.weights(shapes), helper.biases(out_channels)
        taps = check_int("offset_groups", offset_groups) * shapes[0][2] * shapes[0][3]
        geometry = window(stride, padding, dilation)

        def branch(suffix: str, channels: int) -> Variable:
            zeros = ParamAttr(initializer=nn.init.zeros_)
            return conv2d(
                input,
                channels,
                kernel_size,
                stride,
                padding,
                dilation,
                param_attr=zeros,
                name=f"{helper.name}.{suffix}",
            )

        offset = branch("offset", 2 * taps)
        mask = 2 * branch("mask", taps).sigmoid() if modulated else None
        terms = [
            helper.call(ops.deform_conv2d, x, offset, weight, bias, *geometry, mask)
            for x, weight, bias in zip(helper.inputs, weights, biases, strict=True)
        ]
        return helper.finish(helper.sum(terms), feature_dim=1)
