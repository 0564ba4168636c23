"""The comparisons excuse nothing without need, and catch the faults that are planted for them."""

import dataclasses
import itertools

import pytest
import torch
from records import all_records, assert_matches, tensors_in
from records._allowances import ALLOWANCES

from fuzz.trial import Trial, make_trial, run_trial


def fuzzed(operator: str, first: int):
    """Calls of the fuzzer, from one that needed the allowance. Another CPU may need it a few calls later."""
    return lambda: (make_trial(all_records()[operator], number) for number in range(first, first + 2000))


def called(operator: str, make_arguments):
    record = all_records()[operator]
    return lambda: (Trial(record, "valid", record.function, make_arguments()) for _ in range(20))


def the_mean_of_centred_maps():
    maps, box = torch.randn(1, 9, 7, 7), torch.tensor([[0.0, 0, 0, 7, 7]])
    options = {"output_size": [1, 1], "spatial_scale": 1.0, "sampling_ratio": -1, "aligned": True}
    return {"input": maps - maps.mean((2, 3), keepdim=True), "boxes": box, **options}


def maps_at_the_threshold():
    logits = 0.3 + 3e-8 * torch.randn(2, 5, 7)
    return {"logits": logits, "size": [33, 41], "threshold": 0.3, "via": [13, 17], "crop": None}


def half_maps_with_a_wide_bias():
    arguments = all_records()["deform_conv2d"].arguments(dtype=torch.bfloat16)
    return arguments | {"bias": torch.randn(len(arguments["weight"]))}


WITNESSES = {
    "cancellation": called("roi_align", the_mean_of_centred_maps),
    "undecided": called("resize_masks", maps_at_the_threshold),
    "documented accuracy": called("deform_conv2d", half_maps_with_a_wide_bias),
    "NaN for infinity": fuzzed("resize_masks", 795),
    "overflow": fuzzed("generalized_box_iou", 718),
    "no derivative": fuzzed("box_iou", 21),
    "vanishing gradient": fuzzed("generalized_box_iou_loss", 581),
    "whole point": fuzzed("point_sample", 50),
    "whole box": fuzzed("box_iou", 27),
}


def is_fault(trial) -> bool:
    try:
        run_trial(trial)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("name", ALLOWANCES)
def test_an_allowance_is_still_needed(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(ALLOWANCES, name)
        witness = next(filter(is_fault, WITNESSES[name]()), None)
    assert witness, "its witness no longer needs it: delete the allowance, or name another witness"
    assert run_trial(witness) == "matched"


def test_a_small_value_is_not_taken_for_zero():
    with pytest.raises(AssertionError):
        assert_matches(torch.zeros(3), torch.full((3,), 2.9e-5), 3e-5)


@pytest.mark.parametrize("name", [name for name, record in all_records().items() if record.differentiable])
def test_an_error_of_one_percent_in_a_gradient_is_caught(name):
    record = all_records()[name]
    for seed in record.seeds_with_gradients(15 if name == "box_iou_rotated_loss" else 2):
        arguments = record.arguments(seed)
        expected = record.with_gradients(record.function, arguments)
        for position in range(-len(tensors_in(arguments, record.differentiable)), 0):
            if expected[position].any():
                planted = list(expected)
                planted[position] = 1.01 * expected[position]
                with pytest.raises(AssertionError):
                    record.assert_matches(planted, expected, arguments)


def unnoticed_errors(name: str, error: float, how_many: int) -> list[int]:
    """Of trials with hostile values and a result that is all ordinary, those that pass with `error` added to it."""
    record, unnoticed = all_records()[name], []

    def is_telling(trial):
        if trial.kind != "hostile values" or run_trial(trial) != "matched":
            return False
        result = trial.function(**trial.arguments)
        return result.numel() >= 1 and bool((result.abs() <= 40).all())

    trials = ((number, make_trial(record, number)) for number in itertools.count())
    for number, trial in itertools.islice((pair for pair in trials if is_telling(pair[1])), how_many):
        if not is_fault(dataclasses.replace(trial, function=lambda f=trial.function, **given: f(**given) + error)):
            unnoticed.append(number)
    return unnoticed


@pytest.mark.parametrize("name", ["generalized_box_iou_loss", "box_iou"])
def test_a_huge_box_does_not_excuse_a_bounded_result(name):
    assert unnoticed_errors(name, 0.01, 60) == []


def test_a_doubtful_pixel_excuses_only_its_share_of_the_stability():
    record, logits = all_records()["mask_stability"], 3 * torch.randn(1, 20, 20)
    logits[0, 3, 3], logits[0, 9, 9], logits[0, 15, 15] = 1, torch.inf, torch.nan
    arguments = {"logits": logits, "size": [20, 20], "threshold": 0.0, "offset": 1.0, "via": None, "crop": None}
    score, one_pixel = record.function(**arguments), 1 / (logits > -1).sum()
    record.assert_matches(score + one_pixel, score, arguments)
    with pytest.raises(AssertionError):
        record.assert_matches(score + 0.1, score, arguments)
