import math
from importlib.util import find_spec

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw
from records._rotated import plain_iou, rotated_detections

from mylib import ops


@pytest.fixture
def iou(device):
    """The IoU of two boxes, which must be the same either way round, paired or not."""

    def run(first, second, dtype=torch.float64):
        boxes = torch.tensor([first, second], dtype=dtype, device=device)
        values = torch.cat(
            [
                ops.box_iou_rotated(boxes, boxes.flip(0), paired=True),
                ops.box_iou_rotated(boxes, boxes).flip(1).diagonal(),
            ]
        )
        torch.testing.assert_close(values, values[:1].expand(4), equal_nan=True)
        return values[0].item()

    return run


def test_square_against_its_diamond(iou):
    assert iou([3, 4, 2, 2, 0], [3, 4, 2, 2, 45]) == pytest.approx(1 / math.sqrt(2), abs=1e-14)


def test_positive_angles_turn_counter_clockwise_on_the_image(iou):
    bar = [0, 0, 40, 4, 45]
    assert iou(bar, [10, -10, 2, 2, 0]) == pytest.approx(4 / 160)  # up and to the right
    assert iou(bar, [10, 10, 2, 2, 0]) == 0


def test_near_identical_boxes(iou):
    first = [172.7294921875, 247.90245056152344, 222.64041137695312, 87.05622863769531, -41.00927734375]
    second = [172.72947692871094, 247.9024658203125, 222.64039611816406, 87.05623626708984, -41.009273529052734]
    assert iou(first, second, torch.float32) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("same", [[5, 5, 8, 2, 210], [5, 5, 2, 8, 120], [5, 5, 2, 8, -60], [5, 5, 8, 2, 30 + 360e9]])
def test_one_box_written_two_ways(iou, same):
    assert iou([5, 5, 8, 2, 30], same) == pytest.approx(1, abs=1e-14)


@pytest.mark.parametrize("neighbour", [[4, 0, 4, 2, 0], [4, 0, 2, 4, 90], [4, 2, 4, 2, 180], [0, -2, 2, 4, -270]])
def test_touching_boxes_share_exactly_nothing(iou, neighbour):
    assert iou([0, 0, 4, 2, 0], neighbour) == 0


@pytest.mark.parametrize("empty", [[0, 0, 0, 2, 10], [0, 0, 2, 0, 10], [0, 0, -2, 2, 10], [0, 0, -2, -2, 10]])
def test_empty_box_overlaps_nothing(iou, empty):
    assert iou([0, 0, 4, 4, 0], empty) == iou(empty, empty) == 0


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_box_that_is_not_finite_gives_nan(iou, column, value):
    box = [0, 0, 4, 4, 0]
    box[column] = value
    assert math.isnan(iou(box, [100, 100, 4, 4, 0]))
    assert math.isnan(iou(box, [100, 100, 0, 0, 0]))


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (torch.int32, torch.int64, torch.float32),
        (torch.float16, torch.float64, torch.float64),
        (torch.float16, torch.int16, torch.float32),
    ],
)
def test_mixed_dtypes(device, first, second, result):
    boxes = torch.tensor([[0, 0, 4, 2, 0], [0, 0, 2, 2, 90]], device=device)
    ious = ops.box_iou_rotated(boxes.to(first), boxes.to(second))
    assert ious.dtype == result
    assert ious.tolist() == [[1, 0.5], [0.5, 1]]


def test_matrix_of_several_tiles(device):
    boxes = rotated_detections(Draw(0, "large"), 700, canvas=600).float()
    ious = ops.box_iou_rotated(boxes[:150].to(device), boxes[150:].to(device))
    torch.testing.assert_close(ious.cpu().double(), plain_iou(boxes[:150], boxes[150:]), rtol=0, atol=1e-7)


def test_upright_boxes_match_box_iou():
    draw = Draw(0)
    boxes = torch.cat([draw.indices(12, 200, 2), 1 + draw.indices(8, 200, 2), torch.zeros(200, 1)], 1).double()
    corners = torchvision.ops.box_convert(boxes[:, :4], "cxcywh", "xyxy")
    torch.testing.assert_close(
        ops.box_iou_rotated(boxes, boxes), torchvision.ops.box_iou(corners, corners), rtol=0, atol=1e-14
    )


@pytest.mark.skipif(not find_spec("shapely"), reason="needs shapely")
@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    centre=st.sampled_from([0, 1e3, 1e7]),
    scale=st.sampled_from([1e-6, 1, 1e6]),
    thinness=st.sampled_from([1, 1e-2, 1e-6]),
    nudge=st.sampled_from([1e-9, 1e-6, 1e-3, 1, 50]),
    slide=st.sampled_from([0, 0.5, 1]),
)
def test_degenerate_pairs_match_shapely(seed, centre, scale, thinness, nudge, slide):
    """Slivers and far-off boxes, against near copies slid along their width so that edges nearly coincide."""
    draw = Draw(seed)
    first = torch.cat([draw.uniform(1, 10, 50, 4), draw.uniform(-180, 180, 50, 1)], 1)
    first[:, :2] += centre
    first[:, 3] *= thinness
    second = first + nudge * thinness * draw.uniform(-1, 1, 50, 5)
    radians = first[:, 4].deg2rad()
    second[:, :2] += slide * first[:, 2:3] * torch.stack([radians.cos(), -radians.sin()], 1)
    first[:, :4] *= scale
    second[:, :4] *= scale
    ious = ops.box_iou_rotated(first, second, paired=True)
    assert torch.equal(ops.box_iou_rotated(first, second).diagonal(), ious)
    torch.testing.assert_close(ious, plain_iou(first, second, paired=True), rtol=0, atol=1e-7)
