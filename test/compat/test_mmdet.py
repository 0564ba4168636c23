"""Unmodified mmdet on mmcv-lite, under `python -m mylib run`. One process does all the work."""

import importlib.util
import json
import math
import os
import subprocess
import sys

import pytest
from support import PROJECT_ROOT

pytestmark = [
    pytest.mark.subprocess,
    pytest.mark.skipif(not importlib.util.find_spec("mmdet"), reason="mmdet is not installed"),
]

R_CNN = {"nms", "roi_align", "_roi_align_backward", "box_iou"}
DEFORMABLE = {"deform_conv2d", "_deform_conv2d_backward"}
ATTENTION = {"ms_deform_attn", "_ms_deform_attn_backward"}
OPERATORS = {
    "mask_rcnn": R_CNN | {"paste_masks"},
    "rtmdet": {"nms", "generalized_box_iou", "dynamic_k_assign"},
    "dcn": R_CNN | DEFORMABLE,
    "dcnv2": R_CNN | DEFORMABLE,
    "dyhead": DEFORMABLE | {"nms"},
    "dino": ATTENTION,
    "mask2former": ATTENTION,
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mmdet")
    paths = os.pathsep.join(map(str, (PROJECT_ROOT, PROJECT_ROOT / "test", os.environ.get("PYTHONPATH", ""))))
    environment = os.environ | {"PYTHONPATH": paths, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    command = [sys.executable, "-m", "mylib", "run", "-m", "support.mmdet_models", folder]
    subprocess.run(command, env=environment, cwd=folder, check=True)
    outcomes = json.loads((folder / "outcomes.json").read_text())

    def of(name):
        assert "error" not in outcomes[name], outcomes[name]["error"]
        return outcomes[name]

    return of


@pytest.mark.parametrize("model", OPERATORS)
def test_a_model_predicts_and_takes_a_training_step(outcome, model):
    result = outcome(model)
    assert OPERATORS[model] <= set(result["operators"])
    assert result["detections"] and result["finite"] and result["changed"]


@pytest.mark.parametrize(
    ("config", "functions"),
    [
        ("guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py", {"masked_conv2d"}),
        ("pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py", {"nms_match"}),
        ("carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py", {"carafe_forward", "carafe_backward"}),
        ("dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py", {"deform_roi_pool_forward", "deform_roi_pool_backward"}),
    ],
)
def test_a_config_trains_and_is_validated_by_its_own_metric(outcome, config, functions):
    result = outcome(config)
    assert functions <= set(result["called"])
    assert math.isfinite(result["scalars"]["train/loss"]) and 0 <= result["scalars"]["val/coco/bbox_mAP"] <= 1


def test_the_runner_trains_and_its_checkpoint_loads(outcome):
    result = outcome("runner")
    assert len(result["losses"]) == 12 and sum(result["losses"][-2:]) < 0.8 * sum(result["losses"][:2])
    assert result["masks"] == [10, 64, 64]


def test_dynamic_k_assigners_are_switched(outcome):
    result = outcome("dynamic_k")
    assert result["calls"] == {"SimOTAAssigner": 3, "DynamicSoftLabelAssigner": 3}, result["report"]
    assert result["differences"] == []


def test_overlaps_and_mask_pasting_are_switched(outcome):
    result = outcome("switch")
    assert result["calls"] == {"bbox_overlaps": 6, "_predict_by_feat_single": 2}
    assert result["differences"] == [] and result["failed"] == {}
    assert "Provided by mylib:\n  mmcv._ext\n" in result["report"]


def test_the_hungarian_assigner_is_switched(outcome):
    result = outcome("hungarian")
    assert result["calls"] == 3 and result["actual"] == result["expected"]
