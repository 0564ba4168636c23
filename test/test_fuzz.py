"""A short slice of `make fuzz`, without the sanitizers, and proof that the fuzzer can see a fault."""

import pytest
from fuzz.campaign import fuzz
from records import all_records
from support.faulty import fuzz_faulty_nms
from support.isolation import run_isolated

pytestmark = pytest.mark.subprocess


@pytest.mark.parametrize("name", all_records())
def test_hostile_calls_match_the_reference_or_get_a_clear_error(name):
    counts, faults = run_isolated(fuzz, name, range(200))
    assert not faults, "\n".join(faults)
    assert counts["matched"] and counts["refused"]


@pytest.mark.parametrize(
    ("fault", "report"),
    [("wrong value", "AssertionError"), ("vague error", "RuntimeError: oops"), ("crash", "died with exit code -9")],
)
def test_a_fault_on_hostile_input_is_reported(fault, report):
    counts, faults = run_isolated(fuzz_faulty_nms, fault)
    assert counts.total() == 100 and counts["matched"]
    assert faults and all(report in text and "--replay" in text for text in faults)
