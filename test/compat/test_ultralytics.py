"""ultralytics gives its own results under the switch, and mylib is what computes them."""

import itertools
from importlib.util import find_spec

import pytest
import torch
from records import assert_identical, assert_matches
from support.replacements import reads_of
from support.switched import assert_served_exactly

import mylib
from scenes.boxes import detections, random_boxes, training_batch
from scenes.ultralytics import as_ultralytics_takes, import_ultralytics

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")


def both_ways(call, runs):
    """The switched result and the original one. `runs` is the end of a name that must be among the calls."""
    expected = call()
    with mylib.accelerate() as handle:
        actual = call()
    assert any(name.endswith(runs) for name in handle.calls), handle.report()
    return actual, expected


def declined(call, reason):
    expected = call()
    with mylib.accelerate() as handle:
        assert_identical(call(), expected)
    assert reason in handle.report().partition("Left to the original")[2]


def centred(boxes):
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def turned(count, side=(8, 60)):
    boxes, _, owner = detections(count, 1 + count // 10, 3 * side[1], side)
    return torch.cat([centred(boxes), (3 * torch.rand(count))[owner, None]], 1)


def head(classes=6, extra=0, anchors=300):
    """Three images, of which the second is empty. Scores tie often."""
    scores = (torch.rand(3, anchors, classes) ** 6 * 64).round() / 64
    scores[1] = 0
    boxes = torch.stack([turned(anchors) for _ in range(3)])
    return torch.cat([boxes[..., :4], scores, boxes[..., 4:].expand(-1, -1, extra)], 2).transpose(1, 2).contiguous()


def assert_same_detections(prediction, **options):
    nms = import_ultralytics("utils.nms")
    options |= {"return_idxs": True, "max_time_img": 1e9}
    actual, expected = both_ways(lambda: nms.non_max_suppression(prediction, **options), "non_max_suppression")
    assert_identical([*actual[0], *actual[1]], [*expected[0], *expected[1]], str(options))


@pytest.mark.parametrize(("multi_label", "rotated"), list(itertools.product([False, True], repeat=2)))
def test_nms_gives_the_same_bits_with_every_option(multi_label, rotated):
    kind = {"multi_label": multi_label, "rotated": rotated, "nc": 6}
    for options in [
        {},
        {"conf_thres": 0.0, "iou_thres": 0.7},
        {"conf_thres": 1.0},
        {"agnostic": True, "max_det": 7},
        {"classes": [4, 1, 9], "max_nms": 20},
        {"classes": 2},
        {"classes": []},
        {"max_wh": 10},
        {"max_det": 0},
    ]:
        assert_same_detections(head(extra=2), **kind, **options)
    spoiled = head(extra=1)
    spoiled[0, 5, ::3] = spoiled[2, 0, ::5] = torch.nan
    for prediction in (spoiled, (head(extra=1), None), head(extra=1).double(), head(extra=1).half()):
        assert_same_detections(prediction, **kind)


@pytest.mark.parametrize("max_nms", [30_000, 40])
def test_nms_that_stops_early_gives_the_same_bits(max_nms):
    for iou_thres, noise in itertools.product([0.0, 0.9], [0, 0.01]):
        prediction = head()
        prediction[:, 4:] *= 1 - noise * torch.rand_like(prediction[:, 4:])
        options = {"iou_thres": iou_thres, "max_nms": max_nms, "max_det": 12, "agnostic": True}
        assert_same_detections(prediction, conf_thres=0.01, multi_label=True, **options)


def test_nms_keeps_the_rounding_of_the_class_offset():
    """In class 1,000 float32 has steps of half a pixel, which make these two boxes one."""
    prediction = torch.zeros(1, 1005, 2)
    prediction[0, :4], prediction[0, -1] = torch.tensor([[5, 5.2], [5, 5], [1, 1], [1, 1]]), torch.tensor([0.9, 0.8])
    assert_same_detections(prediction, iou_thres=0.9)
    with mylib.accelerate():
        assert len(import_ultralytics("utils.nms").non_max_suppression(prediction, iou_thres=0.9)[0]) == 1


def test_nms_in_half_precision_passes_the_check():
    with mylib.accelerate(check=True) as handle:
        import_ultralytics("utils.nms").non_max_suppression(head().half(), max_time_img=1e9)
        with torch.autocast("cpu"):
            import_ultralytics("utils.nms").non_max_suppression(head().bfloat16(), multi_label=True, max_time_img=1e9)
    assert "Differences (0 in 2 compared calls)" in handle.report()


def test_nms_drops_no_image_for_time():
    nms, prediction = import_ultralytics("utils.nms"), head()
    assert not len(nms.non_max_suppression(prediction, max_time_img=-1)[2])
    expected = nms.non_max_suppression(prediction, max_time_img=1e9)
    with mylib.accelerate():
        assert_identical(nms.non_max_suppression(prediction, max_time_img=-1), expected)


def test_nms_leaves_a_head_without_nms_and_bad_thresholds_to_the_original():
    nms, final = import_ultralytics("utils.nms"), torch.rand(2, 9, 6)
    declined(lambda: nms.non_max_suppression(final), "needs no NMS")
    with mylib.accelerate(), pytest.raises(AssertionError, match="Invalid IoU"):
        nms.non_max_suppression(head(), iou_thres=2)


@pytest.mark.parametrize(("count", "side"), [(400, (8, 60)), (2500, (0.01, 0.06))], ids=["pixels", "normalised"])
def test_fast_nms_by_probiou(count, side):
    nms, boxes, scores = import_ultralytics("utils.nms"), turned(count, side), torch.rand(count).round(decimals=2)
    found = both_ways(lambda: nms.TorchNMS.fast_nms(boxes, scores, 0.7, iou_func=nms.batch_probiou), "fast_nms")
    assert_identical(*found)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("tiny", [1, 60])
def test_a_few_tiny_boxes_are_compared_apart_from_the_rest(rotated, tiny, monkeypatch):
    nms, boxes, scores = import_ultralytics("utils.nms"), turned(900, (8, 30)), torch.rand(900)
    boxes[:tiny, :2] = 40 + torch.rand(tiny, 2) * torch.logspace(0, -4, tiny)[:, None]
    boxes[:tiny, 2:4] = torch.logspace(0.08, -4, tiny)[:, None]
    if not rotated:
        boxes = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)
    sizes, box_probiou = [], mylib.ops.box_probiou

    def suppress():
        return nms.TorchNMS.fast_nms(boxes, scores, 0.3, iou_func=nms.batch_probiou if rotated else nms.box_iou)

    assert_identical(*both_ways(suppress, "fast_nms"))
    with mylib.accelerate():
        suppress()
        monkeypatch.setattr(mylib.ops, "box_probiou", lambda *a, **k: sizes.append(len(a[1])) or box_probiou(*a, **k))
        suppress()
    assert sizes == ([tiny] if rotated and tiny > 1 else [])


@pytest.mark.parametrize(("multi_label", "rotated"), list(itertools.product([False, True], repeat=2)))
def test_nms_reads_no_more_for_each_image(multi_label, rotated):
    nms, prediction = import_ultralytics("utils.nms"), head(extra=1).repeat(4, 1, 1)
    options = {"nc": 6, "multi_label": multi_label, "rotated": rotated, "classes": [1, 2], "max_time_img": 1e9}
    expected = reads_of(lambda: nms.non_max_suppression(prediction.clone(), **options))
    with mylib.accelerate():
        assert reads_of(lambda: nms.non_max_suppression(prediction.clone(), **options)) <= expected + 1


@pytest.mark.parametrize("name", ["nms", "fast_nms"])
@pytest.mark.parametrize("threshold", [0.5, 0.6])
def test_upright_nms_rounds_its_threshold_alike(name, threshold):
    function = getattr(import_ultralytics("utils.nms").TorchNMS, name)
    boxes, scores = random_boxes(150, 40, 40, (4, 6)).round(), torch.rand(150).round(decimals=2)
    boxes = torch.cat([torch.tensor([[50.0, 0, 55, 2], [50, 0, 53, 2], [60, 0, 64, 2], [60, 0, 62, 2]]), boxes[4:]])
    assert_identical(*both_ways(lambda: function(boxes, scores, threshold), f"TorchNMS.{name}"))


def with_gradients(function, *leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, torch.linspace(-1, 2, result.numel()).view(result.shape))


@pytest.mark.parametrize("xywh", [False, True])
@pytest.mark.parametrize("kind", ["GIoU", "DIoU", "CIoU"])
def test_bbox_iou_and_its_gradients(kind, xywh):
    metrics, boxes = import_ultralytics("utils.metrics"), detections(60, 3, 1, (0.05, 0.5))[0]
    boxes = centred(boxes) if xywh else boxes

    def overlap(first, second):
        return metrics.bbox_iou(first, second, xywh, **{kind: True})

    for pair in [(boxes[:30], boxes[30:]), (boxes[:20, None], boxes[20:]), (boxes[0], boxes[1:]), (boxes[:0],) * 2]:
        assert_matches(*both_ways(lambda pair=pair: with_gradients(overlap, *pair), "bbox_iou"), 1e-4)


def test_probiou_and_its_gradients():
    metrics, (first, second) = import_ultralytics("utils.metrics"), turned(40, (1, 6)).double().chunk(2)
    for function in (metrics.probiou, metrics.batch_probiou, lambda *pair: metrics.probiou(*pair, floor=0.01)):
        assert_matches(*both_ways(lambda f=function: with_gradients(f, first, second), "probiou"), 1e-6)
    assert_matches(*both_ways(lambda: metrics.batch_probiou(first.numpy(), second[:3].numpy()), "probiou"), 1e-6)
    declined(lambda: metrics.probiou(first, second, CIoU=True), "CIoU=True")


@pytest.mark.parametrize("autocast", [False, True])
def test_overlaps_of_16_bit_boxes(autocast):
    metrics, (first, second) = import_ultralytics("utils.metrics"), turned(40).bfloat16().chunk(2)
    for other in (second, second.float()):
        assert_served_exactly("bbox_iou", metrics.bbox_iou, first[:, :4], other[:, :4], True, True, autocast=autocast)
        assert_served_exactly("probiou", metrics.batch_probiou, first, other, autocast=autocast)


@pytest.mark.parametrize("topk2", [None, 1])
@pytest.mark.parametrize("rotated", [False, True])
def test_assigners(rotated, topk2):
    tal = import_ultralytics("utils.tal")
    assigner = (tal.RotatedTaskAlignedAssigner if rotated else tal.TaskAlignedAssigner)(7, 4, 0.5, topk2=topk2)
    batch = as_ultralytics_takes(*training_batch([12, 0, 3], 192, 4, rotated))
    actual, expected = both_ways(lambda: assigner(*batch), "TaskAlignedAssigner")
    assert [part.dtype for part in actual] == [part.dtype for part in expected]
    assert_matches(actual, expected, 1e-4)


def test_an_assigner_with_a_step_of_its_own_is_left_alone():
    class Nearest(import_ultralytics("utils.tal").TaskAlignedAssigner):
        def iou_calculation(self, truth, boxes):
            return 1 / (1 + (truth - boxes).norm(dim=1))

    batch = as_ultralytics_takes(*training_batch([5], 96, 80))
    declined(lambda: Nearest()(*batch), "Nearest.iou_calculation is not the library's own")


def test_attention_of_rt_detr():
    layer = import_ultralytics("nn.modules.transformer").MSDeformAttn(16, 2, 2, 3)
    inputs = torch.randn(2, 5, 16), torch.rand(2, 5, 1, 4), torch.randn(2, 26, 16)
    found = both_ways(lambda: with_gradients(lambda *x: layer(*x, [[4, 5], [2, 3]]), *inputs), "deformable attention")
    assert_matches(*found, 1e-4)
    with torch.autocast("cpu"):
        assert_matches(*both_ways(lambda: layer(*inputs, [[4, 5], [2, 3]]).float(), "deformable attention"), 2**-7)
    with mylib.accelerate(layer) as handle:
        assert "way of its own" not in handle.report() and "no deformable attention" not in handle.report()
