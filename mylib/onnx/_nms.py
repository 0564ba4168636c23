"""The NMS family on ONNX's NonMaxSuppression, which takes float32 boxes [B, N, 4] and scores [B, C, N]."""

import math
from itertools import pairwise

import torch

from mylib.onnx._nodes import (
    DOUBLE,
    FLOAT,
    INT64,
    TORCH_TYPES,
    Value,
    cast,
    column,
    ints,
    is_floating,
    op,
    positions_of,
    scalar,
    size,
    size_of,
    smaller,
)

# Classes whose numbers of boxes lie between two of these share a node, and are padded to the largest among them.
_CLASS_SIZES = (0, 16, 256, 4096, 2**30)
# OpenVINO suppresses at the threshold too, so at 0 it would drop boxes that do not even meet.
_LEAST_THRESHOLD = torch.finfo(torch.float32).tiny
_LARGEST = torch.finfo(torch.float32).max


def _select(boxes: Value, scores: Value, limit: Value, iou_threshold: float, score_threshold: float | None) -> Value:
    """Rows of (image, class, box), with at most `limit` for each image and class."""
    if not iou_threshold >= 0:
        raise ValueError(f"nms: iou_threshold must be at least 0 for ONNX, got {iou_threshold}")
    lowest = [] if score_threshold is None else [op.Reshape(scalar(score_threshold), ints(1))]
    overlap = op.Reshape(scalar(max(_rounded_down(min(iou_threshold, 1.0)), _LEAST_THRESHOLD)), ints(1))
    return op.NonMaxSuppression(_proper_or_empty(cast(boxes, FLOAT)), cast(scores, FLOAT), limit, overlap, *lowest)


def _rounded_down(threshold: float) -> float:
    """The float32 that a float32 exceeds exactly when it exceeds `threshold`."""
    nearest = torch.tensor(threshold, dtype=torch.float32, device="cpu")
    return (nearest.nextafter(nearest - 1) if nearest.item() > threshold else nearest).item()


def _proper_or_empty(boxes: Value) -> Value:
    """A box that is inverted or not finite becomes zeros, which meet nothing. A runtime would swap its corners."""
    x1, y1, x2, y2 = (op.Gather(boxes, ints(index), axis=2) for index in range(4))
    area = op.Mul(op.Sub(x2, x1), op.Sub(y2, y1))
    is_proper = op.And(op.And(op.Less(x1, x2), op.Less(y1, y2)), op.Less(area, scalar(math.inf)))
    # OpenVINO must know of the four columns when it loads the file, whatever came before.
    return op.Where(is_proper, op.Concat(x1, y1, x2, y2, axis=2), scalar(0.0))


def _limit(boxes: Value, max_output: int | Value | None) -> Value:
    return size_of(boxes, 0) if max_output is None else smaller(size(max_output), size_of(boxes, 0))


def _ranking(scores: Value) -> Value:
    """float32 values above minus infinity, in the order of `scores`, in which NaN is highest."""
    is_nan = op.IsNaN(op.Cast(scores, to=FLOAT))
    if scores.dtype == DOUBLE:  # rounding would make ties, so each score becomes its rank
        known = op.Where(is_nan, scalar(0.0, DOUBLE), scores)
        ranks = op.Unique(op.Pad(known, ints(0, 1)))[2]  # OpenVINO's Unique fails on nothing
        finite = op.Cast(op.Slice(ranks, ints(0), ints(-1)), to=FLOAT)
    else:
        finite = op.Clip(cast(scores, FLOAT), scalar(-_LARGEST), scalar(_LARGEST))
    return op.Where(is_nan, scalar(math.inf), finite)


def _require_iou(operator: str, mode: str) -> None:
    if mode != "iou":
        raise NotImplementedError(f"mylib's {operator} has no ONNX form for mode={mode!r}, only for 'iou'")


def nms(
    boxes: Value, scores: Value, iou_threshold: float, max_output: int | Value | None = None, mode: str = "iou"
) -> Value:
    _require_iou("nms", mode)
    limit, ranking = _limit(boxes, max_output), op.Unsqueeze(_ranking(scores), ints(0, 1))
    rows = _select(op.Unsqueeze(boxes, ints(0)), ranking, limit, iou_threshold, None)
    return column(rows, 2)


def batched_nms(
    boxes: Value,
    scores: Value,
    idxs: Value,
    iou_threshold: float,
    max_output: int | Value | None = None,
    mode: str = "iou",
) -> Value:
    """Each class is an image of its own. Moving the classes apart instead would round the coordinates."""
    _require_iou("batched_nms", mode)
    limit, added = _limit(boxes, max_output), size_of(boxes, 0)
    # OpenVINO's Unique fails on nothing, so one box is added, which ranks last.
    boxes = op.Pad(cast(boxes, FLOAT), ints(0, 0, 1, 0))
    scores = op.Pad(_ranking(scores), ints(0, 1), scalar(-math.inf))
    _, _, classes, counts = op.Unique(op.Pad(cast(idxs, DOUBLE if is_floating(idxs) else INT64), ints(0, 1)))
    _, by_class = op.TopK(classes, size_of(classes, 0), largest=0)
    starts = op.CumSum(counts, scalar(0, INT64), exclusive=1)

    def kept_in_classes_of(above: int, up_to: int) -> Value:
        chosen = positions_of(op.And(op.Greater(counts, ints(above)), op.Less(counts, ints(up_to + 1))))
        sizes = op.Gather(counts, chosen)
        width = op.ReduceMax(op.Concat(op.Reshape(sizes, ints(-1)), ints(1), axis=0), None, keepdims=0)
        slots = op.Range(scalar(0, INT64), width, scalar(1, INT64))
        used = op.Less(slots, sizes)
        members = op.Gather(by_class, op.Add(op.Gather(starts, chosen), op.Where(used, slots, ints(0))))
        ranking = op.Unsqueeze(op.Where(used, op.Gather(scores, members), scalar(-math.inf)), ints(1))
        rows = _select(op.Gather(boxes, members), ranking, smaller(limit, size(width)), iou_threshold, -math.inf)
        return op.Gather(op.Reshape(members, ints(-1)), op.Add(op.Mul(column(rows, 0), width), column(rows, 2)))

    kept = op.Concat(*(kept_in_classes_of(*bounds) for bounds in pairwise(_CLASS_SIZES)), added, axis=0)
    kept = op.Unique(kept)[0]  # in rising order, so that TopK gives ties to the lower index
    _, order = op.TopK(op.Gather(scores, kept), size_of(kept, 0))
    return op.Slice(op.Gather(kept, order), ints(0), smaller(limit, op.Sub(size_of(kept, 0), ints(1))))


def multiclass_nms(
    boxes: Value, scores: Value, iou_threshold: float, score_threshold: float, max_output: int | Value
) -> tuple[Value, ...]:
    has_box_per_class, limit, nothing = len(boxes.shape) == 4, size(max_output), scalar(-math.inf)
    # An added box and an added class keep every tensor from being empty, and their zeros fill the unused results.
    padded_boxes = op.Pad(boxes, ints(0, 0, 0, 0, 0, 1, 1, 0) if has_box_per_class else ints(0, 0, 0, 0, 1, 0))
    score_pads = ints(0, 0, 0, 0, 1, 1)
    by_class = op.Transpose(op.Pad(cast(scores, FLOAT), score_pads, nothing), perm=[0, 2, 1])
    images, classes, count = (size_of(by_class, dim) for dim in range(3))

    candidates = padded_boxes
    if has_box_per_class:  # each class of each image becomes an image with one class
        candidates = op.Reshape(op.Transpose(candidates, perm=[0, 2, 1, 3]), _shape(ints(-1), count, ints(4)))
        by_class = op.Reshape(by_class, _shape(ints(-1, 1), count))
    rounded = torch.tensor(score_threshold, dtype=TORCH_TYPES[scores.dtype]).item()  # as `scores > t` does
    rows = _select(candidates, by_class, smaller(limit, count), iou_threshold, rounded)
    image, label, box = (column(rows, index) for index in range(3))
    if has_box_per_class:
        image, label = op.Div(image, classes), op.Mod(image, classes)

    # In this table ties go by box, then by class. TopK takes one more than is wanted, since it cannot take none.
    most = op.Add(limit, ints(1))
    table = op.Expand(nothing, _shape(images, op.Add(op.Mul(count, classes), most)))
    table = op.ScatterND(table, _stack([image, op.Add(op.Mul(box, classes), label)], 1), op.GatherND(by_class, rows))
    best, position = (op.Slice(part, ints(0), limit, ints(1)) for part in op.TopK(table, most))
    found = op.Greater(best, nothing)
    indices, labels = (op.Where(found, part(position, classes), ints(-1)) for part in (op.Div, op.Mod))

    every_image = op.Range(scalar(0, INT64), op.Gather(images, scalar(0, INT64)), scalar(1, INT64))
    place = [
        op.Add(op.Unsqueeze(every_image, ints(1)), op.Sub(position, position)),
        op.Where(found, indices, op.Sub(count, ints(1))),
        op.Where(found, labels, ints(0)),
    ]
    return (
        op.GatherND(padded_boxes, _stack(place if has_box_per_class else place[:2], 2)),
        op.GatherND(op.Pad(scores, score_pads), _stack(place, 2)),
        labels,
        indices,
        op.ReduceSum(op.Cast(found, to=INT64), ints(1), keepdims=0),
    )


def _shape(*sizes: Value) -> Value:
    return op.Concat(*sizes, axis=0)


def _stack(tensors: list[Value], axis: int) -> Value:
    return op.Concat(*(op.Unsqueeze(tensor, ints(axis)) for tensor in tensors), axis=axis)
