import pytest
import torch
from records import Draw, assert_identical
from records._scenes import SCENES
from records.match_boxes import by_matcher
from support.memory import peak_bytes

from mylib import ops
from mylib.ops._definition import definition_of
from scenes.boxes import anchor_boxes, random_boxes


def on(device, *arguments):
    moved = (value.to(device) if isinstance(value, torch.Tensor) else value for value in arguments)
    return tuple(result.cpu() for result in ops.match_boxes(*moved))


def strips(*ends):
    return torch.tensor([[start, 0.0, end, 1] for start, end in ends])


def test_thresholds_split_the_anchors_in_three(device):
    matches, iou = on(device, strips((50, 60), (0, 10)), strips((0, 5), (0, 4), (0, 3), (50, 60)), 0.5, 0.4)
    assert matches.tolist() == [1, -2, -1, 0]
    assert torch.equal(iou, torch.tensor([0.5, 0.4, 0.3, 1]))


def test_a_threshold_is_rounded_as_the_iou_is(device):
    """In float32, 7 / 10 is less than the float64 0.7."""
    assert on(device, strips((0, 10)), strips((0, 7)), 0.7, 0.7)[0].tolist() == [0]


def test_a_low_quality_match_goes_to_the_anchors_own_best_box(device):
    truth, anchors = strips((0, 1), (1, 4)), strips((0, 10), (1, 4), (-9, 1), (-20, 1))
    assert on(device, truth, anchors, 0.5, 0.5)[0].tolist() == [-1, 1, -1, -1]
    assert on(device, truth, anchors, 0.5, 0.5, True)[0].tolist() == [1, 1, 0, -1]


@pytest.mark.parametrize("call", [ops.match_boxes, definition_of("match_boxes")], ids=["kernel", "definition"])
@pytest.mark.parametrize(
    "stray", [(900, 901), (25, 26), (35, 35), (40, 30)], ids=["outside", "gap", "flat", "inverted"]
)
def test_a_box_that_overlaps_nothing_claims_no_anchor(stray, call, device):
    truth, anchors = strips(stray, (0, 10)).to(device), strips((0, 1), *[(30, 40)] * 99).to(device)
    assert call(truth, anchors, 0.5, 0.4, True)[0].tolist() == [1] + [-1] * 99
    assert call(truth[:1], anchors, 0.5, 0.4, True)[0].tolist() == [-1] * 100


@pytest.mark.parametrize("call", [ops.match_boxes, definition_of("match_boxes")], ids=["kernel", "definition"])
def test_without_truth_every_anchor_is_background(call, device):
    matches, iou = call(torch.empty(0, 4, device=device), strips((0, 1), (2, 3)).to(device), -1.0, -2.0, True)
    assert (matches.tolist(), iou.tolist()) == ([-1, -1], [0, 0])


def test_points_and_integers_have_a_true_iou(device):
    boxes = torch.tensor([[3, 3, 3, 3], [0, 0, 10, 10], [20, 20, 230, 230]], dtype=torch.uint8)
    matches, iou = on(device, boxes[:2], boxes, 0.5, 0.4)
    assert (matches.tolist(), iou.tolist()) == ([-1, 1, -1], [0, 1, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("allow_low_quality", [False, True])
def test_a_detectors_anchors_get_torchvisions_bits(allow_low_quality, dtype, device):
    for seed, objects in enumerate([1, 17, 40]):
        torch.manual_seed(seed)
        truth = random_boxes(objects, 192, 192, (3, 150)).to(dtype)
        arguments = torch.cat([truth, truth[:2]]), anchor_boxes(192).to(dtype), 0.7, 0.3, allow_low_quality
        assert_identical(on(device, *arguments), by_matcher(*arguments))


@pytest.mark.parametrize("scene", SCENES)
def test_hard_scenes_get_the_definitions_bits(scene, device):
    for seed in range(8):
        boxes = SCENES[scene](Draw(seed), 700).float()
        anchors = boxes[boxes[:, 0].argsort()]
        arguments = boxes[: 1 + 5 * seed] * 1.01, anchors, 0.6, 0.2, seed % 4 > 0
        assert_identical(on(device, *arguments), definition_of("match_boxes")(*arguments), f"seed {seed}")


def test_nan_ranks_highest_as_in_torchvision(device):
    truth, anchors = strips((0, 4), (torch.nan, 9), (0, 5)), strips((0, 5), (70, 80))
    for arguments in [(truth, anchors, 0.5, 0.4, True), (anchors, truth, 0.9, 0.9, True)]:
        assert_identical(on(device, *arguments), by_matcher(*arguments))


def test_no_matrix_is_stored(device):
    truth, anchors = random_boxes(500, 896, 896, (16, 400)).to(device), anchor_boxes(896).to(device)
    matrix_bytes = 4 * len(truth) * len(anchors)
    assert peak_bytes(lambda: ops.match_boxes(truth, anchors, 0.5, 0.4, True), device) < matrix_bytes / 30
