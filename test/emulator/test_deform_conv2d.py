"""The paths of deform_conv2d that the record's small samples miss. The emulator's workspace is 2 MB."""

import pytest
import torch
from records import all_records, map_tensors
from torch.utils._python_dispatch import TorchDispatchMode

from emulator import DEFAULT_GPU, H100, cuda_kernels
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


def check(arguments, deterministic, gpu=DEFAULT_GPU):
    with cuda_kernels(deterministic=deterministic, gpu=gpu):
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 136, 3, 4, 1, 1, 3), id="two slabs of channels"),
        pytest.param((2, 8, 12, 4, 2, 2, 3), id="two stretches of samples"),
        pytest.param((1, 8, 35, 2), id="cells that share a bin"),
    ],
)
def test_corners_merged_before_vector_atomics(shape, dtype):
    check(map_tensors(lambda tensor: tensor.to(dtype), call(*shape)), deterministic=False, gpu=H100)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("images", "channels", "side", "offset_groups", "kernel"),
    [
        pytest.param(2, 144, 3, 2, 3, id="whole packs, several lines"),
        pytest.param(1, 11, 9, 1, 3, id="odd channels"),
        pytest.param(2, 2, 33, 1, 1, id="several shares of rows"),
    ],
)
def test_depthwise(images, channels, side, offset_groups, kernel, dtype):
    arguments = map_tensors(
        lambda tensor: tensor.to(dtype), call(images, channels, side, channels, channels, offset_groups, kernel)
    )
    check(arguments, deterministic=dtype == torch.float64, gpu=H100)


def test_depthwise_in_more_than_one_slab():
    check(call(1, 2, 15, 2, groups=2, offset_groups=2, kernel=5), deterministic=True)  # sorting fills the workspace


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "mylib":
            with self:  # to see the operators that it calls
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        if "bmm" in function.name():
            self.dtypes.append(args[1].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("groups", "products"), [(1, 2), (8, 0)], ids=["dense", "depthwise"])
def test_the_backward_multiplies_in_16_bits_or_not_at_all(groups, products):
    a = map_tensors(torch.Tensor.half, call(1, 8, 3, 8, groups))
    operands = a["input"], a["input"], a["offset"], a["weight"], (1, 1), (0, 0), (1, 1), a["mask"]
    with cuda_kernels(), Products() as seen:
        torch.ops.mylib._deform_conv2d_backward(*operands, 31)
    assert seen.dtypes == [torch.float16] * products


@pytest.mark.parametrize("wide_offsets", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_products_do_not_swamp_the_offsets_gradient_on_a_smooth_map(dtype, wide_offsets):
    """Corners differ by a hundredth of their size, and no sample lies over the edge, where they would differ more."""
    arguments = call(1, 32, 8, 16)
    arguments["input"] = 100 + arguments["input"]
    arguments["offset"] = torch.rand(1, 2, 8, 8) * 0.8 + 0.1
    arguments["offset"][:, 0, -1] -= 1
    arguments["offset"][:, 1, :, -1] -= 1
    arguments = map_tensors(lambda tensor: tensor.to(dtype), arguments, RECORD.data if wide_offsets else None)
    with cuda_kernels():
        actual = RECORD.with_gradients(ops.deform_conv2d, arguments)[2]
    exact = RECORD.expected(arguments)[2]
    error = (actual.double() - exact).norm() / exact.norm()
    assert error < (3e-5 if wide_offsets else torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("groups", [1, 4], ids=["dense", "depthwise"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_each_gradient_alone(deterministic, groups):
    a = call(2, 4, 3, 4, groups)
    operands = torch.randn(2, 4, 3, 3), a["input"], a["offset"], a["weight"], (1, 1), (0, 0), (1, 1), a["mask"]
    for wanted in (0, 1, 2, 4, 8, 16):
        with cuda_kernels(deterministic=deterministic):
            actual = torch.ops.mylib._deform_conv2d_backward(*operands, wanted)
        RECORD.assert_matches(actual, torch.ops.mylib._deform_conv2d_backward(*operands, wanted), a)


def test_whole_positions_and_the_edge_at_minus_one():
    arguments = call(1, 4, 4, 3, kernel=3)
    arguments["offset"].round_()
    check(arguments, deterministic=False)
