import torch

from records import BadInput, Draw, Record
from records._nms import detections, plain_nms


def sample(draw: Draw) -> dict:
    images, count, classes = draw.extent(2, 3, 8), draw.count_up_to(4, 30, 1000), draw.extent(3, 11, 40)
    leading = draw.choice((images, count), (images, count, classes))
    return {
        "boxes": detections(draw, torch.Size(leading).numel()).reshape(*leading, 4).clone(),
        "scores": draw.uniform(0, 1, images, count, classes),
        "iou_threshold": draw.choice(0.5, 0.2),
        "score_threshold": draw.choice(0.25, 0.875, -1.0),  # the same in every dtype
        "max_output": draw.extent(5, 24, 200) + 1,
    }


def plain_multiclass_nms(boxes, scores, iou_threshold, score_threshold, max_output):
    images, _, classes = scores.shape
    boxes = boxes if boxes.dim() == 4 else boxes[:, :, None].expand(-1, -1, classes, -1)
    kept_boxes, kept_scores = boxes.new_zeros(images, max_output, 4), scores.new_zeros(images, max_output)
    labels, indices = torch.full((2, images, max_output), -1)
    for image in range(images):
        row, label = torch.nonzero(scores[image] > score_threshold, as_tuple=True)
        keep = plain_nms(boxes[image, row, label], scores[image, row, label], iou_threshold, max_output, label)
        row, label, filled = row[keep], label[keep], (image, slice(len(keep)))
        kept_boxes[filled], kept_scores[filled] = boxes[image, row, label], scores[image, row, label]
        labels[filled], indices[filled] = label, row
    return kept_boxes, kept_scores, labels, indices, (labels >= 0).sum(1)


RECORDS = [
    Record(
        name="multiclass_nms",
        schemas=(
            "mylib::multiclass_nms(Tensor boxes, Tensor scores, float iou_threshold, float score_threshold, "
            "SymInt max_output) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
            "mylib::_multiclass_nms_backward(Tensor grad, Tensor rows, SymInt row_count) -> Tensor",
        ),
        sample=sample,
        reference=plain_multiclass_nms,
        data=("scores",),
        coordinates=("boxes",),
        differentiable=("boxes", "scores"),
        bad_inputs=(
            BadInput("no batch", lambda a: {"scores": a["scores"][0]}, r"scores must have shape \[B, N, C\]"),
            BadInput("flat boxes", {"boxes": torch.ones(5, 4)}, r"boxes must have shape \[B, N, 4\] or \[B, N, C, 4\]"),
            BadInput("too few boxes", lambda a: {"boxes": a["boxes"][:, :4]}, r"boxes must have shape \[\d, 5, "),
            BadInput("short rows", lambda a: {"boxes": a["boxes"][..., :3]}, r"boxes must have shape \[.*, 4\], got"),
            BadInput("integer scores", lambda a: {"scores": a["scores"].long()}, "scores must be .* got Long"),
            BadInput("negative max_output", {"max_output": -1}, "max_output must be at least 0, got -1"),
            BadInput("huge max_output", {"max_output": 2**40}, "max_output must be at most 16777216"),
        ),
        result_dtypes=lambda a: (a["boxes"].dtype, a["scores"].dtype, torch.int64, torch.int64, torch.int64),
    )
]
