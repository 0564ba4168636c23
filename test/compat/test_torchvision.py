"""torchvision's overlaps, losses, matching, pasting and post-processing give their own results under the switch."""

import copy
import pickle

import pytest
import torch
from support import torchscript
from support.switched import assert_left_alone, assert_switched
from torch import nn
from torchvision import ops as tv
from torchvision.models.detection import RetinaNet, _utils, anchor_utils, roi_heads, rpn, ssd

import mylib
from benchmarks.inputs import random_boxes


def boxes(count):
    return random_boxes(count, 90, 120, (8, 60))


def with_gradients(function, *tensors, **options):
    def call():
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        result = function(*leaves, **options)
        return result, torch.autograd.grad(result.sin().sum(), leaves)

    return call


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["", "generalized_", "distance_", "complete_"])
def test_overlaps_and_their_losses(kind, dtype):
    first, second, name = boxes(30).to(dtype), boxes(30).to(dtype), f"{kind}box_iou"
    assert_switched(name, with_gradients(getattr(tv, name), first, second[:11]))
    assert_switched(name, lambda: getattr(tv, name)(first[:0], second))
    for reduction in ("none", "mean", "sum") if kind else ():
        assert_switched(f"{name}_loss", with_gradients(getattr(tv, f"{name}_loss"), first, second, reduction=reduction))


def test_overlaps_of_integers_and_halves_keep_torchvisions_rounding():
    for some in (boxes(5).long(), boxes(5).half()):
        assert_left_alone("not all float32", lambda some=some: tv.box_iou(some, some))


@pytest.mark.skipif(not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="an older torchvision")
@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_rotated_overlaps(fmt):
    turned = torch.cat([20 + 30 * torch.rand(20, 4), 360 * torch.rand(20, 1) - 180], 1)
    turned = tv.box_convert(turned, "cxcywhr", fmt)
    assert_switched("box_iou_rotated", lambda: tv.box_iou(turned[:8], turned[8:], fmt))


def test_focal_loss():
    logits, targets = 4 * torch.randn(20, 7), torch.rand(20, 7).round()
    assert_switched("focal_loss", with_gradients(lambda x: tv.sigmoid_focal_loss(x, targets, 0.4, 1.5, "mean"), logits))
    with mylib.accelerate(), pytest.raises(ValueError, match="Invalid Value for arg 'reduction'"):
        tv.sigmoid_focal_loss(logits, targets, reduction="max")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_masks_to_boxes(dtype):
    masks = (torch.rand(6, 20, 30) > 0.98).to(dtype)
    assert_switched("masks_to_boxes", lambda: (tv.masks_to_boxes(masks), tv.masks_to_boxes(masks[:2, :0])))


def test_pasting():
    masks, places = torch.rand(9, 1, 28, 28), boxes(9)
    for count in (9, 0):
        assert_switched("paste", lambda n=count: roi_heads.paste_masks_in_image(masks[:n], places[:n], (90, 120)))
    assert_left_alone("padding other than 1", lambda: roi_heads.paste_masks_in_image(masks, places, (90, 120), 2))


def proposal_network():
    generator, counts = anchor_utils.AnchorGenerator(), {"training": 9, "testing": 9}
    return rpn.RegionProposalNetwork(generator, rpn.RPNHead(2, 9), 0.6, 0.3, 16, 0.5, counts, counts, 0.7)


def box_heads(most=100):
    return roi_heads.RoIHeads(None, None, None, 0.5, 0.2, 16, 0.25, None, 0.05, 0.5, most)


def backbone():
    layer = nn.Conv2d(3, 4, 8, 8)
    layer.out_channels = 4
    return layer


def retinanet(**options):
    return RetinaNet(backbone(), 5, anchor_generator=anchor_utils.AnchorGenerator(), **options)


def batch():
    targets = [{"boxes": boxes(count), "labels": torch.randint(1, 5, (count,))} for count in (7, 0, 1)]
    return [boxes(400) for _ in targets], targets


def test_matching():
    (anchors, targets), network, heads, detector = batch(), proposal_network(), box_heads(), retinanet()
    truth, labels = ([target[key] for target in targets] for key in ("boxes", "labels"))
    assert_switched("to_anchors", lambda: network.assign_targets_to_anchors(anchors, targets))
    assert_switched("to_proposals", lambda: heads.assign_targets_to_proposals(anchors, truth, labels))

    def loss(logits, codes):
        return sum(detector.compute_loss(targets, {"cls_logits": logits, "bbox_regression": codes}, anchors).values())

    assert_switched("RetinaNet.compute_loss", with_gradients(loss, torch.randn(3, 400, 5), torch.randn(3, 400, 4)))


@pytest.mark.parametrize(
    ("name", "own", "reason"),
    [
        ("proposal_matcher", _utils.SSDMatcher(0.5), "a matcher of its own"),
        ("proposal_matcher", lambda overlaps: overlaps.argmin(0), None),
        ("box_similarity", lambda truth, anchors: (truth[:, :1] - anchors[:, 0]).cos(), "is not the library's own"),
    ],
)
def test_matching_by_other_rules_is_left_alone(name, own, reason):
    (anchors, targets), network = batch(), proposal_network()
    if reason is None:
        own, reason = type("Own", (_utils.Matcher,), {"__call__": staticmethod(own)})(0.5, 0.5), "Own.__call__ is not"
    setattr(network, name, own)
    assert_left_alone(reason, lambda: network.assign_targets_to_anchors(anchors, targets))


def test_a_network_built_under_the_switch_scripts_pickles_and_is_undone():
    anchors, targets = batch()
    with mylib.accelerate() as handle:
        network = proposal_network()
        stored, scripted, duplicate = pickle.dumps(network), torchscript.script(network), copy.deepcopy(network)
    assert b"mylib" not in stored and "mylib::" not in str(scripted.inlined_graph)
    assert network.box_similarity is duplicate.box_similarity is tv.box_iou
    duplicate.assign_targets_to_anchors(anchors, targets)
    assert not handle.calls


# The number of candidates of a class binds, that of the detections, both, neither; and nothing is found.
LIMITS = [(20, 500, 0.05), (400, 30, 0.05), (12, 30, 0.05), (400, 5000, 0.05), (400, 30, 1.0)]


@pytest.mark.parametrize(("candidates", "most", "threshold"), LIMITS)
def test_detections(candidates, most, threshold):
    limits = {"topk_candidates": candidates, "detections_per_img": most, "score_thresh": threshold}
    anchors, sizes = [boxes(200), boxes(200)], [(90, 120), (70, 100)]
    logits, codes = 2 * torch.randn(2, 200, 5) + torch.tensor([6, 2, 0, 0, -1]), 0.2 * torch.randn(2, 200, 20)

    single_shot = ssd.SSD(backbone(), anchor_utils.DefaultBoxGenerator([[2]]), (8, 8), 5, head=nn.Identity(), **limits)
    head = {"cls_logits": logits, "bbox_regression": codes[..., :4]}
    assert_switched("SSD.postprocess", lambda: single_shot.postprocess_detections(head, anchors, sizes))

    detector, by_level = retinanet(**limits), [list(image.split(150)) for image in anchors]
    levels = {"cls_logits": (logits - 10).split(150, 1), "bbox_regression": codes[..., :4].split(150, 1)}
    assert_switched("RetinaNet.postprocess", lambda: detector.postprocess_detections(levels, by_level, sizes))

    heads, flat = box_heads(most), (logits.flatten(0, 1), codes.flatten(0, 1))
    heads.score_thresh = threshold
    for proposals in (anchors, [torch.cat(anchors), boxes(0)]):
        assert_switched("RoIHeads.postprocess", lambda p=proposals: heads.postprocess_detections(*flat, p, sizes))
