"""A million boxes, in scenes whose exact answer is cheap to know. Quadratic time would take hours here."""

import pytest
import torch
import torchvision
from records import Draw
from records._nms import iou_with
from records._scenes import SCENES

from mylib import ops

MILLION = 1_000_000


def copies(device, scene, boxes_per_copy):
    """A small scene of whole numbers, the same at a million boxes' worth of places, and their tied scores."""
    draw = Draw(0)
    boxes, scores = SCENES[scene](draw, boxes_per_copy).round().double(), draw.normal(boxes_per_copy)
    place = torch.arange(MILLION // boxes_per_copy)
    shifts = torch.stack([place % 64, place // 64], 1).repeat(1, 2) * 40_000
    everywhere = (boxes + shifts[:, None]).flatten(0, 1).float()
    return boxes.float(), scores.float(), everywhere.to(device), scores.float().repeat(len(place)).to(device)


def in_every_copy(kept, boxes_per_copy):
    return (kept[:, None] + torch.arange(0, MILLION, boxes_per_copy)).flatten()


@pytest.mark.parametrize(
    ("scene", "threshold"), [("spread", 0.5), ("spread", 0.0), ("mixed_sizes", 0.3), ("slivers", 0.5)]
)
def test_spread_out(device, scene, threshold):
    boxes, scores, all_boxes, all_scores = copies(device, scene, 2000)
    expected = in_every_copy(torchvision.ops.nms(boxes, scores, threshold), 2000)
    assert torch.equal(ops.nms(all_boxes, all_scores, threshold).cpu(), expected)


def test_rotated(device):
    boxes, scores, all_boxes, all_scores = copies(device, "spread", 2000)
    centred = torchvision.ops.box_convert(all_boxes, "xyxy", "cxcywh")
    on_their_side = torch.cat([centred[:, [0, 1, 3, 2]], centred.new_full((MILLION, 1), 90)], 1)
    expected = in_every_copy(torchvision.ops.nms(boxes, scores, 0.3), 2000)
    assert torch.equal(ops.nms_rotated(on_their_side, all_scores, 0.3).cpu(), expected)


def test_piled_on_one_spot(device):
    boxes = SCENES["piled"](Draw(0), MILLION).float()
    remaining, expected = torch.arange(MILLION), []
    while len(remaining):
        expected.append(remaining[0].item())
        remaining = remaining[iou_with(boxes[expected[-1]], boxes[remaining]) <= 0.5]
    assert ops.nms(boxes.to(device), torch.ones(MILLION, device=device), 0.5).tolist() == expected


def test_a_hundred_thousand_classes(device):
    boxes, scores, _, all_scores = copies(device, "piled", 10)
    idxs = (torch.arange(MILLION, device=device) // 10) * 1_000_003
    kept = ops.batched_nms(boxes.repeat(MILLION // 10, 1).to(device), all_scores, idxs, 0.3)
    assert torch.equal(kept.cpu(), in_every_copy(torchvision.ops.nms(boxes, scores, 0.3), 10))


def test_soft_nms_spread_out():
    boxes, scores, all_boxes, all_scores = copies("cpu", "spread", 2000)
    kept, lowered = ops.soft_nms(boxes, scores)
    all_kept, all_lowered = ops.soft_nms(all_boxes, all_scores)
    assert torch.equal(all_kept, in_every_copy(kept, 2000))
    assert torch.equal(all_lowered, lowered.repeat_interleave(MILLION // 2000))
