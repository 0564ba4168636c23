"""The paths of deform_conv2d that the record's small samples miss. The emulator's workspace is 2 MB."""

import pytest
import torch
from records import all_records, map_tensors

from emulator import cuda_kernels
from mylib import ops

RECORD = all_records()["deform_conv2d"]


def call(images, channels, side, filters, groups=1, offset_groups=1, kernel=1):
    taps = offset_groups * kernel**2
    return {
        "input": torch.randn(images, channels, side, side),
        "offset": 1.5 * torch.randn(images, 2 * taps, side, side),
        "weight": torch.randn(filters, channels // groups, kernel, kernel) / channels**0.5,
        "bias": torch.randn(filters),
        "padding": (kernel // 2, kernel // 2),
        "mask": torch.rand(images, taps, side, side),
    }


def check(arguments, deterministic):
    with cuda_kernels(deterministic=deterministic):
        actual = RECORD.with_gradients(ops.deform_conv2d, arguments)
    RECORD.assert_matches(actual, RECORD.with_gradients(ops.deform_conv2d, arguments), arguments)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("images", "side"), [(2, 17), (7, 9)], ids=["parts of an image", "several images"])
def test_more_than_one_slab(images, side, layout):
    arguments = call(images, 8, side, 2048, groups=2)  # so many filters that a slab holds 255 pixels
    arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    check(arguments, deterministic=layout == torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("channels", "groups", "offset_groups"), [(80, 1, 1), (48, 3, 2), (37, 1, 1)])
def test_wide_packs_and_teams_that_loop(channels, groups, offset_groups, dtype):
    arguments = map_tensors(lambda tensor: tensor.to(dtype), call(1, channels, 3, 6, groups, offset_groups, 3))
    for deterministic in (False, True):
        check(arguments, deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
def test_each_gradient_alone(deterministic):
    a = call(2, 4, 3, 5)
    operands = torch.randn(2, 5, 3, 3), a["input"], a["offset"], a["weight"], (1, 1), (0, 0), (1, 1), a["mask"]
    for wanted in (0, 1, 2, 4, 8, 16):
        with cuda_kernels(deterministic=deterministic):
            actual = torch.ops.mylib._deform_conv2d_backward(*operands, wanted)
        RECORD.assert_matches(actual, torch.ops.mylib._deform_conv2d_backward(*operands, wanted), a)


def test_whole_positions_and_the_edge_at_minus_one():
    arguments = call(1, 4, 4, 3, kernel=3)
    arguments["offset"].round_()
    check(arguments, deterministic=False)
