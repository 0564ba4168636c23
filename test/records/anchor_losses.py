import math

import torch

from mylib.ops._definition import compute_dtype, definition_of
from records import BadInput, Draw, Record, tensors_in


class Batch:
    """The sizes and the assignment of a sample."""

    def __init__(self, draw: Draw, most_anchors: tuple[int, int, int] = (3, 40, 5000), share: float = 0.6):
        self.draw, self.anchors = draw, draw.count_up_to(*most_anchors)
        self.images, self.objects = draw.extent(2, 3, 4), draw.extent(2, 5, 12)
        self.shape = self.images, self.anchors
        self.matches = draw.indices(self.objects, *self.shape).where(draw.uniform(0, 1, *self.shape) < share, -1)
        self.weights = draw.uniform(0, 1, *self.shape)

    def predictions(self, *sizes):
        """As a convolution gives them, with the anchors last in memory, or contiguous."""
        values = 2 * self.draw.normal(self.images, *sizes, self.anchors).movedim(-1, 1)
        return self.draw.choice(values, values.contiguous())

    def boxes(self, count, rotated):
        centres, sides = (self.draw.uniform(low, 20, self.images, count, 2) for low in (8, 4))
        if rotated:
            return torch.cat([centres, sides, self.draw.uniform(-200, 200, self.images, count, 1)], 2)
        return torch.cat([centres - sides / 2, centres + sides / 2], 2)

    def strides(self):
        return self.draw.choice(None, self.draw.uniform(0.7, 2, self.anchors))


def classes(draw: Draw) -> dict:
    batch, count = Batch(draw), draw.extent(4, 37, 40)
    return {
        "logits": batch.predictions(count),
        "labels": draw.indices(count, batch.images, batch.objects),
        "matches": batch.matches,
        "weights": batch.weights,
        "class_weights": draw.choice(None, None, draw.uniform(0, 2, count)),
    }


def boxes(draw: Draw) -> dict:
    batch, rotated = Batch(draw), draw.choice(False, True)
    return {
        "boxes": batch.boxes(batch.anchors, rotated),
        "truth": batch.boxes(batch.objects, rotated),
        "matches": batch.matches,
        "weights": batch.weights,
        "strides": batch.strides(),
        "variance_floor": draw.choice(0.0, 0.5),
    }


def distributions(draw: Draw) -> dict:
    batch = Batch(draw)
    return {
        "logits": batch.predictions(4, 1 + draw.extent(3, 16, 16)),
        "points": draw.uniform(8, 20, batch.anchors, 2),
        "truth": batch.boxes(batch.objects, rotated=draw.choice(False, True)),
        "matches": batch.matches,
        "weights": batch.weights,
        "strides": batch.strides(),
    }


def masks(draw: Draw) -> dict:
    batch, overlap = Batch(draw, (3, 5, 60)), draw.choice(False, True)
    channels, height, width = draw.extent(2, 35, 16), draw.extent(3, 11, 40), draw.extent(4, 21, 40)
    count = batch.images if overlap else draw.extent(2, 4, 9)
    numbers, shares = draw.indices(3, count, height, width), draw.uniform(0, 1, count, height, width)
    return {
        "prototypes": draw.normal(batch.images, channels, height, width),
        "coefficients": batch.predictions(channels) / math.sqrt(channels),
        "truth": draw.boxes(batch.images * batch.objects, height, width).view(batch.images, batch.objects, 4),
        "matches": batch.matches,
        "masks": draw.choice(numbers, numbers.byte(), numbers.float() if overlap else shares, numbers > 0),
        "instances": draw.indices(3 if overlap else count, batch.images, batch.objects),
        "overlap": overlap,
    }


def filled(name, value):
    return lambda a: {"matches": torch.zeros_like(a["matches"])} | {name: torch.full_like(a[name], value)}


def last_dropped(name):
    return lambda a: {name: a[name][..., :-1]}


BAD_MATCHES = (
    BadInput("few matches", last_dropped("matches"), "matches must have shape"),
    BadInput("floating matches", lambda a: {"matches": a["matches"].float()}, "matches must be of an integer type"),
    BadInput("large match", filled("matches", 9), r"matches must be from -1 to \d, got 9", needs_values=True),
    BadInput("match of -2", filled("matches", -2), r"matches must be from -1 to \d, got -2", needs_values=True),
)
BAD_WEIGHTS = BadInput("few weights", last_dropped("weights"), "weights must have shape")
BAD_STRIDES = BadInput("few strides", {"strides": torch.ones(4)}, r"strides must have shape \[5\]")


def record(name, sample, required, optional, differentiable, **fields):
    plain = ", ".join(argument.partition("=")[0] for argument in (required, *optional))
    floating = {*differentiable, *fields["coordinates"]}
    return Record(
        name=name,
        schemas=(
            f"mylib::{name}({', '.join([required, *optional])}) -> Tensor",
            f"mylib::_{name}_backward(Tensor grad, {plain}, bool[{len(differentiable)}] needed) -> Tensor[]",
        ),
        sample=sample,
        reference=definition_of(name),
        data=differentiable,
        differentiable=differentiable,
        result_dtypes=lambda arguments: (compute_dtype(*tensors_in(arguments, floating)),),
        **fields,
    )


RECORDS = [
    record(
        "anchor_class_loss",
        classes,
        "Tensor logits, Tensor labels, Tensor matches, Tensor weights",
        ["Tensor? class_weights=None"],
        ("logits",),
        coordinates=("weights", "class_weights"),
        discrete=("labels", "matches"),
        bad_inputs=(
            *BAD_MATCHES,
            BAD_WEIGHTS,
            BadInput("one image", lambda a: {"logits": a["logits"][0]}, r"logits must have shape \[B, A, C\]"),
            BadInput("no class", lambda a: {"logits": a["logits"][..., :0]}, "logits must have at least 1 classes"),
            BadInput("many class weights", {"class_weights": torch.ones(99)}, "class_weights must have shape"),
            BadInput("large label", filled("labels", 99), r"labels must be from 0 to \d+, got 99", needs_values=True),
            BadInput("negative label", filled("labels", -1), "labels must be from 0 to", needs_values=True),
        ),
    ),
    record(
        "anchor_box_loss",
        boxes,
        "Tensor boxes, Tensor truth, Tensor matches, Tensor weights",
        ["Tensor? strides=None", "float variance_floor=0."],
        ("boxes",),
        coordinates=("truth", "weights", "strides"),
        discrete=("matches",),
        boxes=("boxes", "truth"),
        finite_differences=False,  # the complete IoU holds the aspect's weight constant
        bad_inputs=(
            *BAD_MATCHES,
            BAD_WEIGHTS,
            BAD_STRIDES,
            BadInput("short boxes", lambda a: {"boxes": a["boxes"][..., :3]}, "boxes must have 4 or 5 columns, got 3"),
            BadInput("short truth", last_dropped("truth"), "truth must have shape"),
            BadInput("negative floor", {"variance_floor": -1.0}, "variance_floor must be finite and not negative"),
        ),
    ),
    record(
        "anchor_distribution_loss",
        distributions,
        "Tensor logits, Tensor points, Tensor truth, Tensor matches, Tensor weights",
        ["Tensor? strides=None"],
        ("logits",),
        coordinates=("points", "truth", "weights", "strides"),
        discrete=("matches",),
        bad_inputs=(
            *BAD_MATCHES,
            BAD_WEIGHTS,
            BAD_STRIDES,
            BadInput("flat logits", lambda a: {"logits": a["logits"].flatten(2)}, r"logits must have shape \[B, A, 4"),
            BadInput("three sides", lambda a: {"logits": a["logits"][:, :, :3]}, "logits must have shape"),
            BadInput("one bin", lambda a: {"logits": a["logits"][..., :1]}, "logits must have at least 2 bins"),
            BadInput("short points", last_dropped("points"), r"points must have shape \[5, 2\]"),
        ),
    ),
    record(
        "anchor_mask_loss",
        masks,
        "Tensor prototypes, Tensor coefficients, Tensor truth, Tensor matches, Tensor masks, Tensor instances",
        ["bool overlap=False"],
        ("prototypes", "coefficients"),
        coordinates=("truth",),
        discrete=("matches", "masks", "instances"),
        bad_inputs=(
            *BAD_MATCHES,
            BadInput("few coefficients", last_dropped("coefficients"), "prototypes must have shape"),
            BadInput("narrow masks", last_dropped("masks"), "masks must have shape"),
            BadInput("few instances", last_dropped("instances"), "instances must have shape"),
            BadInput("no such mask", filled("instances", 2**24), "instances must be from 0 to", needs_values=True),
        ),
    ),
]
