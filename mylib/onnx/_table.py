"""How each operator gets into ONNX: as hand-written nodes, as equivalent plain torch code, or not at all."""

from collections.abc import Callable
from typing import Any

import torch

from mylib import _torch
from mylib.onnx import _by_roi_align, _dense, _nms, _roi
from mylib.onnx._portable import portable
from mylib.ops._definition import defined_operators, definition_of

Form = Callable[..., Any]

_NODES: dict[str, Form] = {
    "nms": _nms.nms,
    "batched_nms": _nms.batched_nms,
    "multiclass_nms": _nms.multiclass_nms,
    "roi_align": _roi.roi_align,
    "roi_pool": _roi.roi_pool,
    "multiscale_roi_align": _roi.multiscale_roi_align,
    "deform_conv2d": _dense.deform_conv2d,
    "reduce_min": _dense.reduce_min,
    "reduce_max": _dense.reduce_max,
    "new_empty_tensor": _dense.new_empty_tensor,
}
_IN_TORCH: dict[str, Form] = {
    "ps_roi_align": _by_roi_align.ps_roi_align,
    "ps_roi_pool": _by_roi_align.ps_roi_pool,
    "roi_align_rotated": _by_roi_align.roi_align_rotated,
}
# Their definitions clip polygons in float64, which few runtimes have, and hold many values for each pair of boxes.
_EXACT_ROTATED = ("box_iou_rotated", "box_iou_rotated_loss")


def torch_forms() -> dict[Any, Form]:
    """The operators that the exporters replace by torch code, which is their definition if they have one."""
    defined = {name: definition_of(name) for name in defined_operators() if name not in (*_NODES, *_EXACT_ROTATED)}
    return {_operator(name): portable(form) for name, form in (defined | _IN_TORCH).items()}


def node_forms() -> dict[Any, Form]:
    """All other operators. One without a form raises an error that names it."""
    names = [name.removeprefix("mylib::") for name in _torch.all_operator_names() if name.startswith("mylib::")]
    in_torch = torch_forms()
    return {
        _operator(name): _NODES.get(name) or refusal(f"mylib's {name.lstrip('_')} has no ONNX form")
        for name in names
        if _operator(name) not in in_torch
    }


def refusal(reason: str) -> Form:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(reason)

    return refuse


def _operator(name: str) -> Any:
    return getattr(torch.ops.mylib, name).default
