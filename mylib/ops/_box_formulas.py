"""The overlaps of boxes in plain torch, for the operators' definitions. csrc/common/ has the same for the kernels.

A formula takes two tensors of boxes that broadcast, and gives a value for each pair of rows.
"""

import math
from typing import Literal

import torch
from torch import Tensor, maximum, minimum, relu, where

from mylib.ops._definition import compute_dtype

Penalty = Literal["hull", "distance", "aspect"]

# torchvision's CIoU loss gives its `eps` to the aspect's weight alone, and uses this one for the rest.
_COMPLETE_LOSS_EPS = 1e-7
_FARTHEST_SEPARATION = 40.0


def lined_up(boxes1: Tensor, boxes2: Tensor, paired: bool, *, widest: bool = False) -> tuple[Tensor, Tensor]:
    """The boxes in the dtype that they are computed in and, unless `paired`, set out for each to meet each."""
    integers = not boxes1.is_floating_point() and not boxes2.is_floating_point()
    dtype = torch.float64 if (widest or integers) and not boxes1.is_mps else compute_dtype(boxes1, boxes2)
    first, second = boxes1.to(dtype), boxes2.to(dtype)
    return (first, second) if paired else (first.unsqueeze(-2), second.unsqueeze(-3))


def ratio(dividend: Tensor, divisor: Tensor) -> Tensor:
    """0 where the divisor is, with a gradient of 0."""
    return where(divisor == 0, 0.0, dividend / where(divisor == 0, 1.0, divisor))


def _root(square: Tensor) -> Tensor:
    return where(square == 0, 0.0, where(square == 0, 1.0, square).sqrt())


def _corners_and_area(boxes: Tensor, fmt: str) -> tuple[Tensor, Tensor, Tensor]:
    start, rest = boxes[..., :2], boxes[..., 2:]
    if fmt == "xyxy":
        return start, rest, _product(rest - start)
    low, high = (start, start + rest) if fmt == "xywh" else (start - rest / 2, start + rest / 2)
    unknown = where(low.isnan() | high.isnan(), low + high, 0.0)  # a NaN shows even beside a side of 0
    return low, high, _product(rest) + unknown[..., 0] + unknown[..., 1]


def _product(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _squared_length(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 0] + sides[..., 1] * sides[..., 1]


def areas(first: Tensor, second: Tensor, fmt: str = "xyxy") -> tuple[Tensor, Tensor, Tensor]:
    """Of the intersection, the first box and the second."""
    (low1, high1, area1), (low2, high2, area2) = _corners_and_area(first, fmt), _corners_and_area(second, fmt)
    return _product(relu(minimum(high1, high2) - maximum(low1, low2))), area1, area2


def iou(first: Tensor, second: Tensor, fmt: str = "xyxy", mode: str = "iou") -> Tensor:
    shared, area1, area2 = areas(first, second, fmt)
    if mode == "iou":
        return ratio(shared, area1 + area2 - shared)
    return ratio(shared, area1 + where(area2.isnan(), area2, 0.0) if mode == "iof" else minimum(area1, area2))


def _aspect_angle(boxes: Tensor) -> Tensor:
    """atan(width / height), written so that it has a slope at a height of 0."""
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    wide = width.abs() > height.abs()
    angle = ratio(where(wide, height, width), where(wide, width, height)).atan()
    return where(wide, where((width < 0) ^ (height < 0), -math.pi / 2 - angle, math.pi / 2 - angle), angle)


def penalised_iou(first: Tensor, second: Tensor, penalty: Penalty, eps: float, *, for_loss: bool = False) -> Tensor:
    """GIoU, DIoU or CIoU. As in torchvision, only the losses add `eps` to areas."""
    distance_eps = _COMPLETE_LOSS_EPS if for_loss and penalty == "aspect" else eps
    area_eps = distance_eps if for_loss else 0.0
    shared, area1, area2 = areas(first, second)
    union = area1 + area2 - shared
    overlap = ratio(shared, union + area_eps)
    hull = maximum(first[..., 2:], second[..., 2:]) - minimum(first[..., :2], second[..., :2])
    hull = hull if for_loss else relu(hull)
    if penalty == "hull":
        return overlap - ratio(_product(hull) - union, _product(hull) + area_eps)
    offset = (first[..., :2] + first[..., 2:]) / 2 - (second[..., :2] + second[..., 2:]) / 2
    near = overlap - ratio(_squared_length(offset), _squared_length(hull) + distance_eps)
    if penalty == "distance":
        return near
    mismatch = 4 / math.pi**2 * (_aspect_angle(first) - _aspect_angle(second)).square()
    return near - ratio(mismatch, 1 - overlap + mismatch + eps).detach() * mismatch


def straightened(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Width, height, cosine and sine, with the angle brought within 45 degrees of 0. Multiples of 90 are exact."""
    width, height, degrees = boxes[..., 2], boxes[..., 3], boxes[..., 4]
    quarters = (degrees.detach() / 90 + 0.5).floor()
    radians, even = (degrees - 90 * quarters) * (math.pi / 180), quarters == 2 * (quarters / 2).floor()
    return where(even, width, height), where(even, height, width), radians.cos(), radians.sin()


def probiou(first: Tensor, second: Tensor, eps: float = 0.0, variance_floor: float = 0.0) -> Tensor:
    """exp(-B) is exp(-separation) / stretch. Both are built from squares, so that nothing cancels for equal boxes."""
    (width1, height1, cos1, sin1), (width2, height2, cos2, sin2) = straightened(first), straightened(second)
    along1, across1, along2, across2 = (
        _root(side * side / 12 + variance_floor) for side in (width1, height1, width2, height2)
    )
    size1, size2 = along1 * across1, along2 * across2
    least = 4 * size1 * size2
    excess = (
        (size1 - size2).square()
        + ((cos1 * cos2 + sin1 * sin2) * (along1 * across2 - across1 * along2)).square()
        + ((cos1 * sin2 - sin1 * cos2) * (along1 * along2 - across1 * across2)).square()
    )
    flat = least + eps == 0
    determinant, divisor = where(flat, 1.0, least + excess), where(flat, 1.0, least + eps)
    dx, dy = second[..., 0] - first[..., 0], second[..., 1] - first[..., 1]

    def spread(along: Tensor, across: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return (across * (dx * cos - dy * sin)).square() + (along * (dx * sin + dy * cos)).square()

    separation = (spread(along1, across1, cos1, sin1) + spread(along2, across2, cos2, sin2)) / (4 * (determinant + eps))
    stretch, decay = (determinant / divisor + eps).sqrt(), (-separation.clamp(max=_FARTHEST_SEPARATION)).expm1()
    affinity, stretch_less_one = (decay + 1) / stretch, ((excess - eps) / divisor + eps) / (stretch + 1)
    gap = where(affinity < 0.5, 1 - affinity, (stretch_less_one - decay) / stretch)
    return where(flat, 0.0, 1 - _root(gap.clamp(min=eps) + eps))


def _fraction_between(value: Tensor, start: Tensor, end: Tensor, if_equal: float) -> Tensor:
    fraction = where(start == end, if_equal, ratio(value - start, end - start))
    return where(fraction < 0, 0.0, where(fraction > 1, 1.0, fraction))


def _area_within(xs: Tensor, ys: Tensor, reach_x: Tensor, reach_y: Tensor) -> Tensor:
    """Of the polygons with corners [..., 4], clamped to an upright box at the origin: the integral of x dy."""
    next_xs, next_ys = (torch.cat([corners[..., 1:], corners[..., :1]], -1) for corners in (xs, ys))
    y_in, y_out = (minimum(maximum(y, -reach_y), reach_y) for y in (ys, next_ys))
    x_in = xs + (next_xs - xs) * _fraction_between(y_in, ys, next_ys, 0.0)
    x_out = xs + (next_xs - xs) * _fraction_between(y_out, ys, next_ys, 1.0)
    first, last = (minimum(maximum(x, -reach_x), reach_x) for x in (x_in, x_out))
    weight = (_fraction_between(first, x_in, x_out, 0.0) + _fraction_between(last, x_in, x_out, 1.0)) / 2
    return ((last + (first - last) * weight) * (y_out - y_in)).sum(-1)


def rotated_iou(first: Tensor, second: Tensor) -> Tensor:
    """The exact IoU, found in the frame of the first box. It is NaN for a box that is not finite."""
    (width1, height1, cos1, sin1), (width2, height2, cos2, sin2) = straightened(first), straightened(second)
    area1, area2 = relu(width1) * relu(height1), relu(width2) * relu(height2)
    dx, dy = second[..., 0] - first[..., 0], second[..., 1] - first[..., 1]
    x, y = dx * cos1 - dy * sin1, dx * sin1 + dy * cos1
    cos, sin = cos1 * cos2 + sin1 * sin2, cos1 * sin2 - sin1 * cos2
    ux, uy, vx, vy = width2 / 2 * cos, -width2 / 2 * sin, height2 / 2 * sin, height2 / 2 * cos
    xs = torch.stack([x - ux - vx, x + ux - vx, x + ux + vx, x - ux + vx], -1)
    ys = torch.stack([y - uy - vy, y + uy - vy, y + uy + vy, y - uy + vy], -1)
    shared = _area_within(xs, ys, width1.unsqueeze(-1) / 2, height1.unsqueeze(-1) / 2)
    smaller = minimum(area1, area2)
    shared = minimum(smaller, maximum(shared, torch.zeros_like(shared)))

    def reaches(offset: Tensor, side: Tensor, other_along: Tensor, other_across: Tensor) -> Tensor:
        return offset.abs() < side / 2 + other_along / 2 * cos.abs() + other_across / 2 * sin.abs()

    meet = reaches(x, width1, width2, height2) & reaches(y, height1, height2, width2) & (smaller > 0)
    meet = (
        meet
        & reaches(x * cos - y * sin, width2, width1, height1)
        & reaches(x * sin + y * cos, height2, height1, width1)
    )
    zero_if_finite = (first.sum(-1) + second.sum(-1)).detach() * 0
    return where(meet, ratio(shared, maximum(area1, area2) + (smaller - shared)), 0.0) + zero_if_finite
