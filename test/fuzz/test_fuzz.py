"""A short slice of `make fuzz`, without the sanitizers, and proof that the fuzzer can see a fault."""

import math

import pytest
from records import all_records
from support.faulty import causes_of_an_endless_loop, fuzz_faulty_nms, unnoticed_gradients
from support.isolation import run_isolated

from fuzz.campaign import fuzz
from fuzz.trial import Trial, is_clear

pytestmark = pytest.mark.subprocess


@pytest.mark.parametrize("name", all_records())
def test_hostile_calls_match_the_reference_or_get_a_clear_error(name):
    counts, faults = run_isolated(fuzz, name, range(200))
    assert not faults, "\n".join(faults)
    assert counts["matched"] and counts["refused"]


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("wrong value", "AssertionError"),
        ("vague error", "RuntimeError: oops"),
        ("torch's error", "IndexError"),
        ("crash", "died with exit code -9"),
    ],
)
def test_a_fault_on_hostile_input_is_reported(fault, report):
    counts, faults = run_isolated(fuzz_faulty_nms, fault)
    assert counts.total() == 100 and counts["matched"]
    assert faults and all(report in text and "--replay" in text for text in faults)


@pytest.mark.parametrize("value", [math.nan, 0.0])
@pytest.mark.parametrize("name", ["roi_align", "deform_conv2d", "ms_deform_attn"])
def test_a_hostile_value_does_not_excuse_every_gradient(name, value):
    assert unnoticed_gradients(name, value, 25) == []


def test_a_slow_reference_is_not_taken_for_a_hang():
    slow, hung = run_isolated(causes_of_an_endless_loop)
    assert "reference is too slow" in slow and hung == "it hung"


@pytest.mark.parametrize(
    ("message", "clear"),
    [
        ("reduce_max: dim must be from -2 to 1, got 5", True),
        ("dim must name each dimension once", True),
        ("index 5 is out of bounds for dimension 0", False),
        ("Expected the input to have 2 elements at dim 1", False),
        ("reduce_max: INTERNAL ASSERT FAILED", False),
    ],
)
def test_an_error_is_clear_only_if_it_speaks_of_the_call(message, clear):
    record = all_records()["reduce_max"]
    assert is_clear(message, Trial(record, "disagreeing", record.function, record.arguments())) == clear
