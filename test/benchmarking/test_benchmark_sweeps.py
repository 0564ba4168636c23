"""The model of many cores, and the random shapes. Nothing here depends on how long a call takes."""

import pytest
import torch

from benchmarks import cores
from benchmarks.cases.deform_conv2d import convolve, operands
from benchmarks.shapes import __main__ as shapes
from benchmarks.shapes.draws import DRAWS, trial_of
from benchmarks.shapes.features import turned_crops
from mylib import ops


def test_the_model_gives_each_task_to_the_first_free_thread():
    recording = cores.Recording(1, [cores.Region(0.5, [3, 1, 1, 2]), cores.Region(0, [4])])
    assert [recording.seconds_on(threads) for threads in (1, 2, 4)] == pytest.approx([12.5, 9.5, 8.5], abs=1e-3)


def test_a_recorded_call_is_planned_for_many_threads_and_keeps_its_result():
    torch.set_num_threads(1)
    tensors, results = operands((1, 32, 7, 7), 256, 3, 1), []
    alone, shared = (cores.record(lambda: results.append(convolve(ops, *tensors)), threads) for threads in (1, 16))
    assert not alone.regions and max(len(region.tasks) for region in shared.regions) >= 16
    assert torch.equal(*results)
    assert torch.ops.mylib._stop_task_clock() == []


@pytest.mark.parametrize("operator", DRAWS)
def test_a_seed_names_one_call_that_both_sides_can_make(operator):
    trial = trial_of(operator, 1)
    assert trial.description == trial_of(operator, 1).description != trial_of(operator, 2).description
    trial.ours(), trial.reference()


def test_the_plain_turned_crops_are_roi_align_rotated_away_from_the_edge():
    image, boxes = torch.randn(1, 3, 40, 60), torch.tensor([[30, 20, 18, 9, 25.0], [20, 22, 7, 15, -100]])
    expected = ops.roi_align_rotated(image, [boxes], 5, 1.0, 2)
    torch.testing.assert_close(turned_crops(image, boxes, 5, 2), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("ours", "reference", "status"), [(2e-3, 1e-3, 1), (1.05e-3, 1e-3, 0), (90e-6, 40e-6, 0)])
def test_only_a_clear_loss_on_a_long_call_fails(ours, reference, status, monkeypatch, capsys):
    monkeypatch.setattr(shapes, "time_in_turns", lambda label, *_: shapes.Timing(label, ours, reference))
    assert shapes.main(["nms", "--count", "2", "--seed", "5"]) == status
    assert ("nms, seed 6" in capsys.readouterr().out) == (reference > 50e-6)
