"""One call of each operator, at a size that a model might use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mylib import ops
from mylib._check import plain
from mylib._check.inputs import Inputs

Cases = dict[str, "Case"]


@dataclass(frozen=True)
class Case:
    arguments: tuple[Any, ...]
    gradients: tuple[int, ...] = ()
    """The positions of the arguments that get a gradient."""
    features: tuple[int, ...] = ()
    """The positions of those that are also tried in 16 bits."""
    plain: Callable[..., Any] | None = None
    """Plain code for the CPU, for an operator that has no definition."""
    in_torch: Callable[..., Any] | None = None
    """torch's own way, which is worth timing on any device."""
    read: Callable[[Any], Any] = lambda result: result
    """Turns mylib's result into what `plain` gives."""
    torchvision_is_right: bool = True
    is_thresholded: bool = False
    """Rounding may flip a few pixels of the result."""


def _suppression(draw: Inputs) -> Cases:
    count, threshold = draw.size(2000, 70), 0.4321
    boxes, turned, scores = draw.boxes(640, count), draw.rotated_boxes(640, count), draw.scores(count)
    return {
        "nms": Case((boxes, scores, threshold), plain=plain.nms),
        "batched_nms": Case((boxes, scores, draw.integers(5, count), threshold), plain=plain.batched_nms),
        "nms_groups": Case((boxes, scores, threshold), plain=plain.nms_groups),
        "fuse_boxes": Case((boxes[:300], scores[:300], threshold)),
        "fast_nms": Case((boxes, scores, threshold)),
        "soft_nms": Case((boxes[:300], scores[:300], threshold, 0.5, 0.1)),
        "nms_rotated": Case((turned, scores, threshold)),
        "multiclass_nms": Case((boxes[None], draw.scores(1, count, 20), threshold, 0.8, 100), gradients=(0, 1)),
    }


def _boxes(draw: Inputs) -> Cases:
    def pair(make: Callable[..., torch.Tensor], count: int) -> Case:
        # No two edges may meet, since the slope of an overlap jumps there.
        return Case((make(640, count), make(640, count) + 1 / 32), gradients=(0, 1))

    matrix, paired = pair(draw.boxes, draw.size(500, 20)), pair(draw.boxes, draw.size(20_000, 50))
    overlaps = ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")
    losses = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")
    shape = draw.size(10_000, 10), 80
    return {
        **dict.fromkeys(overlaps, matrix),
        **dict.fromkeys(losses, paired),
        "box_probiou": pair(draw.rotated_boxes, draw.size(500, 20)),
        "box_iou_rotated": Case(pair(draw.rotated_boxes, draw.size(300, 20)).arguments),
        "box_iou_rotated_loss": pair(draw.rotated_boxes, draw.size(2000, 20)),
        "sigmoid_focal_loss": Case((draw.features(*shape), (draw.integers(80, *shape) == 0).float()), (0,), (0, 1)),
    }


def _anchors(draw: Inputs) -> Cases:
    steps = 640 / draw.size(80, 10) * (torch.arange(draw.size(80, 10)) + 0.5)
    points = torch.cartesian_prod(steps, steps).flip(1)
    reach = draw.uniform(30, 120, 2, len(points), 4)
    predicted = torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2)
    scores, truth, labels = draw.scores(2, len(points), 20), draw.boxes(640, 2, 12), draw.integers(20, 2, 12)
    strides, logits = torch.full([len(points)], float(2 * steps[0])), draw.features(*scores.shape)
    matches = draw.integers(12, 2, len(points)).where(draw.uniform(0, len(points), 2, len(points)) < 50, -1)
    weights, side = draw.uniform(0.1, 1, *matches.shape), draw.size(20, 8)
    prototypes, coefficients = draw.features(2, 16, side, side), draw.features(2, len(points), 16) / 4
    masks, instances = draw.masks(24, side), torch.arange(24).view(2, 12)
    distances = draw.features(2, len(points), 4, 16), points, truth, matches, weights, strides
    return {
        "dynamic_k_assign": Case((scores, predicted, points, strides, truth, labels)),
        "anchor_class_loss": Case((logits, labels, matches, weights), gradients=(0,), features=(0,)),
        "anchor_box_loss": Case((predicted, truth, matches, weights), gradients=(0,)),
        "anchor_distribution_loss": Case(distances, gradients=(0,), features=(0,)),
        "anchor_mask_loss": Case(
            (prototypes, coefficients, truth * (side / 640), matches, masks, instances), (0, 1), (0, 1)
        ),
        "match_boxes": Case((draw.boxes(640, 20), draw.boxes(640, draw.size(50_000, 200)), 0.6543, 0.321, True)),
        "task_aligned_assign": Case((scores, predicted, points, truth, labels, None, 3)),
    }


def _queries(draw: Inputs) -> Cases:
    layers, queries = draw.size(6, 2), draw.size(300, 15)
    logits, boxes = draw.features(layers, 4, queries, draw.size(80, 7)), draw.uniform(0.1, 0.6, layers, 4, queries, 4)
    truth, labels = draw.uniform(0.1, 0.6, 4, 12, 4), draw.integers(7, 4, 12)
    matches = draw.scores(layers, 4, queries).argsort(2)[..., :12]
    costs = draw.uniform(0, 4, 4 * layers, queries, 1) + draw.uniform(0, 1, 4 * layers, queries, 5)  # columns compete
    return {
        "linear_assignment": Case((costs,), plain=plain.linear_assignment),
        "detr_matching_cost": Case((logits, boxes, truth, labels), features=(0,)),
        "detr_losses": Case((logits, boxes, truth, labels, matches), gradients=(0, 1), features=(0,)),
    }


def _pooling(draw: Inputs) -> Cases:
    count, channels, side = draw.size(256, 6), draw.size(128, 32), draw.size(64, 12)
    maps, boxes = draw.features(2, channels, side, side), draw.boxes(8 * side, 2, count // 2)
    images = torch.arange(count)[:, None] // (count // 2)
    rois, turned = (torch.cat([images, each], 1) for each in (boxes.flatten(0, 1), draw.rotated_boxes(8 * side, count)))
    pyramid = [maps, maps[..., ::2, ::2].contiguous()]

    def case(*arguments: Any, torchvision_is_right: bool = True) -> Case:
        return Case(arguments, gradients=(0,), features=(0,), torchvision_is_right=torchvision_is_right)

    # The edges of four bins are exact in every dtype.
    return {
        "roi_align": case(maps, rois, 7, 1 / 8, 2, True),
        "roi_align_rotated": case(maps, turned, 7, 1 / 8, 2),
        "roi_pool": case(maps, rois, 4, 1 / 8),
        "ps_roi_align": case(maps, rois, 4, 1 / 8, 2),
        "ps_roi_pool": case(maps, rois, 4, 1 / 8, torchvision_is_right=False),  # its backward is not the derivative
        "multiscale_roi_align": case(pyramid, list(boxes), 7, [1 / 8, 1 / 16], 2, False, 1.777 * side),
    }


def _sampling(draw: Inputs) -> Cases:
    channels, side, queries = draw.size(64, 8), draw.size(40, 6), draw.size(1000, 9)
    maps, weight = draw.features(2, channels, side, side), draw.features(channels, channels, 3, 3) / 8
    offset, mask = draw.between_pixels(-2, 2, 2, 18, side, side), draw.uniform(0, 1, 2, 9, side, side)
    convolution = maps, offset, weight, draw.features(channels), (1, 1), (1, 1), (1, 1), mask
    sides = side, side // 2
    value, shapes = draw.features(2, sum(s * s for s in sides), 8, 32), torch.tensor([[s, s] for s in sides])
    locations = torch.stack([(draw.between_pixels(-1, s, 2, queries, 8, 4, 2) + 0.5) / s for s in sides], 3)
    points = (draw.between_pixels(-1, side, 2, 10 * queries, 2) + 0.5) / side
    return {
        "deform_conv2d": Case(convolution, gradients=(0, 1, 2, 3, 7), features=(0, 2, 3)),
        "ms_deform_attn": Case((value, shapes, locations, draw.uniform(0, 0.25, 2, queries, 8, 2, 4)), (0, 2, 3), (0,)),
        "point_sample": Case((maps, points), gradients=(0, 1), features=(0,)),
    }


def _masks(draw: Inputs) -> Cases:
    count, side, full = draw.size(20, 3), draw.size(80, 8), draw.size(320, 40)
    logits, size = draw.uniform(-4, 4, count, side, side), [full, full]
    prototypes, coefficients = draw.features(32, side, side), draw.features(count, 32) / 4
    boxes, masks = draw.boxes(full, count), draw.masks(2 * count, full)
    loss = prototypes, coefficients, draw.boxes(side, count), draw.masks(count, side)
    return {
        "resize_masks": Case((logits, size, None), gradients=(0,)),
        "assemble_masks": Case((prototypes, coefficients, boxes, size, None), gradients=(0, 1), features=(0, 1)),
        "assembled_mask_loss": Case(loss, gradients=(0, 1), features=(0, 1)),
        "mask_stability": Case((logits, size)),
        "resize_argmax": Case((logits, size), is_thresholded=True),
        "paste_masks": Case((draw.uniform(0, 1, count, 28, 28), boxes, size), is_thresholded=True),
        "masks_to_boxes": Case((masks,)),
        "mask_iou": Case((masks, masks.flip(0))),
        "mask_nms": Case((masks, draw.scores(len(masks)), 0.2345), plain=plain.mask_nms),
        "connected_components": Case((draw.integers(3, 4, full, full) == 0,), plain=plain.connected_components),
        "encode_rle": Case((masks, False), plain=plain.encode_rle),
        "masks_to_polygons": Case((masks,), plain=lambda masks: masks, read=lambda each: ops.decode_rle(each, size)),
        "decode_rle": Case((ops.encode_rle(masks),), plain=lambda _: masks),
    }


def _reductions(draw: Inputs) -> Cases:
    values = draw.features(8, draw.size(128, 3), draw.size(56, 9), draw.size(56, 9))
    return {
        "reduce_max": Case((values, [2, 3]), gradients=(0,), features=(0,), in_torch=torch.amax),
        "reduce_min": Case((values, [1]), gradients=(0,), features=(0,), in_torch=torch.amin),
        "new_empty_tensor": Case((values, [0, 4]), gradients=(0,), in_torch=lambda x, shape: x[:0].view(shape)),
    }


def make_cases(small: bool) -> Cases:
    families = _suppression, _boxes, _anchors, _queries, _pooling, _sampling, _masks, _reductions
    return {name: case for family in families for name, case in family(Inputs(small)).items()}
