import math

import torch

from mylib.ops._definition import compute_dtype, definition_of
from records import BadInput, Draw, Record

FLOATING = ("scores", "boxes", "points", "truth")


def sample(draw: Draw) -> dict:
    anchors, images, objects = draw.count_up_to(6, 150, 4000), draw.extent(2, 3, 5), draw.extent(3, 9, 40)
    classes, rotated = draw.extent(2, 5, 8), draw.choice(False, True)
    points = torch.stack([draw.uniform(0, 60, anchors), draw.uniform(0, 40, anchors).sort().values], 1)

    def boxes_around(centres, smallest_side):
        sides = draw.uniform(smallest_side, 30, *centres.shape)
        if rotated:
            return torch.cat([centres, sides, draw.uniform(-200, 200, *centres.shape[:2], 1)], 2)
        return torch.cat([centres - sides / 2, centres + sides / 2], 2)

    return {
        "scores": draw.uniform(0, 1, images, anchors, classes),
        "boxes": boxes_around(points + draw.normal(images, anchors, 2), 5),
        "points": points,
        "truth": boxes_around(draw.uniform(5, 40, images, objects, 2), 2),
        "labels": draw.indices(classes, images, objects),
        "valid": draw.choice(None, draw.indices(4, images, objects) > 0),
        "topk": draw.choice(1, 4, 13),
        "alpha": draw.choice(1.0, 0.5, 1.5),
        "beta": draw.choice(6.0, 2.0),
        "min_side": draw.choice(0.0, 12.0),
        "final_topk": draw.choice(None, None, 1, 3),
        "eps": draw.choice(1e-9, 1e-3),
        "small_side": draw.choice(None, 7.0),
    }


def labelled(label):
    return lambda a: {"labels": torch.full_like(a["labels"], label), "valid": None}


RECORDS = [
    Record(
        name="task_aligned_assign",
        schemas=(
            "mylib::task_aligned_assign(Tensor scores, Tensor boxes, Tensor points, Tensor truth, Tensor labels, "
            "Tensor? valid=None, int topk=13, float alpha=1., float beta=6., float min_side=0., int? final_topk=None, "
            "float eps=1.0000000000000001e-09, float? small_side=None, bool ties_as_topk=False) -> (Tensor, Tensor)",
        ),
        sample=sample,
        reference=definition_of("task_aligned_assign"),
        data=FLOATING[:1],
        coordinates=FLOATING[1:],
        discrete=("labels", "valid"),
        bad_inputs=(
            BadInput("one image", lambda a: {"scores": a["scores"][0]}, r"scores must have shape \[B, A, C\]"),
            BadInput("no class", lambda a: {"scores": a["scores"][..., :0]}, "scores must have a class"),
            BadInput("short boxes", lambda a: {"boxes": a["boxes"][..., :3]}, "boxes must have 4 or 5 columns, got 3"),
            BadInput("short truth", lambda a: {"truth": a["truth"][..., :3]}, "truth must have shape"),
            BadInput("few points", lambda a: {"points": a["points"][1:]}, r"points must have shape \[5, 2\]"),
            BadInput("floating labels", lambda a: {"labels": a["labels"].float()}, "labels must be of an integer type"),
            BadInput("integer valid", lambda a: {"valid": a["labels"]}, "valid must be bool, got Long"),
            BadInput("negative label", labelled(-1), r"labels must be from 0 to \d, got -1", needs_values=True),
            BadInput("large label", labelled(5), r"labels must be from 0 to \d, got 5", needs_values=True),
            BadInput("no topk", {"topk": 0}, "topk must be at least 1, got 0"),
            BadInput("no final_topk", {"final_topk": 0}, "final_topk must be at least 1, got 0"),
            BadInput("negative beta", {"beta": -1.0}, "beta must be finite and not negative, got -1"),
            BadInput("NaN min_side", {"min_side": math.nan}, "min_side must be finite and not negative, got nan"),
        ),
        result_dtypes=lambda a: (torch.int64, compute_dtype(*(a[name] for name in FLOATING))),
    )
]
