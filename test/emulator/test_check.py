"""`python -m mylib check`, with the CUDA kernels in the place of the device."""

import pytest
import torch

import emulator
from mylib._check import check_on
from mylib._check.cases import make_cases
from mylib._check.trial import CPU, Trial

CASES = make_cases(small=True)


def on_the_emulator(name, spoil=lambda result: result):
    trial = Trial(name, CASES[name])
    assert trial.fault_on(CPU) is None  # the oracle's result is now kept, from the CPU kernels
    right = trial.function
    trial.function = lambda *arguments: spoil(right(*arguments))
    return trial


@pytest.mark.parametrize("name", CASES)
def test_the_cuda_kernels_pass(name):
    trial = on_the_emulator(name)
    with emulator.cuda_kernels():
        assert trial.fault_on(CPU) is None


def test_a_fault_planted_in_a_cuda_backward_kernel_is_caught(monkeypatch, capsys):
    trials, launch = [on_the_emulator(name) for name in ("roi_align_rotated", "nms")], emulator._Device.call

    def with_one_wrong_element(device, operator, /, *args, **kwargs):
        result = launch(device, operator, *args, **kwargs)
        if operator.name() == "mylib::_roi_align_rotated_backward":
            result[0, 1, 5, 5] += 0.01 * torch.linalg.vector_norm(result, torch.inf)
        return result

    monkeypatch.setattr(emulator._Device, "call", with_one_wrong_element)
    with emulator.cuda_kernels():
        assert check_on(CPU, trials) == ["roi_align_rotated"]
    assert "WRONG: in float32, result or gradient 1 is off by" in capsys.readouterr().out
