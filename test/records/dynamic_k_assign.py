import math

import torch

from mylib.ops._definition import compute_dtype, definition_of
from records import BadInput, Draw, Record, tensors_in

FLOATING = ("scores", "boxes", "points", "strides", "truth", "centres")


def sample(draw: Draw) -> dict:
    anchors, images, objects = draw.count_up_to(6, 70, 3000), draw.extent(2, 2, 4), draw.extent(3, 5, 20)
    classes, rule = draw.extent(2, 19, 10), draw.choice("simota", "rtmdet")
    points, centres = draw.uniform(0, 50, anchors, 2), draw.uniform(15, 35, images, objects, 2)

    def boxes_around(middles):
        sides = draw.uniform(12, 30, *middles.shape)
        return torch.cat([middles - sides / 2, middles + sides / 2], 2)

    logits = 2 * draw.normal(images, anchors, classes) - 2
    return {
        "scores": logits.sigmoid() if rule == "simota" else logits,
        "boxes": boxes_around(points + draw.normal(images, anchors, 2)),
        "points": points,
        "strides": draw.uniform(2, 8, anchors, *draw.choice((), (2,))),
        "truth": boxes_around(centres),
        "labels": draw.indices(classes, images, objects),
        "valid": draw.choice(None, draw.indices(4, images, objects) > 0),
        "rule": rule,
        "topk": draw.choice(1, 10, 13),
        "radius": draw.choice(2.5, 1.0),
        "iou_weight": draw.choice(3.0, 0.5),
        "class_weight": draw.choice(1.0, 2.0),
        "centres": draw.choice(None, None, centres + 3 * draw.normal(*centres.shape)),
    }


def labelled(label):
    return lambda a: {"labels": torch.full_like(a["labels"], label), "valid": None}


RECORDS = [
    Record(
        name="dynamic_k_assign",
        schemas=(
            "mylib::dynamic_k_assign(Tensor scores, Tensor boxes, Tensor points, Tensor strides, Tensor truth, "
            'Tensor labels, Tensor? valid=None, str rule="simota", int topk=10, float radius=2.5, float iou_weight=3., '
            "float class_weight=1., Tensor? centres=None) -> (Tensor, Tensor)",
        ),
        sample=sample,
        reference=definition_of("dynamic_k_assign"),
        data=FLOATING[:1],
        coordinates=FLOATING[1:],
        discrete=("labels", "valid"),
        bad_inputs=(
            BadInput("one image", lambda a: {"scores": a["scores"][0]}, r"scores must have shape \[B, A, C\]"),
            BadInput("no class", lambda a: {"scores": a["scores"][..., :0]}, "scores must have a class"),
            BadInput("short boxes", lambda a: {"boxes": a["boxes"][..., :3]}, "boxes must have shape"),
            BadInput("few strides", {"strides": torch.ones(4)}, r"strides must have shape \[5\]"),
            BadInput("flat centres", {"centres": torch.ones(4)}, "centres must have shape"),
            BadInput("floating labels", lambda a: {"labels": a["labels"].float()}, "labels must be of an integer type"),
            BadInput("integer valid", lambda a: {"valid": a["labels"]}, "valid must be bool, got Long"),
            BadInput("large label", labelled(99), r"labels must be from 0 to \d+, got 99", needs_values=True),
            BadInput(
                "logits for SimOTA",
                lambda a: {"scores": torch.full_like(a["scores"], -2), "rule": "simota"},
                "scores must be probabilities from 0 to 1 for rule 'simota', got -2",
                needs_values=True,
            ),
            BadInput("unknown rule", {"rule": "ota"}, "rule must be 'simota' or 'rtmdet', got 'ota'"),
            BadInput("no topk", {"topk": 0}, "topk must be at least 1, got 0"),
            BadInput("NaN radius", {"radius": math.nan}, "radius must be finite and not negative, got nan"),
        ),
        result_dtypes=lambda arguments: (torch.int64, compute_dtype(*tensors_in(arguments, FLOATING))),
    )
]
