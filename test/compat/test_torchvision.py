"""torchvision's overlaps, losses, matching, pasting and post-processing give their own results under the switch."""

import copy
import pickle

import pytest
import torch
from records.box_pairs import CLAMP_HAS_A_SLOPE_AT_0
from support import torchscript
from support.replacements import reads_of
from support.switched import assert_left_alone, assert_served_exactly, assert_switched
from torch import nn
from torchvision import ops as tv
from torchvision.models.detection import RetinaNet, _utils, anchor_utils, roi_heads, rpn, ssd

import mylib
from mylib.compat.checking import tensors_in
from scenes.boxes import random_boxes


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


def test_overlaps_of_integers_keep_torchvisions_rounding():
    some = boxes(5).long()
    assert_left_alone("not floating", lambda: tv.box_iou(some, some))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["box_iou", "complete_box_iou", "generalized_box_iou_loss"])
def test_overlaps_of_16_bit_boxes(name, half):
    if (name, half) == ("complete_box_iou", torch.bfloat16) and CLAMP_HAS_A_SLOPE_AT_0:
        pytest.skip("this torch gives boxes that just touch another gradient, so the probe rightly declines")
    for second in (boxes(30), boxes(30).to(half)):
        assert_served_exactly(name, getattr(tv, name), boxes(30).to(half), second, autocast=half == torch.bfloat16)


@pytest.mark.parametrize("kind", ["generalized", "distance", "complete"])
def test_a_loss_broadcasts_only_as_torchvision_does(kind):
    loss, some = getattr(tv, f"{kind}_box_iou_loss"), boxes(9)
    assert_switched("loss", lambda: loss(some, some[:1], "mean"))
    with mylib.accelerate(), pytest.raises(IndexError, match="shape of the mask"):
        loss(some[:, None], some, "mean")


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


@pytest.mark.parametrize("shape", [(), (7,)])
def test_the_focal_loss_learns_its_options(shape):
    logits, targets = 4 * torch.randn(20, 7), torch.rand(20, 7).round()
    options = torch.tensor(0.3), torch.full(shape, 2.0)
    assert_switched("focal_loss", with_gradients(lambda *o: tv.sigmoid_focal_loss(logits, targets, *o), *options))


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_focal_loss_of_16_bit_logits(reduction, autocast):
    arguments = 4 * torch.randn(20, 7).bfloat16(), torch.rand(20, 7).round().bfloat16(), 0.25, 2, reduction
    assert_served_exactly("focal_loss", tv.sigmoid_focal_loss, *arguments, autocast=autocast)


def test_equal_scores_in_batched_nms_raise_no_alarm():
    """Above 1,000 boxes torchvision sorts what it keeps, and not stably."""
    arguments = boxes(1500).bfloat16(), torch.rand(1500).bfloat16(), torch.randint(30, (1500,)), 0.5
    with torch.autocast("cpu"):
        expected = tv.batched_nms(*arguments)
        with mylib.accelerate(check=True) as handle:
            kept = tv.batched_nms(*arguments)
    assert kept.tolist() == sorted(expected.tolist(), key=lambda index: (-arguments[1][index], index))
    assert "Differences (0 in 1 compared calls)" in handle.report()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_masks_to_boxes(dtype):
    masks = (torch.rand(6, 20, 30) > 0.98).to(dtype)
    assert_switched("masks_to_boxes", lambda: (tv.masks_to_boxes(masks), tv.masks_to_boxes(masks[:2, :0])))


def test_pasting():
    masks, places = torch.rand(9, 1, 28, 28), boxes(9)
    for count in (9, 0):
        assert_switched("paste", lambda n=count: roi_heads.paste_masks_in_image(masks[:n], places[:n], (90, 120)))
    assert_served_exactly("paste", roi_heads.paste_masks_in_image, masks.bfloat16(), places.bfloat16(), (90, 120))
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


def test_a_true_box_that_overlaps_no_anchor_claims_none():
    network, anchors, inside = proposal_network(), boxes(64), boxes(2)
    truth = torch.cat([inside, torch.tensor([[500.0, 500, 520, 520]])])
    matchers = _utils.Matcher(0.7, 0.3, True), _utils.SSDMatcher(0.5)

    def matches(truth):
        labels = network.assign_targets_to_anchors([anchors], [{"boxes": truth}])[0][0]
        return [part.tolist() for part in (labels, *(matcher(tv.box_iou(truth, anchors)) for matcher in matchers))]

    expected = matches(inside)
    assert all(faulty != right for faulty, right in zip(matches(truth), expected, strict=True))
    with mylib.accelerate(check=True) as handle:
        assert matches(truth) == expected
    assert sum(handle.corrections.values()) == 3 and not handle.differences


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


def single_shot_call(classes, anchors=600, **limits):
    model = ssd.SSD(backbone(), anchor_utils.DefaultBoxGenerator([[2]]), (8, 8), classes, head=nn.Identity(), **limits)
    head = {"cls_logits": 2 * torch.randn(3, anchors, classes), "bbox_regression": torch.randn(3, anchors, 4)}
    return model.postprocess_detections, head, [boxes(anchors)] * 3, [(90, 120)] * 3


@pytest.mark.parametrize(("candidates", "most"), [(40, 30), (40, 500), (400, 30)])
def test_ssd_passes_over_anchors_with_nan_logits(candidates, most):
    detect, head, *rest = single_shot_call(4, topk_candidates=candidates, detections_per_img=most)
    head["cls_logits"][:, ::3, 2] = torch.nan
    assert all(len(image["boxes"]) >= 30 for image in assert_switched("SSD", lambda: detect(head, *rest)))


def test_ssd_with_one_class_reads_no_more_than_torchvision():
    detect, *arguments = single_shot_call(2, topk_candidates=20, detections_per_img=30)
    expected = reads_of(lambda: detect(*arguments))
    with mylib.accelerate():
        assert reads_of(lambda: detect(*arguments)) == 3 <= expected


@pytest.mark.parametrize("classes", [2, 6])
def test_detections_under_autocast(classes):
    detect, head, anchors, sizes = single_shot_call(classes, topk_candidates=300)
    logits, codes = head["cls_logits"].bfloat16(), head["bbox_regression"].bfloat16()
    levels = {"cls_logits": list((logits - 3).split(400, 1)), "bbox_regression": list(codes.split(400, 1))}
    calls = [
        lambda: detect({"cls_logits": logits, "bbox_regression": codes}, anchors, sizes),
        lambda: retinanet().postprocess_detections(levels, [list(image.split(400)) for image in anchors], sizes),
        lambda: box_heads().postprocess_detections(logits[0], codes[0].repeat(1, classes), anchors[:1], sizes[:1]),
    ]
    for call in calls:
        with torch.autocast("cpu"):
            expected = tensors_in(call())
            with mylib.accelerate(check=True, strict=True) as handle:
                got = tensors_in(call())
        assert [part.dtype for part in got] == [part.dtype for part in expected]
        assert any("postprocess_detections" in name for name in handle.calls) and not handle.differences
        assert got[1].max().item() == pytest.approx(expected[1].max().item(), rel=2**-7)
