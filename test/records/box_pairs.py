from functools import partial

import torch
import torchvision

from mylib.ops._definition import definition_of
from records import BadInput, Draw
from records._boxes import BAD_EPS, BAD_REDUCTION, EPS, NONE_MEAN_SUM, pair_record, two_lists


def overlap_sample(draw: Draw, columns: int = 4, **options) -> dict:
    paired = draw.choice(False, False, True)
    return two_lists(draw, columns, paired) | {"paired": paired} | {k: draw.choice(*v) for k, v in options.items()}


def iou_sample(draw: Draw) -> dict:
    arguments = overlap_sample(draw, fmt=("xyxy", "xyxy", "xywh", "cxcywh"), mode=("iou", "iou", "iof", "ios"))
    converted = {k: torchvision.ops.box_convert(arguments[k], "xyxy", arguments["fmt"]) for k in ("boxes1", "boxes2")}
    return arguments | converted


def loss_sample(draw: Draw, columns: int = 4, **options) -> dict:
    chosen = {k: draw.choice(*v) for k, v in (options | {"reduction": NONE_MEAN_SUM}).items()}
    return two_lists(draw, columns, paired=True) | chosen


def torchvision_overlap(name, boxes1, boxes2, paired, **options):
    """A pair is a batch of matrices with one entry."""
    function = partial(getattr(torchvision.ops, name), **options)
    return function(boxes1[..., None, :], boxes2[..., None, :])[..., 0, 0] if paired else function(boxes1, boxes2)


def torchvision_iou(boxes1, boxes2, fmt, paired, mode):
    iou = torchvision_overlap("box_iou", boxes1, boxes2, paired, fmt=fmt)
    first, second = (torchvision.ops.box_area(boxes, fmt) for boxes in (boxes1, boxes2))
    first, second = (first, second) if paired else (first[..., None], second[..., None, :])
    return (
        iou
        if mode == "iou"
        else iou * (first + second) / (1 + iou) / (first if mode == "iof" else first.minimum(second))
    )


def torchvision_loss(name, boxes1, boxes2, **options):
    shape = (boxes1 + boxes2).shape
    return getattr(torchvision.ops, name)(boxes1.expand(shape), boxes2.expand(shape), **options)


# Older releases of torch give clamp a slope of 1 at its bound, and so another gradient to boxes that just touch.
_ZERO = torch.zeros((), requires_grad=True)
CLAMP_HAS_A_SLOPE_AT_0 = bool(torch.autograd.grad(_ZERO.clamp(min=0), _ZERO)[0])


def record(name, options, columns=4, bad_inputs=(), **fields):
    def reference(boxes1, boxes2, **options):
        return definition_of(name)(boxes1, boxes2, **options)

    slopes = "complete" not in name  # CIoU's α is a constant in derivatives
    fields.setdefault("torchvision_gradients", not CLAMP_HAS_A_SLOPE_AT_0)
    return pair_record(name, options, columns, bad_inputs, reference=reference, finite_differences=slopes, **fields)


EPSILONS = (1e-7, 1e-7, 0.01)
RECORDS = [
    record(
        "box_iou",
        'str fmt="xyxy", bool paired=False, str mode="iou"',
        bad_inputs=(
            BadInput("unknown fmt", {"fmt": "yxyx"}, "fmt must be .* got 'yxyx'"),
            BadInput("unknown mode", {"mode": "giou"}, "mode must be .* got 'giou'"),
        ),
        sample=iou_sample,
        torchvision=torchvision_iou,
    ),
    record(
        "generalized_box_iou",
        "bool paired=False",
        sample=overlap_sample,
        torchvision=partial(torchvision_overlap, "generalized_box_iou"),
    ),
    *(
        record(
            name,
            f"{EPS}, bool paired=False",
            bad_inputs=(BAD_EPS,),
            sample=partial(overlap_sample, eps=EPSILONS),
            torchvision=partial(torchvision_overlap, name),
        )
        for name in ("distance_box_iou", "complete_box_iou")
    ),
    record(
        "box_probiou",
        "bool paired=False, float eps=0., float variance_floor=0.",
        columns=5,
        is_one_less_a_term=True,
        bad_inputs=(
            BAD_EPS,
            BadInput("NaN floor", {"variance_floor": float("nan")}, "variance_floor must be finite"),
            BadInput("huge floor", {"variance_floor": 3e38}, r"variance_floor must be at most 1e\+12"),
            BadInput("huge eps", {"eps": 1e300}, r"eps must be at most 1e\+12"),
        ),
        sample=partial(overlap_sample, columns=5, eps=(0.0, 0.0, 1e-7), variance_floor=(0.0, 0.0, 0.01)),
    ),
    *(
        record(
            name,
            f'str reduction="none", {EPS}',
            bad_inputs=(BAD_EPS, BAD_REDUCTION),
            sample=partial(loss_sample, eps=EPSILONS),
            torchvision=partial(torchvision_loss, name),
        )
        for name in ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")
    ),
    record(
        "box_iou_rotated_loss",
        'str reduction="none"',
        columns=5,
        bad_inputs=(BAD_REDUCTION,),
        sample=partial(loss_sample, columns=5),
    ),
]
