"""mmcv's box overlaps, and its conventions for boxes."""

import math

import torch
from torch import Tensor

from mylib import ops

_MODES = ("iou", "iof")
_MOST_VERTICES = 8  # of the overlap of two rectangles
_CORNERS = 8  # mmcv lists the boxes' corners first, and then the crossings of their sides


def with_last_pixel(boxes: Tensor, offset: int) -> Tensor:
    """With `offset=1` mmcv counts the pixels at x2 and y2 as part of a box."""
    return boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes


def from_clockwise_radians(boxes: Tensor) -> Tensor:
    """mmcv reads a row's first five numbers, and to it a box with two negative sides is the one with positive sides."""
    centres, sides, angles = boxes[:, :2], boxes[:, 2:4], boxes[:, 4:5]
    sides = torch.where((sides < 0).all(1, keepdim=True), -sides, sides)
    return in_degrees(torch.cat([centres, sides, angles], 1), clockwise=True)


def in_degrees(boxes: Tensor, clockwise: bool) -> Tensor:
    """Rows that end with an angle in radians, as rows that end with mylib's counter-clockwise degrees."""
    boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
    return torch.cat([boxes[:, :-1], boxes[:, -1:] * math.degrees(-1 if clockwise else 1)], 1)


def _check_floating(name: str, ious: Tensor) -> None:
    """mmcv makes the result in the dtype of the first boxes."""
    if ious.numel() and not ious.is_floating_point():
        raise TypeError(f"{name}: bboxes1 must be floating, got {ious.dtype}")


@torch.no_grad()
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    _check_floating("box_iou_rotated", ious)
    if ious.numel():  # an empty set of boxes may have any shape
        first, second = from_clockwise_radians(boxes1), from_clockwise_radians(boxes2)
        ious.copy_(ops.box_iou_rotated(first, second, paired=aligned, mode=_MODES[mode_flag]).view_as(ious))


def bbox_overlaps(bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int) -> None:
    _check_floating("bbox_overlaps", ious)
    first, second = with_last_pixel(bboxes1, offset), with_last_pixel(bboxes2, offset)
    ious.copy_(ops.box_iou(first, second, paired=aligned, mode=_MODES[mode]))


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """For [B, N, 24, 2] points around the origin, 9 indices that go once around the valid ones and back to the first.

    What is left over points at a crossing that does not exist, which mmcv has set to (0, 0).
    """
    count = num_valid.unsqueeze(-1).long()
    angles = torch.atan2(vertices[..., 1], vertices[..., 0]).remainder(math.tau)
    around = angles.masked_fill(~mask, math.inf).argsort(dim=-1, stable=True)
    # Where sides coincide there are more points than corners. Those nearest to the one before them are dropped.
    places = torch.arange(mask.shape[-1], device=mask.device)
    points = vertices.take_along_dim(around.unsqueeze(-1), -2)
    before = points.take_along_dim((places - 1).remainder(count.clamp(min=1)).unsqueeze(-1), -2)
    gaps = (points - before).norm(dim=-1).masked_fill(places >= count, -1)
    outline = around.gather(-1, gaps.topk(_MOST_VERTICES).indices.sort().values)

    count, places = count.clamp(max=_MOST_VERTICES), places[: _MOST_VERTICES + 1]
    closed = outline.gather(-1, places.remainder(count.clamp(min=1)))
    nowhere = mask[..., _CORNERS:].int().argmin(-1, keepdim=True) + _CORNERS
    return torch.where((places <= count) & (count >= 3), closed, nowhere).int()
