"""The fully connected layer."""

import math
from typing import Any

from torch.nn import functional as F

from ._helper import Activation, Attr, Attrs, Inputs, LayerHelper, check_int, declared_shape
from ._variable import Variable


def fc(
    input: Inputs,
    size: int,
    *,
    num_flatten_dims: int = 1,
    param_attr: Attrs = None,
    bias_attr: Attr | bool = None,
    act: Activation = None,
    name: str | None = None,
) -> Variable:
    """A fully connected layer with ``size`` outputs.

    The first ``num_flatten_dims`` dimensions of each input are kept, and the rest are flattened into features.
    Several inputs get a weight each, of shape ``[size, features]``, and are summed. ``LayerHelper`` describes the
    other arguments.
    """
    with LayerHelper("fc", input, name=name, param_attr=param_attr, bias_attr=bias_attr, act=act) as helper:
        size, kept = check_int("size", size), check_int("num_flatten_dims", num_flatten_dims, 0)
        weights = helper.weights([(size, _feature_count(x, kept)) for x in helper.inputs])
        terms = [
            F.linear(x.flatten(kept) if x.dim() > kept + 1 else x, weight, bias)
            for x, weight, bias in zip(helper.inputs, weights, helper.biases(size), strict=True)
        ]
        return helper.finish(helper.sum(terms), feature_dim=-1)


def _feature_count(input: Variable, kept: int) -> int:
    features: list[Any] = declared_shape(input)[kept:]
    if not features:
        raise ValueError(f"num_flatten_dims must be less than the input's {input.dim()} dimensions, got {kept}")
    if None in features:
        raise ValueError(f"the flattened dimensions must have fixed sizes, got {features}")
    return math.prod(features)
