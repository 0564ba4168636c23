"""DETR's cost and losses against torch's and torchvision's own functions, one image and layer at a time."""

import math

import pytest
import torch
import torchvision.ops as tv
from records import Draw
from records.detr import predictions_and_objects
from torch.nn import functional

from mylib import ops


def scene(seed, device):
    arguments = predictions_and_objects(Draw(seed), queries=(60, 5, 9)[seed], objects=(11, 8, 0)[seed])
    return [arguments[name].to(device) for name in ("logits", "boxes", "truth", "labels")]


def corners(boxes):
    return tv.box_convert(boxes, "cxcywh", "xyxy")


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
@pytest.mark.parametrize("seed", range(3))
def test_the_cost_of_each_image(seed, class_cost, device):
    logits, boxes, truth, labels = scene(seed, device)
    costs = ops.detr_matching_cost(logits, boxes, truth, labels, None, class_cost, 2.0, 5.0, 3.0)
    if class_cost == "focal":
        present, absent = (tv.sigmoid_focal_loss(logits, torch.full_like(logits, target)) for target in (1, 0))
    of_class = present - absent if class_cost == "focal" else -logits.softmax(3)
    for image, (objects, classes) in enumerate(zip(truth, labels, strict=True)):
        giou = tv.generalized_box_iou(corners(boxes[-1, image]), corners(objects))
        expected = 2 * of_class[-1, image][:, classes] + 5 * torch.cdist(boxes[-1, image], objects, 1) - 3 * giou
        torch.testing.assert_close(costs[-1, image], expected, rtol=0, atol=1e-2 if class_cost == "focal" else 1e-12)


def plain_losses(logits, boxes, truth, labels, matches, class_loss, detach_focus):
    image, target = (matches >= 0).nonzero(as_tuple=True)
    query = matches[image, target]
    mine, theirs, classes = boxes[image, query], truth[image, target], labels[image, target]
    present = torch.zeros_like(logits).index_put((image, query, classes), logits.new_ones(()))
    if class_loss == "cross_entropy":
        wanted = torch.full_like(logits[..., 0], logits.shape[2] - 1, dtype=torch.long).index_put(
            (image, query), classes
        )
        weights = functional.pad(logits.new_ones(logits.shape[2] - 1), (0, 1), value=0.1)
        of_class = functional.cross_entropy(logits.transpose(1, 2), wanted, weights, reduction="sum")
    elif class_loss == "focal":
        of_class = tv.sigmoid_focal_loss(logits, present, 0.25, 1.5, "sum")
    else:
        aims = present.index_put((image, query, classes), tv.box_iou(corners(mine), corners(theirs)).diag().detach())
        focus = (logits.detach() if detach_focus else logits).sigmoid() ** 1.5
        entropies = functional.binary_cross_entropy_with_logits(logits, aims, reduction="none")
        of_class = (entropies * (aims + 0.25 * focus * (1 - present))).sum()
    giou = tv.generalized_box_iou_loss(corners(mine), corners(theirs), "sum", eps=0)
    return torch.stack([of_class, (mine - theirs).abs().sum(), giou])


@pytest.mark.parametrize(
    ("class_loss", "detach_focus"),
    [("cross_entropy", False), ("focal", False), ("varifocal", False), ("varifocal", True)],
)
@pytest.mark.parametrize("seed", range(3))
def test_the_losses_and_gradients_of_each_layer(seed, class_loss, detach_focus, device):
    logits, boxes, truth, labels = scene(seed, device)
    leaves = logits.requires_grad_(), boxes.requires_grad_()
    matches = ops.linear_assignment(ops.detr_matching_cost(logits, boxes, truth, labels))
    actual = ops.detr_losses(logits, boxes, truth, labels, matches, class_loss, gamma=1.5, detach_focus=detach_focus)
    layers = zip(logits, boxes, matches, strict=True)
    expected = torch.stack([plain_losses(a, b, truth, labels, m, class_loss, detach_focus) for a, b, m in layers])
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, upstream) for result in (actual, expected)))


@pytest.mark.parametrize("gamma", [2.0, 1.5, 0.0])
def test_a_perfect_prediction_has_no_loss_whatever_the_padding_and_the_other_boxes_hold(gamma, device):
    box, spoilt = [0.5, 0.5, 0.25, 0.5], [math.nan] * 4
    logits = torch.tensor([[[[-math.inf, math.inf], [-1e30, -math.inf]]]], device=device, requires_grad=True)
    boxes = torch.tensor([[[box, spoilt]]], device=device, requires_grad=True)
    objects = (torch.tensor(values, device=device) for values in ([[box, spoilt]], [[1, 99]], [[[0, -1]]]))
    losses = ops.detr_losses(logits, boxes, *objects, gamma=gamma)
    losses.sum().backward()
    assert not losses.any() and not logits.grad.any() and not boxes.grad.any()
