"""Every reason for which a result may differ from its reference by more than the tolerance.

A comparison excuses only what it finds here. test/fuzz/test_allowances.py withdraws each allowance in turn,
and fails if its witness passes without it.
"""

ALLOWANCES = {
    "cancellation": (
        "A small sum of larger terms has the rounding of those terms. It may be off by as much as the reference moves "
        "when each input moves by a quarter of the tolerance, but out of a hostile value's reach by no more than the "
        "tolerance itself. ProbIoU, which is 1 less a root, may also be off by one rounding of 1."
    ),
    "undecided": (
        "A value within rounding of a threshold or of a rival may fall either way. The record says which ones are."
    ),
    "documented accuracy": ("The operator's page states a coarser accuracy, which is the record's `tolerance`."),
    "NaN for infinity": (
        "Whether infinities meet a 0 or each other depends on the order of a sum, so NaN and infinity count as alike."
    ),
    "overflow": (
        "A partial sum or a ratio may overflow in one order and not in another. Within the reach of such a value, only "
        "elements that are finite on both sides are compared."
    ),
    "no derivative": (
        "There is no gradient at a point that is not finite, so there too only finite elements are compared."
    ),
    "vanishing gradient": (
        "A box's gradient is a difference of terms near 1 over its size. For a huge box, or where it should be 0, that "
        "may be all rounding. It is held to the scale of the largest ordinary box's."
    ),
    "whole point": ("One coordinate that is not finite spoils the gradient of its whole point."),
    "whole box": ("A hostile value that reaches one number of a box's gradient reaches all of it."),
}
