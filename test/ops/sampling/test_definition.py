"""How a definition is used, shown on ms_deform_attn."""

import pytest
import torch
from records import all_records

from mylib import ops
from mylib.ops._definition import definition_of

RECORD = all_records()["ms_deform_attn"]


def on_a_device_without_a_kernel(**arguments):
    """Enters the dispatcher where a tensor on such a device would."""
    return RECORD.operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.XPU), **arguments)


@pytest.mark.parametrize("seed", range(6))
def test_the_definition_gives_the_kernels_values_and_gradients(seed):
    arguments = RECORD.arguments(seed)
    actual = RECORD.with_gradients(definition_of("ms_deform_attn"), arguments)
    RECORD.assert_matches(actual, RECORD.with_gradients(ops.ms_deform_attn, arguments), arguments)


def test_a_device_without_a_kernel_runs_the_definition():
    arguments = RECORD.arguments()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = on_a_device_without_a_kernel(**arguments)
    assert "aten::embedding" in {event.name for event in profile.events()}
    RECORD.assert_matches(result, ops.ms_deform_attn(**arguments), arguments)


def test_arguments_are_checked_there_too():
    arguments = RECORD.arguments()
    with pytest.raises(ValueError, match="attention_weights must have shape"):
        on_a_device_without_a_kernel(**arguments | {"attention_weights": torch.ones(3)})
