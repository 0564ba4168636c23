"""The paths of the CUDA deformable attention that the record's samples miss."""

import pytest
import torch
from records import all_records
from records.ms_deform_attn import problem

from emulator import DEFAULT_GPU, H100, cuda_kernels

RECORD = all_records()["ms_deform_attn"]


@pytest.mark.parametrize(("deterministic", "gpu"), [(False, DEFAULT_GPU), (False, H100), (True, DEFAULT_GPU)])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"shapes": [(1 + i % 3, 1 + i % 2) for i in range(17)]}, id="shapes read on the device"),
        pytest.param({"shapes": [(3, 4)], "depth": 264}, id="more packs than lanes"),
        pytest.param({"shapes": [(3, 4)], "depth": 20}, id="fewer packs than lanes"),
        pytest.param({"shapes": [(1, 1), (1, 1), (2, 1)], "batch": 3, "queries": 90}, id="more threads than the grid"),
        pytest.param({"shapes": [(3, 4)], "depth": 0}, id="no channels"),
        pytest.param({"shapes": [(3, 4)], "points": 0}, id="no points"),
        pytest.param({"shapes": []}, id="no levels"),
    ],
)
def test_matches_the_cpu(options, deterministic, gpu):
    arguments = problem(**({"depth": 7} | options), dtype=torch.float32)
    with cuda_kernels(deterministic=deterministic, gpu=gpu):
        actual = RECORD.with_gradients(RECORD.function, arguments)
    RECORD.assert_matches(actual, RECORD.with_gradients(RECORD.function, arguments), arguments)
