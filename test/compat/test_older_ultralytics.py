"""An older ultralytics keeps its own results. `make test-older-clients` puts one in front of the installed release."""

from importlib.util import find_spec

import pytest
import torch
from records import assert_identical, assert_matches
from support.probes import import_patched_modules, run_probes

import mylib
from benchmarks.cases._ultralytics import import_ultralytics
from benchmarks.cases.assign import as_ultralytics_takes, training_batch
from benchmarks.inputs import random_boxes


@pytest.fixture(autouse=True)
def older_release():
    if not find_spec("ultralytics") or import_ultralytics("cfg").__version__ != "8.3.200":
        pytest.skip("needs ultralytics 8.3.200")


def test_only_the_mask_functions_fail_their_probes():
    import_patched_modules("ultralytics")
    with mylib.accelerate() as handle:
        failed = run_probes(handle, "ultralytics")[1]
    assert set(failed) == {"ultralytics.utils.ops.process_mask", "ultralytics.utils.ops.process_mask_native"}, failed


def test_masks_that_are_cropped_before_the_resize_stay_so():
    process_mask = import_ultralytics("utils.ops").process_mask
    arguments = torch.randn(4, 16, 16), torch.randn(3, 4), random_boxes(3, 64, 64, (9, 40)), (64, 64), True
    expected = process_mask(*arguments)
    with mylib.accelerate() as handle:
        assert_identical(process_mask(*arguments), expected)
    assert "process_mask: this version gives other results" in handle.report()


def test_nms_still_writes_corners_into_the_prediction():
    suppress = import_ultralytics("utils.nms").non_max_suppression
    ours = torch.cat([40 * torch.rand(2, 4, 200), torch.rand(2, 3, 200)], 1)
    theirs = ours.clone()
    expected = suppress(theirs, multi_label=True, max_time_img=1e9)
    with mylib.accelerate() as handle:
        assert_identical([*suppress(ours, multi_label=True), ours], [*expected, theirs])
    assert handle.calls["ultralytics.utils.nms.non_max_suppression"] == 1


def test_fast_nms_still_suppresses_at_the_threshold():
    fast_nms = import_ultralytics("utils.nms").TorchNMS.fast_nms
    arguments = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3]]), torch.tensor([0.9, 0.8]), 0.75
    expected = fast_nms(*arguments).tolist()
    with mylib.accelerate() as handle:
        assert fast_nms(*arguments).tolist() == expected == [0]
    assert handle.calls["ultralytics.utils.nms.TorchNMS.fast_nms"] == 1


def test_the_assigner_enlarges_no_box():
    assigner = import_ultralytics("utils.tal").TaskAlignedAssigner(10, 4, 0.5)
    batch = as_ultralytics_takes(*training_batch([20, 3], 192, 4))
    expected = assigner(*batch)[2]
    with mylib.accelerate() as handle:
        assert_matches(assigner(*batch)[2], expected, 1e-4)
    assert handle.calls["ultralytics.utils.tal.TaskAlignedAssigner"] == 1
