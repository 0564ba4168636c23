"""The CUDA paths on binary masks that small samples miss: several rounds, and components that many threads join."""

import math

import pytest
import torch
from records import Draw, assert_identical
from records._binary_masks import random_masks, tangled_masks

from emulator import ASCENDING, DESCENDING, SHUFFLED, cuda_kernels
from mylib import ops

in_every_order = pytest.mark.parametrize("order", [ASCENDING, DESCENDING, SHUFFLED])


def as_on_the_cpu(function, *arguments, order=SHUFFLED):
    with cuda_kernels(order) as log:
        actual = function(*arguments)
    assert log.calls
    assert_identical(actual, function(*arguments))
    return actual


@in_every_order
def test_a_chain_across_rounds_in_which_every_other_mask_survives(order):
    starts, x = torch.arange(259)[:, None, None], torch.arange(262)
    masks = (starts <= x) & (x < starts + 4)
    scores, classes = torch.ones(259), (starts.flatten() + 9) // 20  # the last of the first round is kept
    kept = as_on_the_cpu(ops.mask_nms, masks, scores, 0.5, classes, order=order)
    assert 255 in kept and 256 not in kept and 257 in kept


@pytest.mark.parametrize("threshold", [-0.5, 0, math.nan])
def test_awkward_scores_and_thresholds(threshold):
    draw = Draw(0)
    scores = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1])[draw.indices(7, 30)]
    as_on_the_cpu(ops.mask_nms, random_masks(draw, 30, (5, 9)), scores, threshold)


def test_masks_of_more_words_than_a_block_has_threads():
    masks = random_masks(Draw(3), 3, (70, 131))
    as_on_the_cpu(ops.mask_iou, masks, masks)
    as_on_the_cpu(ops.masks_to_boxes, masks)


@in_every_order
@pytest.mark.parametrize("connectivity", [4, 8])
def test_components_that_join_late(order, connectivity):
    noise = Draw(order).uniform(0, 1, 4, 33, 48) < torch.tensor([0.3, 0.45, 0.62, 1]).view(-1, 1, 1)
    as_on_the_cpu(ops.connected_components, torch.cat([tangled_masks(33, 48), noise]), connectivity, order=order)


@pytest.mark.parametrize("shape", [(2, 0, 4), (2, 4, 0), (2, 1, 1), (2, 40, 1)])
def test_few_pixels_or_none(shape):
    masks = torch.full(shape, -0.5)
    as_on_the_cpu(ops.masks_to_boxes, masks)
    as_on_the_cpu(ops.mask_iou, masks, masks)
    as_on_the_cpu(ops.mask_nms, masks, torch.ones(2), 0.5)
    as_on_the_cpu(ops.connected_components, masks)
