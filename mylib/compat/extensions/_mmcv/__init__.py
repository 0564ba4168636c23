"""`mmcv._ext`. Its functions write their results into tensors that mmcv's Python code has made."""

from collections.abc import Callable
from typing import Any, NoReturn

from mylib._library import build_info
from mylib.compat.extensions._mmcv.attention import ms_deform_attn_backward, ms_deform_attn_forward
from mylib.compat.extensions._mmcv.carafe import (
    carafe_backward,
    carafe_forward,
    carafe_naive_backward,
    carafe_naive_forward,
)
from mylib.compat.extensions._mmcv.deform import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from mylib.compat.extensions._mmcv.deform_roi_pool import deform_roi_pool_backward, deform_roi_pool_forward
from mylib.compat.extensions._mmcv.focal_loss import (
    sigmoid_focal_loss_backward,
    sigmoid_focal_loss_forward,
    softmax_focal_loss_backward,
    softmax_focal_loss_forward,
)
from mylib.compat.extensions._mmcv.masked_conv import masked_col2im_forward, masked_im2col_forward
from mylib.compat.extensions._mmcv.overlaps import (
    bbox_overlaps,
    box_iou_rotated,
    diff_iou_rotated_sort_vertices_forward,
)
from mylib.compat.extensions._mmcv.roi import (
    roi_align_backward,
    roi_align_forward,
    roi_align_rotated_backward,
    roi_align_rotated_forward,
)
from mylib.compat.extensions._mmcv.roi_pool import roi_pool_backward, roi_pool_forward
from mylib.compat.extensions._mmcv.suppression import nms, nms_match, nms_rotated, softnms

__all__ = [
    "__getattr__",
    "bbox_overlaps",
    "box_iou_rotated",
    "carafe_backward",
    "carafe_forward",
    "carafe_naive_backward",
    "carafe_naive_forward",
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "diff_iou_rotated_sort_vertices_forward",
    "get_compiler_version",
    "get_compiling_cuda_version",
    "masked_col2im_forward",
    "masked_im2col_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "nms_match",
    "nms_rotated",
    "roi_align_backward",
    "roi_align_forward",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
    "roi_pool_backward",
    "roi_pool_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softmax_focal_loss_backward",
    "softmax_focal_loss_forward",
    "softnms",
]


def get_compiler_version() -> str:
    return "none: mylib provides it"


def get_compiling_cuda_version() -> str:
    return build_info["cuda"] or "not available"


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """mmcv asserts on import that each of its functions exists, so the others fail only when they are called."""
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"mylib provides mmcv._ext, but has no {name}. It needs a compiled mmcv.")

    return missing
