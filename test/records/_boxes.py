"""Samples, bad inputs and textbook formulas for the operators on pairs of boxes."""

import math

import torch
from torch import Tensor

from records import BadInput, Draw, Record
from records._nms import detections
from records._rotated import rotated_detections

NONE_MEAN_SUM = ("none", "none", "mean", "sum")


def two_lists(draw: Draw, columns: int, paired: bool) -> dict:
    """Boxes around the same few objects, so that many pairs overlap. Some samples have batch dimensions."""
    count, others = draw.count_up_to(2, 20, 12_000 if paired else 400), draw.extent(2, 20, 700)
    batches = draw.choice(((), ()), ((), ()), ((), ()), ((2,), (2,)), ((2,), ()), ((1,), (2, 1)))
    if draw.size == "tiny":  # whole Hessians are made of these
        batches = ((), ())
    shapes = [(*batches[0], count, columns), (*batches[1], count if paired else others, columns)]
    rows = [math.prod(shape[:-1]) for shape in shapes]
    boxes = (detections if columns == 4 else rotated_detections)(draw, sum(rows), 60)
    return {f"boxes{i + 1}": part.reshape(shapes[i]).clone() for i, part in enumerate(boxes.split(rows))}


def pair_record(name: str, options: str, columns: int, bad_inputs: tuple[BadInput, ...] = (), **fields) -> Record:
    arguments, good = f"Tensor boxes1, Tensor boxes2, {options}", torch.ones(3, 5, columns)
    return Record(
        name=name,
        schemas=(
            f"mylib::{name}({arguments}) -> Tensor",
            f"mylib::_{name}_backward(Tensor grad, {arguments}, bool[2] needed=[True, True]) -> Tensor[]",
        ),
        data=("boxes1", "boxes2"),
        differentiable=("boxes1", "boxes2"),
        boxes=("boxes1", "boxes2"),
        result_dtypes=lambda a: (torch.promote_types(a["boxes1"].dtype, torch.float32),),
        bad_inputs=(
            BadInput("short rows", {"boxes1": good[..., :3]}, rf"boxes1 must have shape \[\.\.\., N, {columns}\]"),
            BadInput("a number", {"boxes2": torch.tensor(1.0)}, r"boxes2 must have shape .* got \[\]"),
            BadInput("other batches", {"boxes1": good, "boxes2": good[:2]}, "boxes1 and boxes2 must .* broadcast"),
            BadInput("boolean boxes", lambda a: {"boxes1": a["boxes1"].bool()}, "boxes1 must be .* got Bool"),
            *bad_inputs,
        ),
        **fields,
    )


BAD_EPS = BadInput("negative eps", {"eps": -1.0}, "eps must be finite and at least 0, got -1")
BAD_REDUCTION = BadInput("unknown reduction", {"reduction": "max"}, "reduction must be .* got 'max'")
EPS = "float eps=9.9999999999999995e-08"


def plain_probiou(first: Tensor, second: Tensor, eps: float = 0.0, variance_floor: float = 0.0) -> Tensor:
    """From the covariance matrices, in float64. The boxes broadcast."""

    def covariance(boxes):
        cos, sin = boxes[..., 4].deg2rad().cos(), boxes[..., 4].deg2rad().sin()
        axes = torch.stack([cos, sin, -sin, cos], -1).unflatten(-1, (2, 2))
        return axes @ torch.diag_embed(boxes[..., 2:4] ** 2 / 12 + variance_floor) @ axes.mT

    def determinant(m):
        return m[..., 0, 0] * m[..., 1, 1] - m[..., 0, 1] ** 2

    first, second = first.double(), second.double()
    one, other = covariance(first), covariance(second)
    both, (dx, dy) = one + other, (first - second)[..., :2].unbind(-1)
    form = both[..., 1, 1] * dx**2 - 2 * both[..., 0, 1] * dx * dy + both[..., 0, 0] * dy**2
    stretch = determinant(both) / (4 * (determinant(one) * determinant(other)).sqrt() + eps)
    distance = form / (determinant(both) + eps) / 4 + (stretch + eps).log() / 2
    return 1 - (eps - (-distance.clamp(min=eps)).expm1()).sqrt()
