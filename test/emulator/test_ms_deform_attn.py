"""The paths of the CUDA deformable attention that the record's samples miss."""

import pytest
import torch
from records import all_records
from records.ms_deform_attn import problem

from emulator import ASCENDING, DEFAULT_GPU, DESCENDING, H100, SHUFFLED, cuda_kernels

RECORD = all_records()["ms_deform_attn"]


@pytest.mark.parametrize(("deterministic", "gpu"), [(False, DEFAULT_GPU), (False, H100), (True, DEFAULT_GPU)])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"shapes": [(1 + i % 3, 1 + i % 2) for i in range(17)]}, id="shapes read on the device"),
        pytest.param({"shapes": [(3, 4)], "depth": 264}, id="more packs than lanes"),
        pytest.param({"shapes": [(3, 4)], "depth": 20}, id="fewer packs than lanes"),
        pytest.param({"shapes": [(1, 1), (1, 1), (2, 1)], "batch": 3, "queries": 90}, id="more threads than the grid"),
        pytest.param({"shapes": [(35, 34), (1, 100)], "queries": 70, "heads": 1}, id="several tiles"),
        pytest.param({"shapes": [(1, 130)], "queries": 20, "heads": 1}, id="more tiles than tasks"),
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


@pytest.mark.parametrize(
    ("dtype", "gpu", "order"),
    [(torch.float32, H100, SHUFFLED), (torch.bfloat16, H100, ASCENDING), (torch.float64, DEFAULT_GPU, DESCENDING)],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"shapes": [(19, 5), (2, 3)], "queries": 101, "points": 26}, id="the queries are the pixels"),
        pytest.param({"shapes": [(40, 70)], "queries": 163, "points": 16, "depth": 3}, id="cells that share a bin"),
        pytest.param({"shapes": [(2, 3)], "queries": 161, "points": 16, "depth": 132}, id="two slabs of channels"),
    ],
)
def test_more_samples_than_a_tile_holds(options, dtype, gpu, order):
    arguments = problem(**({"heads": 1, "depth": 12} | options), dtype=dtype)
    arguments["sampling_locations"][0, 0, 0, 0, :2, 0] = torch.tensor([torch.nan, torch.inf])
    with cuda_kernels(order, gpu=gpu):
        actual = RECORD.with_gradients(RECORD.function, arguments)
    RECORD.assert_matches(actual, RECORD.with_gradients(RECORD.function, arguments), arguments)


def test_many_samples_of_several_images_and_heads():
    arguments = problem([(4, 3)], batch=2, queries=130, heads=2, depth=4, points=20, dtype=torch.float32)
    with cuda_kernels():
        actual = RECORD.with_gradients(RECORD.function, arguments)
    RECORD.assert_matches(actual, RECORD.with_gradients(RECORD.function, arguments), arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"depth": 2**27 + 1}, "heads times the channels"), ({"points": 2**30 + 1}, "levels times the points")],
)
def test_sizes_past_32_bits_are_refused(options, message):
    with cuda_kernels(), pytest.raises(ValueError, match=message):
        RECORD.function(**problem([(1, 1)], batch=0, **options))
