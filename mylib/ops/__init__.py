"""The operators, as functions and as modules."""

from mylib import _library  # noqa: F401  (the operators must exist before their rules are registered)
from mylib.ops import _flops  # noqa: F401
from mylib.ops._anchor_losses import anchor_box_loss, anchor_class_loss, anchor_distribution_loss, anchor_mask_loss
from mylib.ops._binary_masks import connected_components, mask_iou, mask_nms, masks_to_boxes
from mylib.ops._box_iou_rotated import box_iou_rotated
from mylib.ops._box_losses import (
    box_iou_rotated_loss,
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
)
from mylib.ops._box_overlaps import box_iou, box_probiou, complete_box_iou, distance_box_iou, generalized_box_iou
from mylib.ops._deform_conv2d import DeformConv2d, deform_conv2d
from mylib.ops._detr import detr_losses, detr_matching_cost
from mylib.ops._dynamic_k_assign import dynamic_k_assign
from mylib.ops._fast_nms import fast_nms
from mylib.ops._focal_loss import sigmoid_focal_loss
from mylib.ops._forwarded import attribute_of_ops
from mylib.ops._fuse_boxes import fuse_boxes
from mylib.ops._linear_assignment import linear_assignment
from mylib.ops._mask_loss import assembled_mask_loss
from mylib.ops._mask_routes import assemble_masks, mask_stability, resize_argmax, resize_masks
from mylib.ops._match_boxes import match_boxes
from mylib.ops._ms_deform_attn import ms_deform_attn
from mylib.ops._multiclass_nms import Detections, multiclass_nms
from mylib.ops._multiscale_roi_align import MultiScaleRoIAlign, multiscale_roi_align
from mylib.ops._new_empty_tensor import new_empty_tensor
from mylib.ops._nms import batched_nms, nms
from mylib.ops._nms_groups import nms_groups
from mylib.ops._nms_rotated import nms_rotated
from mylib.ops._number_forms import accept_number_forms
from mylib.ops._paste_masks import paste_masks
from mylib.ops._point_sample import point_sample
from mylib.ops._polygons import masks_to_polygons
from mylib.ops._ps_roi_align import PSRoIAlign, ps_roi_align
from mylib.ops._ps_roi_pool import PSRoIPool, ps_roi_pool
from mylib.ops._reduce import ReduceMax, ReduceMin, reduce_max, reduce_min
from mylib.ops._rle import decode_rle, encode_rle
from mylib.ops._roi_align import RoIAlign, roi_align
from mylib.ops._roi_align_rotated import RoIAlignRotated, roi_align_rotated
from mylib.ops._roi_pool import RoIPool, roi_pool
from mylib.ops._soft_nms import soft_nms
from mylib.ops._task_aligned_assign import task_aligned_assign

__getattr__ = attribute_of_ops

__all__ = [
    "DeformConv2d",
    "Detections",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "ReduceMax",
    "ReduceMin",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "anchor_box_loss",
    "anchor_class_loss",
    "anchor_distribution_loss",
    "anchor_mask_loss",
    "assemble_masks",
    "assembled_mask_loss",
    "batched_nms",
    "box_iou",
    "box_iou_rotated",
    "box_iou_rotated_loss",
    "box_probiou",
    "complete_box_iou",
    "complete_box_iou_loss",
    "connected_components",
    "decode_rle",
    "deform_conv2d",
    "detr_losses",
    "detr_matching_cost",
    "distance_box_iou",
    "distance_box_iou_loss",
    "dynamic_k_assign",
    "encode_rle",
    "fast_nms",
    "fuse_boxes",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "linear_assignment",
    "mask_iou",
    "mask_nms",
    "mask_stability",
    "masks_to_boxes",
    "masks_to_polygons",
    "match_boxes",
    "ms_deform_attn",
    "multiclass_nms",
    "multiscale_roi_align",
    "new_empty_tensor",
    "nms",
    "nms_groups",
    "nms_rotated",
    "paste_masks",
    "point_sample",
    "ps_roi_align",
    "ps_roi_pool",
    "reduce_max",
    "reduce_min",
    "resize_argmax",
    "resize_masks",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "sigmoid_focal_loss",
    "soft_nms",
    "task_aligned_assign",
]

accept_number_forms(globals())
