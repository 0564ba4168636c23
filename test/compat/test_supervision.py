"""supervision gives exactly its own results under the switch, but for the rounding of oriented boxes."""

import numpy as np
import pytest
from records import Draw
from records._scenes import SCENES
from support.switched import assert_left_alone

import mylib
from mylib.compat.clients._arrays import before_rounding, shared

sv = pytest.importorskip("supervision")

for_metrics = pytest.mark.parametrize("metric", ["IOU", "IOS"])


def both_ways(name, call):
    expected = call()
    with mylib.accelerate(strict=True) as handle:
        actual = call()
    assert any(name in function for function in handle.calls), handle.report()
    assert type(actual) is type(expected) and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return actual, expected


def assert_same_bits(name, call):
    actual, expected = both_ways(name, call)
    np.testing.assert_array_equal(actual, expected)
    assert actual.tobytes() == expected.tobytes()


def boxes_of(count, scale=1.0, dtype=np.float32):
    """Scaled whole numbers put many overlaps within a rounding error of a threshold."""
    boxes = scale * SCENES["lattice"](Draw(count), count).numpy()
    boxes[:1] = boxes[:1, [2, 1, 0, 3]]
    return boxes.astype(dtype)


def masks_of(count):
    x1, y1, x2, y2 = boxes_of(count).T[:, :, None, None]
    y, x = np.ogrid[:13, :70]
    return (x1 <= x / 6) & (x / 6 < x2) & (y1 <= y) & (y < y2)


def kept_by_nms(boxes, *options, masks=None, decimals=1, **data):
    draw, count = Draw(1), len(boxes)
    scores, classes = draw.uniform(0, 1, count).round(decimals=decimals).numpy(), draw.indices(2, count).numpy()
    found = sv.Detections(boxes, masks, scores, classes, data={"index": np.arange(count), **data})
    return found.with_nms(*options).data["index"]


def corners_of(count, seed=0, dtype=np.float32):
    draw = Draw(seed)
    x, y, width, height, angle = draw.uniform(0, 1, 5, count, 1).numpy()
    offsets = (9 + 30 * width) * np.array([-1, 1, 1, -1]) + (5 + 20 * height) * np.array([-1j, -1j, 1j, 1j])
    points = 150 * (x + 1j * y) + offsets * np.exp(7j * angle)
    points[::2] = points[::2, ::-1]
    return np.stack([points.real, points.imag], 2).astype(dtype)


@for_metrics
@pytest.mark.parametrize("count", [1, 50, 600])
def test_box_nms_at_the_threshold_and_with_tied_scores(metric, count):
    for scale, dtype in [(1, np.int64), (0.1, np.float32), (0.1, np.float64), (0.5, np.float16)]:
        boxes = boxes_of(count, scale, dtype)
        for threshold, agnostic in [(0.5, False), (1 / 3, True), (0.2, True), (0, False), (1, True)]:
            assert_same_bits("box NMS", lambda: kept_by_nms(boxes, threshold, agnostic, metric))  # noqa: B023


@for_metrics
def test_box_nms_with_scores_that_all_differ(metric):
    assert_same_bits("box NMS", lambda: kept_by_nms(boxes_of(600, 0.1), 0.2, False, metric, decimals=12))


@for_metrics
def test_mask_nms(metric):
    boxes, masks = boxes_of(90), masks_of(90)
    for threshold, agnostic in [(0.5, False), (1 / 3, True), (0.2, True), (0, False)]:
        assert_same_bits("mask NMS", lambda: kept_by_nms(boxes, threshold, agnostic, metric, masks=masks))  # noqa: B023


@for_metrics
@pytest.mark.parametrize("count", [0, 1, 60])
def test_overlaps(metric, count):
    assert_same_bits("box IoU", lambda: sv.box_iou_batch(boxes_of(count, 0.1), boxes_of(70, 1, np.uint8), metric))
    assert_same_bits("mask IoU", lambda: sv.mask_iou_batch(masks_of(count), masks_of(45), metric))


@pytest.mark.parametrize("convention", ["inclusive", "exclusive"])
def test_masks_to_boxes_in_any_layout(convention):
    masks = masks_of(30)
    masks[:2] = False
    masks[1, 0, 0] = True
    masks.flags.writeable = False
    for view in (masks, masks[::-1, :, ::-2], masks.transpose(0, 2, 1), masks * np.uint8(255), masks[:0], masks[:, :0]):
        assert_same_bits("mask_to_xyxy", lambda: sv.mask_to_xyxy(view, convention))  # noqa: B023


@for_metrics
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_oriented_iou_with_a_few_boxes_that_are_no_rectangles(metric, dtype):
    first, second = corners_of(40, 0, dtype), corners_of(30, 1, dtype)
    first[5], second[7], first[9], second[2, 2:] = first[5].round(), second[7].round(), 50, second[2, 1::-1]
    for other in (second.reshape(-1, 8), first, second[:0]):
        actual, expected = both_ways("oriented IoU", lambda: sv.oriented_box_iou_batch(first, other, metric))  # noqa: B023
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_oriented_nms():
    assert_same_bits("oriented IoU", lambda: kept_by_nms(boxes_of(60), 0.3, xyxyxyxy=corners_of(60)))


def test_what_is_left_to_supervision():
    boxes, corners, masks = boxes_of(9), corners_of(9).round(), masks_of(9).astype(np.uint8)
    boxes[2, 1] = np.nan
    assert_left_alone("NaN", lambda: sv.box_iou_batch(boxes, boxes))
    assert_left_alone("rectangles", lambda: sv.oriented_box_iou_batch(corners, corners))
    assert_left_alone("boolean", lambda: sv.mask_iou_batch(masks, masks))
    assert_left_alone("plain NumPy", lambda: sv.mask_iou_batch(np.ma.array(masks > 0), masks > 0))


def test_bad_input_gets_supervisions_error():
    with mylib.accelerate():
        with pytest.raises(ValueError, match="closed range from 0 to 1"):
            kept_by_nms(boxes_of(9), 1.5)
        with pytest.raises(ValueError, match="must share the same"):
            sv.mask_iou_batch(masks_of(3), masks_of(3)[:, 1:])


@pytest.mark.filterwarnings("error")
def test_arrays_are_shared_even_if_they_are_read_only():
    array = np.arange(12.0).reshape(3, 4)
    for view in (array, array.T, array[:, ::2], np.broadcast_to(array, (2, 3, 4))):
        assert shared(view).data_ptr() == array.ctypes.data and shared(view).tolist() == view.tolist()
    for view in (array[::-1], array.astype(">f8")):
        assert shared(view).tolist() == view.tolist()


@pytest.mark.parametrize("threshold", [0.0, 0.1, 1 / 3, 0.5, 0.7, float(np.float32(0.7)), 1.0])
def test_a_threshold_is_moved_to_where_rounding_changes_sides(threshold):
    moved = before_rounding(threshold)
    assert float(np.float32(moved)) <= threshold < float(np.float32(np.nextafter(moved, 2)))
