"""The switch for torchvision: its kernels in the dispatcher, and the two functions that it has in Python."""

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat._kernels import KERNELS, are_moderate
from mylib.compat._patches import Patch, Undo, Unreachable, replace_function
from mylib.compat._routing import ROUTER, is_recorded


def patches(devices: Sequence[str], notes: list[str]) -> Iterator[Patch]:
    try:
        # First, since a kernel that torchvision registered later would take the place of mylib's.
        importlib.import_module("torchvision.ops")
    except (ImportError, RuntimeError, OSError) as error:
        notes.append(f"torchvision: it cannot be imported ({error})")
        return
    for device in devices:
        for name in KERNELS:
            label = f"torchvision::{name} on {device}"
            yield Patch(label, label, functools.partial(_override_kernel, name, device.upper()))
    yield Patch("torchvision.ops.batched_nms", "batched_nms", _replace_batched_nms)
    yield Patch("torchvision.ops.MultiScaleRoIAlign", "pooler", _replace_pooler)
    notes.append(
        "the Python part of batched_nms and MultiScaleRoIAlign in scripted, traced or exported code "
        "(the nms and roi_align that they call are switched)"
    )


def _override_kernel(name: str, key: str) -> Undo:
    kernel, qualified = KERNELS[name], f"torchvision::{name}"
    if not hasattr(torch.ops.torchvision, name) or not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key):
        raise Unreachable("this torchvision lacks it")
    operator = getattr(torch.ops.torchvision, name).default
    if "".join(str(argument.type)[0] for argument in operator._schema.arguments) != kernel.arguments:
        raise Unreachable(f"this torchvision has another schema, {operator._schema}")
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    original = functools.partial(torch.library.get_kernel(operator, key).call_boxed, keys)

    def switched(*args: Any) -> Any:
        if not ROUTER.takes(args[0]):
            return original(*args)
        # Autograd has had its turn. Not every torchvision operator has a rule that says so.
        with torch._C._AutoDispatchBelowAutograd():
            return ROUTER.run(qualified, kernel.run, original, args, kernel.is_safe)

    library = torch.library.Library("torchvision", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        library.impl(name, switched, key, allow_override=True)
    return library._destroy


def _replace_batched_nms() -> Undo:
    # Callers have bound batched_nms itself; it looks these two up on every call.
    module, names = importlib.import_module("torchvision.ops.boxes"), ("vanilla", "coordinate_trick")
    undos: list[Undo] = []

    def undo() -> None:
        for step in undos:
            step()

    try:
        for name in names:
            undos.append(
                replace_function(module, f"_batched_nms_{name}", "boxes scores idxs iou_threshold", _batched_nms)
            )
    except Unreachable:
        undo()
        raise
    return undo


def _batched_nms(
    original: Callable[..., Tensor], boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Tensor:
    args = boxes, scores, idxs, iou_threshold
    if not isinstance(boxes, Tensor) or is_recorded() or not ROUTER.takes(boxes) or boxes.dim() != 2:
        return original(*args)
    if idxs.device != boxes.device or idxs.shape != scores.shape:  # torchvision moves and broadcasts them
        return original(*args)
    return ROUTER.run("torchvision.ops.batched_nms", ops.batched_nms, original, args)


def _replace_pooler() -> Undo:
    module = importlib.import_module("torchvision.ops.poolers")
    if not hasattr(module, "LevelMapper"):
        raise Unreachable("this version lacks LevelMapper")
    parameters = "x_filtered boxes output_size sampling_ratio scales mapper"
    return replace_function(module, "_multiscale_roi_align", parameters, functools.partial(_pool, module.LevelMapper))


def _pool(
    usual_mapper: type,
    original: Callable[..., Tensor],
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: Sequence[int],
    sampling_ratio: int,
    scales: list[float] | None,
    mapper: Any,
) -> Tensor:
    args = x_filtered, boxes, output_size, sampling_ratio, scales, mapper
    if is_recorded() or type(mapper) is not usual_mapper or not _is_plain_pyramid(x_filtered, scales, mapper):
        return original(*args)
    return ROUTER.run("torchvision.ops.MultiScaleRoIAlign", _fused_pool, original, args, _boxes_are_moderate)


def _is_plain_pyramid(features: list[Tensor], scales: list[float] | None, mapper: Any) -> bool:
    """Whether mylib's level rule is the mapper's. If not, torchvision's loop over the levels calls roi_align."""
    return (
        scales is not None
        and len(features) == len(scales) > 1
        and all(ROUTER.takes(feature) and feature.dtype == features[0].dtype for feature in features)
        and (mapper.k_min, mapper.k_max, mapper.eps) == (-math.log2(scales[0]), -math.log2(scales[-1]), 1e-6)
        and mapper.k_min <= mapper.k_max
        and isinstance(mapper.lvl0, int)
    )


def _fused_pool(features: list[Tensor], boxes: list[Tensor], size: Any, ratio: int, scales: Any, mapper: Any) -> Tensor:
    return ops.multiscale_roi_align(
        features, boxes, size, scales, ratio, canonical_scale=float(mapper.s0), canonical_level=mapper.lvl0
    )


def _boxes_are_moderate(
    features: list[Tensor], boxes: list[Tensor], size: Any, ratio: int, scales: Any, _: Any
) -> bool:
    return all(are_moderate(image_boxes, max(scales)) for image_boxes in boxes)
