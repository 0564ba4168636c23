"""Each loss against the way it is usually written: with dense targets, or on a list of positives."""

import math

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw, all_records, assert_matches, tensors_in
from support.yolo import in_radians, ultralytics_module
from torch.nn import functional

from mylib import ops

NAMES = [f"anchor_{kind}_loss" for kind in ("class", "box", "distribution", "mask")]


def by_dense_targets(logits, labels, matches, weights, class_weights):
    image, anchor = (matches >= 0).nonzero(as_tuple=True)
    targets = torch.zeros_like(logits).index_put(
        (image, anchor, labels[image, matches[image, anchor]]), weights[image, anchor]
    )
    return functional.binary_cross_entropy_with_logits(logits, targets, class_weights, reduction="none").sum(2)


def listed(truth, matches, strides=None):
    """The positive anchors, their true boxes, and their strides as a column."""
    at = (matches >= 0).nonzero(as_tuple=True)
    return (
        at,
        truth[at[0], matches[at]],
        (truth.new_ones(matches.shape[1]) if strides is None else strides)[at[1], None],
    )


def by_listed_boxes(boxes, truth, matches, weights, strides, variance_floor):
    at, wanted, units = listed(truth, matches, strides)
    wanted = torch.cat([wanted[:, :4] / units, wanted[:, 4:]], 1)
    if truth.shape[2] == 4:
        losses = torchvision.ops.complete_box_iou_loss(boxes[at], wanted)
    else:
        probiou = ultralytics_module("utils.metrics").probiou
        losses = 1 - probiou(in_radians(boxes[at]), in_radians(wanted), floor=variance_floor)[:, 0]
    return torch.zeros_like(weights).index_put(at, weights[at] * losses)


def by_two_bins(logits, points, truth, matches, weights, strides):
    at, wanted, units = listed(truth, matches, strides)
    if truth.shape[2] == 4:
        distances = torch.cat([points[at[1]] - wanted[:, :2], wanted[:, 2:] - points[at[1]]], 1)
    else:
        wanted = in_radians(wanted)
        distances = ultralytics_module("utils.tal").rbox2dist(wanted[:, :4], points[at[1]], wanted[:, 4:])
    distances, rows = (distances / units).clamp(0, logits.shape[3] - 1.01), logits[at].mT
    near, far = (functional.cross_entropy(rows, distances.long() + step, reduction="none") for step in (0, 1))
    return torch.zeros_like(weights).index_put(at, weights[at] * near.lerp(far, distances.frac()).mean(1))


def by_each_mask(prototypes, coefficients, truth, matches, masks, instances, overlap):
    losses = 0 * coefficients.sum(2) + 0 * prototypes.sum()
    for image, anchor in (matches >= 0).nonzero().tolist():
        box, instance = truth[image, matches[image, anchor]], instances[image, matches[image, anchor]]
        shape = masks[image] == instance if overlap else masks[instance]
        shape = (shape if shape.is_floating_point() else shape != 0).double()
        logits = torch.tensordot(coefficients[image, anchor], prototypes[image], 1)
        x1, y1, x2, y2 = box.ceil().clamp(min=0).int().tolist()
        pixels = functional.binary_cross_entropy_with_logits(logits, shape, reduction="none")[y1:y2, x1:x2]
        losses[image, anchor] = pixels.sum() / (box[2:] - box[:2]).prod()
    return losses


USUAL_WAYS = dict(zip(NAMES, [by_dense_targets, by_listed_boxes, by_two_bins, by_each_mask], strict=True))


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=15)
@given(seed=st.integers(0, 10_000))
def test_values_and_gradients_are_those_of_the_usual_code(name, seed):
    record = all_records()[name]
    arguments = record.sample(Draw(seed))
    actual, expected = (record.with_gradients(call, arguments) for call in (record.function, USUAL_WAYS[name]))
    assert_matches(actual, expected, 1e-6)


@pytest.mark.parametrize("name", NAMES[:3])
def test_more_anchors_than_one_task_takes(name, device):
    record = all_records()[name]
    for seed in range(3):
        actual = record.with_gradients(record.function, record.arguments(seed, device=device, count=1100))
        expected = record.with_gradients(USUAL_WAYS[name], record.arguments(seed, torch.float64, count=1100))
        assert_matches(actual, expected, 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_without_objects_still_has_gradients(name, device):
    record = all_records()[name]
    arguments = record.arguments(device=device)
    arguments |= {key: arguments[key][:, :0] for key in ("truth", "labels", "instances") if key in arguments}
    arguments["matches"] = torch.full_like(arguments["matches"], -1)
    for function in (record.function, record.definition):
        results = record.with_gradients(function, arguments)
        assert all(result.any() == (name == "anchor_class_loss") for result in results)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_background_may_predict_nan(name, device):
    record = all_records()[name]
    arguments = record.arguments(device=device, count=9)
    expected, background = record.with_gradients(record.function, arguments), arguments["matches"] < 0
    for tensor in tensors_in(arguments, [record.differentiable[-1], "weights"]):
        tensor[background] = math.nan
    assert background.any()
    for function in (record.function, record.definition):
        record.assert_matches(record.with_gradients(function, arguments), expected, arguments)


def test_confident_logits_give_the_limits(device):
    logits = torch.tensor([[[-20.0], [20], [math.inf], [-math.inf], [1e30]]], device=device, requires_grad=True)
    matches = torch.tensor([[-1, 0, 0, -1, -1]], device=device)
    losses = ops.anchor_class_loss(logits, matches.new_zeros(1, 1), matches, torch.ones(1, 5, device=device))
    tiny = math.exp(-20)
    torch.testing.assert_close(losses[0].cpu(), torch.tensor([tiny, tiny, 0, 0, 1e30]), rtol=1e-5, atol=0)
    slopes = torch.autograd.grad(losses.sum(), logits)[0].flatten().cpu()
    torch.testing.assert_close(slopes, torch.tensor([tiny, -tiny, 0, 0, 1]), rtol=1e-5, atol=0)


def test_class_weights_that_would_learn_are_refused():
    arguments = all_records()["anchor_class_loss"].arguments()
    arguments["class_weights"] = torch.ones(arguments["logits"].shape[2], requires_grad=True)
    with pytest.raises(ValueError, match="class_weights must not require a gradient"):
        ops.anchor_class_loss(**arguments)
