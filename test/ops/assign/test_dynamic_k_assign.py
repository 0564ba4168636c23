import math

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw, all_records
from torch.nn import functional

from mylib import ops

RECORD = all_records()["dynamic_k_assign"]


def one_image(scores, boxes, points, strides, truth, labels, centres, rule, topk, radius, iou_weight, class_weight):
    """With the whole table of anchors, boxes and classes, and a loop over the boxes."""
    offsets, strides = points[:, None] - centres, strides.view(len(points), 1, -1)
    inside = ((points[:, None] > truth[:, :2]) & (points[:, None] < truth[:, 2:])).all(2)
    ious, scores = torchvision.ops.box_iou(boxes, truth), scores[:, None].expand(-1, len(truth), -1)
    targets = functional.one_hot(labels, scores.shape[2]).to(scores).expand_as(scores)
    if rule == "simota":
        near = (offsets.abs() < radius * strides).all(2)
        of_classes = functional.binary_cross_entropy(scores, targets, reduction="none")
        of_places, inside = 1e5 * ~(inside & near), inside | near
    else:
        targets = targets * ious[..., None]
        of_classes = functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        of_classes = of_classes * (targets - scores.sigmoid()) ** 2
        of_places = 10 ** (offsets.norm(dim=2) / strides[..., 0] - radius)
    costs = class_weight * of_classes.sum(2) - iou_weight * (ious + 1e-7).log() + of_places
    candidates, claims = inside.any(1).nonzero()[:, 0].tolist(), {}
    for box, (its_ious, its_costs) in enumerate(zip(ious.T.tolist(), costs.T.tolist(), strict=True)):
        count = max(1, int(sum(sorted((its_ious[anchor] for anchor in candidates), reverse=True)[:topk])))
        for anchor in sorted(candidates, key=its_costs.__getitem__)[:count]:
            claims[anchor] = costs[anchor].argmin().item() if anchor in claims else box
    return {anchor: (box, ious[anchor, box].item()) for anchor, box in claims.items()}


@settings(max_examples=30)
@given(seed=st.integers(0, 10_000), anchors=st.sampled_from([None, 600]))
def test_agrees_with_the_whole_table(seed, anchors):
    given = RECORD.sample(Draw(seed, count=anchors))
    options = [given[name] for name in ("rule", "topk", "radius", "iou_weight", "class_weight")]
    for image, (matches, ious) in enumerate(zip(*ops.dynamic_k_assign(**given), strict=True)):
        rows = torch.arange(given["truth"].shape[1])
        rows = rows if given["valid"] is None else rows[given["valid"][image]]
        truth, labels = given["truth"][image, rows], given["labels"][image, rows]
        centres = (truth[:, :2] + truth[:, 2:]) / 2 if given["centres"] is None else given["centres"][image, rows]
        anchors = given["scores"][image], given["boxes"][image], given["points"], given["strides"]
        expected = one_image(*anchors, truth, labels, centres, *options) if len(rows) else {}
        assert (matches >= 0).nonzero()[:, 0].tolist() == sorted(expected) and not ious[matches < 0].any()
        for anchor, (box, iou) in expected.items():
            assert matches[anchor] == rows[box] and ious[anchor].item() == pytest.approx(iou)


def equal_anchors(device, count=4):
    """They all lie in the one true box, and predict it with an IoU of 0.625."""
    truth, boxes = torch.tensor([[[0.0, 0, 8, 8]]]), torch.tensor([0.0, 0, 8, 5]).repeat(1, count, 1)
    given = torch.full((1, count, 2), 0.5), boxes, torch.full((count, 2), 4.0), torch.ones(count), truth
    return [tensor.to(device) for tensor in (*given, torch.tensor([[1]]))]


@pytest.mark.parametrize("rule", ["simota", "rtmdet"])
@pytest.mark.parametrize("function", [ops.dynamic_k_assign, RECORD.definition], ids=["kernel", "definition"])
class TestEdges:
    def test_the_lowest_index_wins_among_anchors_and_among_boxes(self, function, rule, device):
        *anchors, truth, labels = equal_anchors(device)
        matches, ious = function(*anchors, truth.repeat(1, 2, 1), labels.repeat(1, 2), rule=rule)
        assert matches.tolist() == [[0, 0, -1, -1]] and ious.tolist() == [[0.625, 0.625, 0, 0]]

    def test_a_nan_costs_only_its_own_anchor(self, function, rule, device):
        arguments = equal_anchors(device, 5)
        arguments[0][0, 0, 0] = arguments[1][0, 2, 1] = math.nan
        assert function(*arguments, rule=rule)[0].tolist() == [[-1, 0, -1, 0, -1]]

    def test_without_objects_or_candidates_all_is_background(self, function, rule, device):
        *anchors, truth, labels = equal_anchors(device)
        for objects in [(truth[:, :0], labels[:, :0]), (truth + 100, labels), (truth, labels + 9, labels < 0)]:
            matches, ious = function(*anchors, *objects, rule=rule)
            assert (matches == -1).all() and not ious.any()
