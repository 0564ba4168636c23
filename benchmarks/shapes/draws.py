"""One random call of each operator. To add an operator, write a function of a `Dice` in its family's module."""

import torch

from benchmarks.shapes import assignment, boxes, features, masks
from benchmarks.shapes.dice import Dice, TooLargeError, Trial

DRAWS = features.DRAWS | boxes.DRAWS | assignment.DRAWS | masks.DRAWS


def trial_of(operator: str, seed: int) -> Trial:
    dice = Dice(seed)
    torch.manual_seed(seed)
    while True:
        try:
            return DRAWS[operator](dice)
        except TooLargeError:
            continue
