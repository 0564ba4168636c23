"""`python -m mylib check` on the CPU. test/emulator/test_check.py has it judge the CUDA kernels."""

import re

import pytest

from mylib import _check, ops

OPERATORS = sorted(name for name in ops.__all__ if name.islower())


def test_every_operator_has_a_row_with_two_times(capsys):
    status, printed = _check.main(["--small", "--device", "cpu"]), capsys.readouterr().out
    assert status == 0, printed
    assert re.findall(r"(?m)^(\w+) +\d+\.\d+ +\d+\.\d+ .* ok$", printed) == OPERATORS


def with_a_wrong_gradient(result):
    return 1.01 * result - 0.01 * result.detach()


def broken(result):
    raise RuntimeError("an illegal memory access\nand a long trace")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("box_iou", lambda result: 1.001 * result, "gradient 0 is off by"),
        ("point_sample", with_a_wrong_gradient, "gradient 1 is off by"),
        ("roi_align", lambda result: result * float("nan"), "is off by nan"),
        ("nms", lambda result: result[:-1], "has shape"),
        ("resize_argmax", lambda result: result.roll(1), "differs in"),
        ("reduce_max", lambda result: 1.05 * result if result.element_size() == 2 else result, "in float16"),
        ("mask_iou", broken, "an illegal memory access"),
    ],
)
def test_a_planted_fault_fails_its_row_and_the_command(monkeypatch, capsys, name, spoil, message):
    right = getattr(ops, name)
    monkeypatch.setattr(ops, name, lambda *arguments: spoil(right(*arguments)))
    assert _check.main([name, "masks_to_boxes", "--small", "--device", "cpu"]) == 1
    assert re.search(rf"\n{name} .*WRONG: .*{message}.*\nmasks_to_boxes .* ok\n", capsys.readouterr().out)
