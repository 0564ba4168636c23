import math

import torch

from mylib.ops._definition import compute_dtype, definition_of
from records import BadInput, Draw, Record


def predictions_and_objects(draw: Draw, queries: int, objects: int) -> dict:
    layers, images, classes = draw.extent(2, 3, 6), draw.extent(2, 3, 4), draw.extent(3, 21, 91)

    def boxes(*shape):
        return torch.cat([draw.uniform(0.2, 0.8, *shape, 2), draw.uniform(0.1, 0.6, *shape, 2)], -1)

    return {
        "logits": 3 * draw.normal(layers, images, queries, classes),
        "boxes": boxes(layers, images, queries),
        "truth": boxes(images, objects),
        "labels": draw.indices(classes, images, objects),
        "gamma": draw.choice(2.0, 2.0, 1.5, 0.0),
        "eps": draw.choice(0.0, 1e-2),
    }


def cost_sample(draw: Draw) -> dict:
    arguments = predictions_and_objects(draw, draw.count_up_to(3, 21, 300), draw.extent(3, 12, 40))
    images, objects = arguments["labels"].shape
    return arguments | {
        "counts": draw.choice(None, draw.indices(objects + 1, images)),
        "class_cost": draw.choice("focal", "softmax"),
        "class_weight": draw.choice(1.0, 2.0),
        "l1_weight": draw.choice(1.0, 5.0, 0.0),
        "giou_weight": draw.choice(1.0, 2.0),
        "alpha": draw.choice(0.25, 0.6),
    }


def loss_sample(draw: Draw) -> dict:
    arguments = predictions_and_objects(draw, draw.extent(3, 21, 300), draw.count_up_to(3, 12, 40))
    layers, images, queries, _ = arguments["logits"].shape
    # Finite differences would see the IoU and the focus move, which derivatives may take as constants.
    has_constants = draw.size != "tiny"
    class_loss = draw.choice("focal", "cross_entropy", "varifocal" if has_constants else "focal")
    return arguments | {
        "matches": draw.indices(queries + 1, layers, images, arguments["labels"].shape[1]) - 1,
        "class_loss": class_loss,
        "alpha": draw.choice(0.25, 0.75, -1.0 if class_loss == "focal" else 1.0),
        "detach_focus": draw.choice(False, has_constants),
        "background_weight": draw.choice(0.1, 1.0),
    }


def filled(name, value, **others):
    return lambda a: {name: torch.full_like(a[name], value), **others}


def record(name, bad_inputs, **fields):
    return Record(
        name=name,
        reference=definition_of(name),
        data=("logits",),
        coordinates=("boxes", "truth"),
        result_dtypes=lambda a: (compute_dtype(a["logits"], a["boxes"], a["truth"]),),
        bad_inputs=(
            BadInput("one layer", lambda a: {"logits": a["logits"][0]}, r"logits must have shape \[L, B, Q, C\]"),
            BadInput("no class", lambda a: {"logits": a["logits"][..., :0]}, "logits must have a class"),
            BadInput("short boxes", lambda a: {"boxes": a["boxes"][..., :3]}, "boxes must have shape"),
            BadInput("flat truth", lambda a: {"truth": a["truth"][0]}, r"truth must have shape \[B, T, 4\]"),
            BadInput("few labels", lambda a: {"labels": a["labels"][:, 1:]}, "labels must have shape"),
            BadInput("floating labels", lambda a: {"labels": a["labels"].float()}, "labels must be of an integer type"),
            BadInput("alpha above 1", {"alpha": 1.5}, "alpha must be from 0 to 1, got 1.5"),
            BadInput("NaN gamma", {"gamma": math.nan}, "gamma must be from 0 to 100, got nan"),
            *bad_inputs,
        ),
        **fields,
    )


RECORDS = [
    record(
        "detr_matching_cost",
        schemas=(
            "mylib::detr_matching_cost(Tensor logits, Tensor boxes, Tensor truth, Tensor labels, Tensor? counts=None, "
            'str class_cost="focal", float class_weight=1., float l1_weight=1., float giou_weight=1., '
            "float alpha=0.25, float gamma=2., float eps=0.) -> Tensor",
        ),
        sample=cost_sample,
        discrete=("labels", "counts"),
        bad_inputs=(
            BadInput("unknown cost", {"class_cost": "l2"}, "class_cost must be 'focal' or 'softmax', got 'l2'"),
            BadInput("negative weight", {"l1_weight": -1.0}, "l1_weight must be from 0 to"),
            BadInput("large label", filled("labels", 99, counts=None), r"labels must be from 0 to \d+, got 99", True),
            BadInput("large count", lambda a: {"counts": a["labels"][:, 0] * 0 + 99}, "counts must be from 0 to", True),
        ),
    ),
    record(
        "detr_losses",
        schemas=(
            "mylib::detr_losses(Tensor logits, Tensor boxes, Tensor truth, Tensor labels, Tensor matches, "
            'str class_loss="focal", float alpha=0.25, float gamma=2., bool detach_focus=False, '
            "float background_weight=0.10000000000000001, float eps=0.) -> Tensor",
            "mylib::_detr_losses_backward(Tensor grad, Tensor logits, Tensor boxes, Tensor truth, Tensor labels, "
            "Tensor matches, str class_loss, float alpha, float gamma, bool detach_focus, float background_weight, "
            "float eps, bool[2] needed) -> Tensor[]",
        ),
        sample=loss_sample,
        discrete=("labels", "matches"),
        differentiable=("logits", "boxes"),
        bad_inputs=(
            BadInput("unknown loss", {"class_loss": "l2"}, "class_loss must be 'focal', 'varifocal' or"),
            BadInput("one layer's matches", lambda a: {"matches": a["matches"][0]}, "matches must have shape"),
            BadInput("large match", filled("matches", 99), r"matches must be from -1 to \d+, got 99", True),
            BadInput("negative label", filled("labels", -1), r"labels must be from 0 to \d+, got -1", True),
        ),
    ),
]
