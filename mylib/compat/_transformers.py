"""The switch for the deformable attention of Hugging Face transformers models. It imports nothing of that library."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from mylib import ops
from mylib.compat._patches import Patch, Undo, Unreachable, replace_function, require_parameters
from mylib.compat._routing import ROUTER, is_recorded

# Most families have the sampling in a module of this name; Mask2Former and OneFormer have it in a function.
_MODULE, _FUNCTION = "MultiScaleDeformableAttention", "multi_scale_deformable_attention"
_MODULE_PARAMETERS = (
    "value value_spatial_shapes value_spatial_shapes_list level_start_index sampling_locations attention_weights "
    "im2col_step"
)
_FUNCTION_PARAMETERS = "value value_spatial_shapes sampling_locations attention_weights"


def patches(model: nn.Module, notes: list[str]) -> Iterator[Patch]:
    sources = set()
    attention = [m for m in model.modules() if re.search("deformable.*attention", type(m).__name__, re.IGNORECASE)]
    for module in attention:
        kind, source = type(module).__name__, sys.modules.get(type(module).__module__)
        if kind == _MODULE:
            yield Patch(f"{_MODULE} in {type(model).__name__}", module, functools.partial(_replace_forward, module))
        elif any(type(child).__name__ == _MODULE for child in module.modules()):
            continue
        elif source is None or not hasattr(source, _FUNCTION):
            notes.append(f"{kind}: it samples in a way of its own")
        elif source not in sources:
            sources.add(source)
            install = functools.partial(replace_function, source, _FUNCTION, _FUNCTION_PARAMETERS, _attend)
            yield Patch(f"{source.__name__}.{_FUNCTION}", source, install)
    if not attention:
        notes.append(f"{type(model).__name__} has no deformable attention to switch")


def _replace_forward(module: nn.Module) -> Undo:
    existing = vars(module).get("forward")
    if existing is not None and getattr(existing, "func", None) is not _forward:  # a copy of a switched model has ours
        raise Unreachable("another library has replaced its forward")
    require_parameters(type(module).forward, f"self {_MODULE_PARAMETERS}")
    module.forward = functools.partial(_forward, module)  # unlike a closure, it can be copied and pickled
    return lambda: vars(module).pop("forward", None)


def _forward(
    module: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    def original(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
        forward = type(module).forward
        return forward(module, value, value_spatial_shapes, shapes, level_start_index, locations, weights, im2col_step)

    return _attend(original, value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _attend(
    original: Callable[..., Tensor],
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    args = value, value_spatial_shapes, sampling_locations, attention_weights
    if is_recorded() or not ROUTER.takes(value):
        return original(*args)
    return ROUTER.run("deformable attention", ops.ms_deform_attn, original, args)
