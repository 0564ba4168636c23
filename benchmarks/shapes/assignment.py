"""Random calls of DETR's matching and losses."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from benchmarks.cases import detr
from benchmarks.shapes.boxes import by_definition
from benchmarks.shapes.dice import Dice, Draws, Trial, afford, describe
from mylib import ops
from mylib.ops._definition import definition_of


def linear_assignment(dice: Dice) -> Trial:
    problems, queries = dice.size(200), dice.size(1000)
    most = dice.size(queries)
    afford(4 * problems * queries * most)
    case = detr.linear_assignment(problems, queries, most)
    assert case.reference
    return Trial(f"{problems} problems of {queries} by up to {most}", partial(case.run, ops), case.reference)


def decoder_outputs(dice: Dice) -> tuple[detr.Batch, str]:
    images, layers, queries = dice.size(16), dice.size(7), dice.size(900)
    most = dice.size(min(queries, 200))
    afford(images * layers * queries * max(80, 10 * most))
    batch = detr.decoder_outputs(images, layers, queries, most)
    return batch, f"{describe(batch[0])}, up to {most} objects"


def detr_matching_cost(dice: Dice) -> Trial:
    batch, text = decoder_outputs(dice)
    return by_definition("detr_matching_cost", text, *batch)


def detr_losses(dice: Dice) -> Trial:
    batch, text = decoder_outputs(dice)
    logits, boxes, truth, labels, counts = batch
    rest = truth, labels, ops.linear_assignment(ops.detr_matching_cost(*batch), counts)

    def losses(function: Callable[..., Tensor], *data: Tensor) -> Tensor:
        return function(*data, *rest)

    ours, plain = partial(losses, ops.detr_losses), partial(losses, definition_of("detr_losses"))
    return dice.trial(text, ours, plain, logits, boxes)


DRAWS: Draws = {draw.__name__: draw for draw in (linear_assignment, detr_matching_cost, detr_losses)}
