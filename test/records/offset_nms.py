import torch

from records import BadInput, Draw, Record, multiclass_nms
from records._nms import as_computed


def sample(draw: Draw) -> dict:
    arguments = multiclass_nms.sample(draw)
    first, last = arguments["boxes"].chunk(2, -1)
    centred = torch.cat([(first + last) / 2, last - first], -1)
    return arguments | {"boxes": centred, "class_step": draw.choice(7680.0, 3.0, 0.0)}


def plain_offset_nms(boxes, scores, iou_threshold, score_threshold, max_output, class_step):
    """multiclass_nms of one class, in which each pair of a box and a class is a box."""
    images, count, classes = scores.shape
    boxes = (boxes if boxes.dim() == 4 else boxes[:, :, None].expand(-1, -1, classes, -1)).detach()
    scores = scores.detach().masked_fill(scores.isnan().any(2, keepdim=True), torch.nan)
    centres, sides = as_computed(boxes).chunk(2, 3)
    shifts = torch.arange(classes, dtype=sides.dtype)[:, None] * sides.new_ones(()).mul(class_step)
    apart = (torch.cat([centres - sides / 2, centres + sides / 2], 3) + shifts).flatten(1, 2)
    _, kept_scores, _, pairs, counts = multiclass_nms.plain_multiclass_nms(
        apart, scores.reshape(images, count * classes, 1), iou_threshold, score_threshold, max_output
    )
    padded = torch.nn.functional.pad(boxes.flatten(1, 2), (0, 0, 0, 1))
    kept_boxes = padded[torch.arange(images)[:, None], pairs]
    labels, indices = (part.where(pairs >= 0, -1) for part in (pairs % max(classes, 1), pairs // max(classes, 1)))
    return kept_boxes, kept_scores, labels, indices, counts, (scores > score_threshold).sum((1, 2))


RECORDS = [
    Record(
        name="_offset_nms",
        schemas=(
            "mylib::_offset_nms(Tensor boxes, Tensor scores, float iou_threshold, float score_threshold, "
            "SymInt max_output, float class_step) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
        ),
        sample=sample,
        reference=plain_offset_nms,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(
            BadInput("short rows", lambda a: {"boxes": a["boxes"][..., :3]}, r"boxes must have shape \[.*, 4\], got"),
            BadInput("negative max_output", {"max_output": -1}, "max_output must be at least 0, got -1"),
        ),
        result_dtypes=lambda a: (a["boxes"].dtype, a["scores"].dtype, *[torch.int64] * 4),
    )
]
