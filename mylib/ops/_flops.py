"""What `FlopCounterMode` counts. As for torch's operators, a product's multiply-add is two, and sampling is free."""

import math
from types import ModuleType
from typing import Any

import torch

from mylib._imports import when_imported

# Formulas get the operator's arguments, with shapes in place of tensors.
Shape = torch.Size


def _deform_conv2d(input: Shape, offset: Shape, weight: Shape, *options: Any, **keywords: Any) -> int:
    return 2 * offset[0] * math.prod(offset[2:]) * math.prod(weight)


def _deform_conv2d_backward(grad: Shape, input: Shape, offset: Shape, weight: Shape, *options: Any, **_: Any) -> int:
    """One product gives the weight's gradient, and one the samples', from which input, offset and mask get theirs."""
    of_input, of_offset, of_weight, _of_bias, of_mask = (bool(options[-1] >> bit & 1) for bit in range(5))
    return (of_weight + (of_input or of_offset or of_mask)) * _deform_conv2d(input, offset, weight)


def _ms_deform_attn(value: Shape, shapes: Shape, locations: Shape, weights: Shape, **keywords: Any) -> int:
    return 2 * math.prod(weights) * value[-1]


def _ms_deform_attn_backward(grad: Shape, *arguments: Shape, **keywords: Any) -> int:
    return 2 * _ms_deform_attn(*arguments)


_FORMULAS = {
    "deform_conv2d": _deform_conv2d,
    "_deform_conv2d_backward": _deform_conv2d_backward,
    "ms_deform_attn": _ms_deform_attn,
    "_ms_deform_attn_backward": _ms_deform_attn_backward,
}


def _register(flop_counter: ModuleType) -> None:
    for name, formula in _FORMULAS.items():
        flop_counter.register_flop_formula(getattr(torch.ops.mylib, name))(formula)


when_imported("torch.utils.flop_counter", _register)  # it loads Triton
