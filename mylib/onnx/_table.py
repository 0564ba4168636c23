"""Which function gives the ONNX form of which operator."""

from collections.abc import Callable
from typing import Any

import torch

from mylib import ops
from mylib.onnx import _dense, _nms, _roi
from mylib.ops._definition import defined_operators

FIRST_OPSET = {"mylib::deform_conv2d": 19}

_FORMS: dict[str, Callable[..., Any]] = {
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


def by_definition() -> list[str]:
    """The operators that the exporter replaces by their definitions."""
    return [name for name in defined_operators() if name not in _FORMS]


def build_table() -> dict[Any, Callable[..., Any]]:
    names = [name for name in ops.__all__ if hasattr(torch.ops.mylib, name) and name not in by_definition()]
    missing = "mylib's {} has no ONNX form. These operators have one: " + ", ".join(_FORMS)
    return {getattr(torch.ops.mylib, name).default: _FORMS.get(name) or refusal(missing.format(name)) for name in names}


def refusal(reason: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(reason)

    return refuse
