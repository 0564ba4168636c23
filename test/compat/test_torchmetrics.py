"""torchmetrics' mean average precision under the switch."""

import pytest
import torch
from support.switched import assert_left_alone, assert_switched

detection = pytest.importorskip("torchmetrics.detection")


def objects(count, dtype=torch.bool):
    masks = torch.nn.functional.interpolate(torch.randn(count, 1, 3, 3), (20, 70), mode="bilinear")[:, 0] > 0
    corners = 10 * torch.rand(count, 2)
    boxes, labels = torch.cat([corners, corners + 9], 1), torch.arange(count) % 2
    return {"masks": masks.to(dtype), "boxes": boxes, "labels": labels, "scores": torch.rand(count)}


def evaluated(found, iou_type="segm", **options):
    metric = detection.MeanAveragePrecision(iou_type=iou_type, **options)
    metric.update(found, [{name: values[::2] for name, values in image.items()} for image in found])
    return metric.detection_mask, metric.groundtruth_mask, metric.detection_box, metric.compute()


@pytest.mark.parametrize(("iou_type", "dtype"), [("segm", torch.bool), (("bbox", "segm"), torch.uint8)])
def test_the_stored_masks_and_the_metric_are_the_same(iou_type, dtype):
    found = [objects(6, dtype), objects(0, dtype), objects(1, dtype)]
    results = assert_switched("mask encoding", lambda: evaluated(found, iou_type))[-1]
    assert 0 < results.get("map", results.get("segm_map")) <= 1


def test_too_many_detections_still_get_their_warning():
    found = [objects(5)]
    with pytest.warns(UserWarning, match="more than 3 detections") as caught:
        assert_switched("mask encoding", lambda: evaluated(found, max_detection_thresholds=[1, 2, 3]))
    assert sum("more than 3" in str(warning.message) for warning in caught) == 2  # with and without the switch


def test_other_values_than_0_and_1_are_left_alone():
    found = objects(3, torch.uint8)
    found["masks"] *= 255
    assert_left_alone("uint8 of 0 and 1", lambda: evaluated([found]))
