"""Every reason for which a result may differ from its reference by more than the tolerance.

A comparison asks `allows` before it excuses anything. test/fuzz/test_allowances.py withdraws each allowance in turn,
and fails if its witness passes without it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Allowance:
    reason: str
    witness: tuple[str, int]
    """An operator, and the first of some calls of the fuzzer among which one needs the allowance."""
    operators: tuple[str, ...] | None = None
    """None for all."""


OVERLAPS = ("generalized_box_iou", "distance_box_iou", "complete_box_iou", "box_probiou")
BOX_LOSSES = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss", "box_iou_rotated_loss")
WEIGHTED_SUMS = (
    *("roi_align", "roi_align_rotated", "ps_roi_align", "ps_roi_pool", "multiscale_roi_align"),
    *("deform_conv2d", "ms_deform_attn", "point_sample"),
    *("resize_masks", "assemble_masks", "paste_masks", "assembled_mask_loss"),
)

ALLOWANCES = {
    "cancellation": Allowance(
        "A small sum of larger terms has the rounding of those terms. It may be off by as much as the reference moves "
        "when each input moves by a quarter of the tolerance, but out of a hostile value's reach by no more than the "
        "tolerance itself.",
        ("roi_align", 0),
    ),
    "one less": Allowance(
        "The result is 1 less a number that may be near 1, so it has a few roundings of 1 however small it is.",
        ("box_probiou", 0),
        (*OVERLAPS, *BOX_LOSSES),
    ),
    "faint overlap": Allowance(
        "The gradient of a ProbIoU near 0 has a factor that the definition finds as 1 plus a number near -1.",
        ("box_probiou", 122),
        ("box_probiou",),
    ),
    "undecided": Allowance(
        "A value within rounding of a threshold or of a rival may fall either way. The record says which ones are.",
        ("resize_argmax", 0),
    ),
    "documented accuracy": Allowance(
        "The operator's page states a coarser accuracy, which is the record's `tolerance`.",
        ("deform_conv2d", 0),
    ),
    "huge term": Allowance(
        "Within the reach of a huge value, a weighted sum has the rounding of that value, even where its weight is 0.",
        ("deform_conv2d", 0),
        WEIGHTED_SUMS,
    ),
    "NaN for infinity": Allowance(
        "Whether infinities meet a 0 or each other depends on the order of a sum, so NaN and infinity count as alike.",
        ("deform_conv2d", 0),
    ),
    "overflow": Allowance(
        "A partial sum or a ratio may overflow in one order and not in another. Within the reach of such a value, only "
        "elements that are finite on both sides are compared.",
        ("box_iou", 0),
    ),
    "no derivative": Allowance(
        "There is no gradient at a point that is not finite, so there too only finite elements are compared.",
        ("box_iou", 0),
    ),
    "vanishing gradient": Allowance(
        "A huge box's gradient is a difference of terms near 1 over its size, which may be all rounding. It is held "
        "to the scale of the largest ordinary box's.",
        ("generalized_box_iou_loss", 0),
    ),
    "whole point": Allowance(
        "One coordinate that is not finite spoils the gradient of its whole point.",
        ("point_sample", 0),
    ),
    "whole box": Allowance(
        "A hostile value that reaches one number of a box's gradient reaches all of it.",
        ("box_iou", 0),
    ),
}


def allows(name: str, operator: str) -> bool:
    operators = ALLOWANCES[name].operators
    return operators is None or operator in operators
