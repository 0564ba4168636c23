"""The benchmarks' whole YOLO models, at a small size."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

import mylib
from benchmarks.cases import trained, yolo

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")


@pytest.mark.parametrize(
    ("build", "setting", "names"),
    [
        (yolo.prediction, yolo.YOLO_SEG, ["non_max_suppression", "process_mask"]),
        (yolo.validation, yolo.YOLO_SEG, ["non_max_suppression", "process_mask", "_process_batch"]),
        (yolo.validation, yolo.YOLO_OBB, ["non_max_suppression", "batch_probiou"]),
        (yolo.training_step, yolo.YOLO_SEG, ["get_assigned_targets_and_loss", "calculate_segmentation_loss"]),
        (yolo.training_step, yolo.YOLO_OBB, ["v8OBBLoss.loss"]),
    ],
    ids=["predict-seg", "validate-seg", "validate-obb", "train-seg", "train-obb"],
)
def test_whole_models_pass_the_check(build, setting, names):
    case = build(replace(setting, side=128, objects=5, object_sides=(0.15, 0.4)))
    expected = case.reference()
    with mylib.accelerate(check=True) as handle:
        assert case.check(case.reference(), expected) is None
    assert all(any(called.endswith(name) for called in handle.calls) for name in names), handle.report()
    assert handle.differences == []


def test_each_object_of_a_mosaic_has_its_number_inside_its_box():
    batch = trained.mosaics(2, 3, torch.Generator().manual_seed(0))
    for image, numbers in enumerate(batch["masks"]):
        boxes = batch["bboxes"][batch["batch_idx"] == image]
        x, y = (boxes[:, :2] * len(numbers)).long().T
        assert numbers[y, x].tolist() == list(range(1, len(boxes) + 1))
