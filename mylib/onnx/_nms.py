"""The NMS family on ONNX's NonMaxSuppression, which takes float32 boxes [B, N, 4] and scores [B, C, N]."""

import math

from onnxscript import ir

from mylib.onnx._nodes import FLOAT, INT64, Value, cast, column, ints, op, scalar, size, size_of


def _select(boxes: Value, scores: Value, limit: Value, iou_threshold: float, score_threshold: float | None) -> Value:
    """Rows of (image, class, box), with at most `limit` for each image and class."""
    if not iou_threshold >= 0:
        raise ValueError(f"iou_threshold must be at least 0 for ONNX, got {iou_threshold}")
    lowest = [] if score_threshold is None else [op.Reshape(scalar(score_threshold), ints(1))]
    overlap = op.Reshape(scalar(min(iou_threshold, 1.0)), ints(1))
    return op.NonMaxSuppression(cast(boxes, FLOAT), cast(scores, FLOAT), limit, overlap, *lowest)


def _limit(boxes: Value, max_output: int | Value | None) -> Value:
    return size_of(boxes, 0) if max_output is None else op.Min(size(max_output), size_of(boxes, 0))


def nms(boxes: Value, scores: Value, iou_threshold: float, max_output: int | Value | None = None) -> Value:
    limit = _limit(boxes, max_output)
    rows = _select(op.Unsqueeze(boxes, ints(0)), op.Unsqueeze(scores, ints(0, 1)), limit, iou_threshold, None)
    return column(rows, 2)


def batched_nms(
    boxes: Value, scores: Value, idxs: Value, iou_threshold: float, max_output: int | Value | None = None
) -> Value:
    # Each class gets a row of scores in which the other classes' boxes take no part. Moving the classes apart
    # instead would round the coordinates.
    idxs = idxs if idxs.dtype.is_floating_point() else cast(idxs, INT64)
    scores, limit = cast(scores, FLOAT), _limit(boxes, max_output)
    classes = op.Unique(idxs)[0]
    by_class = op.Where(op.Equal(op.Unsqueeze(classes, ints(1)), idxs), scores, scalar(-math.inf))
    rows = _select(op.Unsqueeze(boxes, ints(0)), op.Unsqueeze(by_class, ints(0)), limit, iou_threshold, -math.inf)
    kept = op.Unique(column(rows, 2))[0]  # in rising order, so that TopK gives ties to the lower index
    _, order = op.TopK(op.Gather(scores, kept), op.Min(limit, size_of(kept, 0)))
    return op.Gather(kept, order)


def multiclass_nms(
    boxes: Value, scores: Value, iou_threshold: float, score_threshold: float, max_output: int | Value
) -> tuple[Value, ...]:
    images, count, classes = (size_of(scores, dim) for dim in range(3))
    has_box_per_class, limit = len(boxes.shape) == 4, size(max_output)

    def reshape(tensor: Value, *sizes: Value) -> Value:
        return op.Reshape(tensor, op.Concat(*sizes, axis=0), allowzero=1)

    candidates, by_class = boxes, op.Transpose(cast(scores, FLOAT), perm=[0, 2, 1])
    if has_box_per_class:  # each class of each image becomes an image with one class
        candidates = reshape(op.Transpose(boxes, perm=[0, 2, 1, 3]), op.Mul(images, classes), count, ints(4))
        by_class = reshape(by_class, op.Mul(images, classes), ints(1), count)
    score_threshold = float(ir.tensor(score_threshold, dtype=scores.dtype).numpy())  # rounded as `scores > t` does
    rows = _select(candidates, by_class, limit, iou_threshold, score_threshold)
    nothing = scalar(-math.inf)
    kept = op.ScatterND(op.Expand(nothing, op.Shape(by_class)), rows, op.GatherND(by_class, rows))
    kept = op.Transpose(reshape(kept, images, classes, count), perm=[0, 2, 1])  # ties go by box, then by class
    kept = reshape(kept, images, op.Mul(count, classes))
    best, position = op.TopK(op.Pad(kept, op.Concat(ints(0, 0, 0), limit, axis=0), nothing), limit)
    found, divisor = op.Greater(best, nothing), op.Max(classes, ints(1))
    indices = op.Where(found, op.Div(position, divisor), ints(-1))
    labels = op.Where(found, op.Mod(position, divisor), ints(-1))
    position = op.Where(found, position, ints(-1))

    def gather(table: Value, index: Value, *trailing: int) -> Value:
        """Index -1 reads an added row of zeros."""
        rows = op.Mul(count, classes) if index is position else count
        padded = op.Pad(reshape(table, images, rows, ints(*trailing)), ints(0, 1), None, ints(1))
        return op.GatherND(padded, op.Unsqueeze(index, ints(2)), batch_dims=1)

    counts = op.ReduceSum(op.Cast(found, to=INT64), ints(1), keepdims=0)
    return (
        gather(boxes, position if has_box_per_class else indices, 4),
        gather(scores, position),
        labels,
        indices,
        counts,
    )
