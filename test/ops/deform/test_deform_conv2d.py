import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from records import all_records, assert_identical, assert_matches, map_tensors
from support.memory import peak_bytes

from mylib import ops

RECORD = all_records()["deform_conv2d"]
OPERANDS = RECORD.differentiable


def call(shape, filters, kernel=3, groups=1, offset_groups=1, spread=2.0, device="cpu"):
    """Arguments of a convolution that keeps the map's size."""
    images, channels, height, width = shape
    taps = offset_groups * kernel**2
    tensors = {
        "input": torch.randn(shape),
        "offset": spread * torch.randn(images, 2 * taps, height, width),
        "weight": torch.randn(filters, channels // groups, kernel, kernel) / kernel / (channels // groups) ** 0.5,
        "bias": torch.randn(filters),
        "mask": torch.rand(images, taps, height, width),
    }
    return map_tensors(lambda tensor: tensor.to(device), tensors) | {"padding": (kernel // 2, kernel // 2)}


def results(arguments):
    return RECORD.with_gradients(ops.deform_conv2d, arguments)


def assert_agrees_with_reference(arguments):
    RECORD.assert_matches(results(arguments), RECORD.expected(arguments), arguments)


def test_offsets_are_y_then_x_and_interpolate(device):
    image = torch.tensor([[[[1.0, 2.0], [5.0, 10.0]]]], device=device)
    offset = torch.tensor([0.5, 0.0], device=device).view(1, 2, 1, 1).expand(1, 2, 2, 2)
    assert ops.deform_conv2d(image, offset, image.new_ones(1, 1, 1, 1)).tolist() == [[[[3.0, 6.0], [2.5, 5.0]]]]


@given(
    groups=st.integers(1, 3),
    width=st.integers(1, 20),
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 3),
    padding=st.integers(0, 3),
    dilation=st.integers(1, 2),
    shift=st.tuples(st.integers(-3, 3), st.integers(-3, 3)),
)
def test_a_whole_shift_is_conv2d_of_the_shifted_map(groups, width, kernel, stride, padding, dilation, shift):
    image, weight = torch.randn(2, groups * width, 9, 8), torch.randn(2 * groups, width, *kernel)
    shifted = F.pad(image, [padding - shift[1], padding + shift[1], padding - shift[0], padding + shift[0]])
    expected = F.conv2d(shifted, weight, None, stride, 0, dilation, groups)
    offset = torch.tensor(shift * math.prod(kernel)).float().view(1, -1, 1, 1).expand(2, -1, *expected.shape[2:])
    assert_matches(ops.deform_conv2d(image, offset, weight, None, stride, padding, dilation), expected, 1e-5)


@settings(max_examples=25)
@given(
    groups=st.sampled_from([1, 1, 2, 3, 4]),
    offset_groups=st.sampled_from([1, 1, 2, 3]),
    width=st.integers(1, 40),
    filters=st.integers(1, 20),
    size=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    channels_last=st.booleans(),
)
def test_any_cut_into_groups_matches_the_reference(groups, offset_groups, width, filters, size, channels_last):
    shape = (size[0], math.lcm(groups, offset_groups) * width, *size[1:])
    arguments = call(shape, groups * filters, 3, groups, offset_groups)
    if channels_last:
        arguments = map_tensors(lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t, arguments)
    assert_agrees_with_reference(arguments)


TILED = {
    "several chunks and slices": ((1, 70, 30, 31), 13),
    "tiles that span images": ((90, 20, 3, 2), 9),
    "one-pixel maps": ((40, 8, 1, 1), 8),
    "depthwise": ((2, 52, 21, 20), 104, 3, 52),
    "depthwise, one filter each": ((2, 270, 9, 10), 270, 3, 270, 2),
    "depthwise, taps in two passes": ((1, 44, 7, 9), 44, 7, 44),
    "an offset group for each channel": ((1, 6, 30, 30), 6, 3, 6, 6),
    "groups across chunks": ((1, 120, 21, 20), 35, 3, 5, 2),
    "wide chunks": ((8, 300, 8, 7), 7, 1),
    "few pixels and many filters": ((1, 40, 7, 7), 150),
    "few pixels and wide groups": ((1, 40, 5, 6), 100, 3, 2),
    "several stages": ((1, 16, 90, 100), 3),
    "large kernel": ((1, 18, 12, 11), 5, 11),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TILED)
def test_many_tiles_match_the_reference(name, dtype, device):
    arguments = map_tensors(lambda tensor: tensor.to(dtype), call(*TILED[name], device=device))
    assert_agrees_with_reference(arguments)


@pytest.mark.parametrize("name", TILED)
def test_many_tiles_give_the_same_bits_on_any_threads(name):
    arguments = call(*TILED[name])
    torch.set_num_threads(1)
    serial = results(arguments)
    for threads in (2, 3, 16):
        torch.set_num_threads(threads)
        assert_identical(results(arguments), serial)


# Shapes with enough filters for a CPU's bfloat16 instructions.
WIDE = {
    "an odd number of pixels": ((1, 34, 9, 15), 33),
    "several strips": ((2, 16, 30, 31), 48),
    "few pixels": ((1, 40, 5, 5), 150),
    "groups": ((1, 72, 6, 7), 70, 3, 2),
    "one tap": ((2, 66, 7, 9), 40, 1),
    "odd channels": ((1, 35, 6, 7), 40),
}


@pytest.mark.parametrize("name", WIDE)
def test_bfloat16_products_match_the_reference_on_any_threads(name, monkeypatch):
    arguments = map_tensors(lambda tensor: tensor.bfloat16(), call(*WIDE[name]))
    assert_agrees_with_reference(arguments)
    torch.set_num_threads(1)
    serial = results(arguments)
    for threads in (2, 3, 16):
        torch.set_num_threads(threads)
        assert_identical(results(arguments), serial)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_agrees_with_reference(arguments)


def test_a_nan_with_every_bit_set_is_not_rounded_to_zero():
    arguments = map_tensors(lambda tensor: tensor.bfloat16(), call((1, 16, 5, 5), 32))
    arguments["mask"] = arguments["mask"].float()
    arguments["mask"].view(torch.int32)[0, 0, 2, 2] = 2**31 - 1
    assert ops.deform_conv2d(**arguments).isnan().nonzero()[:, 2:].tolist() == [[2, 2]] * 32


def test_each_choice_of_gradients_gives_those_and_no_others(device):
    a = call((2, 20, 6, 5), 7, device=device)
    grad = torch.randn(2, 7, 6, 5, device=device)

    def backward(wanted):
        arguments = grad, a["input"], a["offset"], a["weight"], (1, 1), (1, 1), (1, 1), a["mask"], wanted
        return torch.ops.mylib._deform_conv2d_backward(*arguments)

    everything = backward(31)
    for wanted in range(31):
        assert_matches(
            backward(wanted), [g if wanted >> i & 1 else grad.new_empty(0) for i, g in enumerate(everything)], 1e-6
        )
    with pytest.raises(ValueError, match="wanted must be from 0 to 31, got 32"):
        backward(32)


@pytest.mark.parametrize("channels", [2, 6, 32])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_offset_reaches_only_the_outputs_that_use_it(axis, channels, device):
    arguments = call((2, channels, 5, 6), 4, groups=2, offset_groups=2, device=device)
    arguments["offset"][1, 18 + 2 * 4 + axis, 2, 3] = math.nan
    expected = torch.zeros(2, 4, 5, 6, dtype=torch.bool, device=device)
    expected[1, 2:, 2, 3] = True
    output, grad_input, grad_offset, *_ = results(arguments)
    assert torch.equal(output.isnan(), expected)
    assert grad_input.isfinite().all()
    assert grad_offset.isnan().nonzero().tolist() == [[1, 26, 2, 3], [1, 27, 2, 3]]


@pytest.mark.parametrize("far", [math.inf, -math.inf, 3e38, -1e10, 2.0**31, 2.0**32])
def test_a_far_offset_samples_zero_and_has_zero_gradients(far, device):
    arguments = call((1, 5, 4, 4), 3, device=device)
    arguments["offset"][:, 0::4] = far
    arguments["offset"][:, 3::4] = far
    arguments["input"].fill_(math.nan)
    output, grad_input, grad_offset, grad_weight, _, grad_mask = results(arguments)
    assert torch.equal(output, arguments["bias"].view(1, 3, 1, 1).expand_as(output))
    assert all(torch.equal(grad, torch.zeros_like(grad)) for grad in (grad_input, grad_offset, grad_weight, grad_mask))


@pytest.mark.parametrize("channels", [1, 3, 11, 16])
def test_a_nan_pixel_stays_out_of_its_neighbours(channels, device):
    """Vectors run past a pixel's channels into the next pixel's."""
    arguments = call((1, channels, 1, 8), 2, kernel=1, spread=0, device=device)
    arguments["input"][..., 4] = math.nan
    arguments["mask"][..., 1] = math.nan
    output, grad_input, _, _, _, grad_mask = results(arguments)
    assert output.isnan().any(1).flatten().nonzero().flatten().tolist() == [1, 3, 4]
    assert grad_mask.isnan().flatten().nonzero().flatten().tolist() == [3, 4]
    assert grad_input.isnan().any(1).flatten().nonzero().flatten().tolist() == [1, 2]


def test_whole_positions_take_the_right_hand_derivative(device):
    image = torch.tensor([[[[3.0, 7.0]]]], device=device)
    offset = torch.zeros(1, 2, 1, 6, device=device, requires_grad=True)  # x runs from -2 to 3

    def convolve(offset):
        return ops.deform_conv2d(image, offset, image.new_ones(1, 1, 1, 1), padding=(0, 2))

    (grad,) = torch.autograd.grad(convolve(offset).sum(), offset)
    assert grad[0, :, 0].tolist() == [[0, 0, -3, -7, 0, 0], [0, 3, 4, -7, 0, 0]]
    assert torch.equal(torch.func.jacfwd(lambda offset: convolve(offset).sum())(offset), grad)


def test_zero_offsets_have_torchvisions_gradients():
    arguments = call((2, 9, 5, 6), 4, spread=0)
    RECORD.assert_matches(results(arguments), RECORD.with_gradients(RECORD.torchvision, arguments), arguments)


def test_forward_mode_picks_the_cell_that_the_backward_picks(device):
    """Tiny offsets are rounded away in some positions and not in others."""
    arguments = call((1, 3, 6, 6), 2, spread=1e-7, device=device)

    def total(offset):
        return ops.deform_conv2d(**arguments | {"offset": offset}).sum()

    assert_matches(torch.func.jacfwd(total)(arguments["offset"]), torch.func.grad(total)(arguments["offset"]), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_channels_last_input_gives_channels_last_results(dtype, device):
    arguments = map_tensors(lambda tensor: tensor.to(dtype), call((2, 16, 5, 6), 8, device=device))
    expected = results(arguments)
    got = results(arguments | {"input": arguments["input"].to(memory_format=torch.channels_last)})
    assert [tensor.is_contiguous(memory_format=torch.channels_last) for tensor in got[:2]] == [True, True]
    assert expected[0].is_contiguous()
    assert_matches(got, expected, 1e-6)


def test_float64_offsets_are_not_narrowed(device):
    image = torch.zeros(1, 1, 1, 4098, device=device)
    image[..., -1] = 2**20
    offset = torch.tensor([0, 4096 + 2**-20], dtype=torch.float64, device=device).view(1, 2, 1, 1)
    output = ops.deform_conv2d(image, offset, image.new_ones(1, 1, 1, 1), stride=(1, 5000))
    assert (output.dtype, output.item()) == (torch.float32, 1.0)


def test_no_filters_give_an_empty_output_and_zero_gradients(device):
    output, *grads = results(call((2, 4, 5, 5), 0, device=device))
    assert output.shape == (2, 0, 5, 5)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("mapped", [*itertools.combinations(OPERANDS, 1), ("offset", "weight"), OPERANDS])
def test_vmap_over_some_operands_with_their_gradients(mapped, device):
    entries = [call((2, 4, 4, 3), 6, groups=2, offset_groups=2, device=device) for _ in range(3)]

    def gradients(*operands):
        def loss(*operands):
            return ops.deform_conv2d(**dict(zip(OPERANDS, operands, strict=True)), padding=(1, 1)).square().sum()

        return torch.func.grad(loss, (0, 1, 2, 3, 4))(*operands) + torch.func.grad(loss, (0, 4))(*operands)

    rows = [[(entry if name in mapped else entries[0])[name] for name in OPERANDS] for entry in entries]
    stacked = [torch.stack([e[name] for e in entries], -1) if name in mapped else entries[0][name] for name in OPERANDS]
    got = torch.vmap(gradients, tuple(-1 if name in mapped else None for name in OPERANDS))(*stacked)
    assert_matches(got, [torch.stack(column) for column in zip(*(gradients(*row) for row in rows), strict=True)], 1e-5)


def test_hessians_match_the_reference_in_every_mode(device):
    arguments = map_tensors(torch.Tensor.double, call((1, 2, 2, 3), 2, kernel=1, spread=0.7, device=device))
    point = torch.cat([arguments[name].flatten() for name in OPERANDS])

    def loss(function):
        def of(point):
            parts = point.split([arguments[name].numel() for name in OPERANDS])
            return function(**{n: p.view_as(arguments[n]) for n, p in zip(OPERANDS, parts, strict=True)}).sin().sum()

        return of

    expected = torch.autograd.functional.hessian(loss(RECORD.reference), point.cpu())
    for outer, inner in itertools.product((torch.func.jacrev, torch.func.jacfwd), repeat=2):
        assert_matches(outer(inner(loss(ops.deform_conv2d)))(point), expected, 1e-11)


@pytest.mark.parametrize("options", [{}, {"stride": (2, 1), "padding": 1, "dilation": 2, "groups": 2, "bias": False}])
def test_module_stands_in_for_torchvisions(options):
    torch.manual_seed(1)
    theirs = torchvision.ops.DeformConv2d(4, 6, (3, 2), **options)
    torch.manual_seed(1)
    ours = ops.DeformConv2d(4, 6, (3, 2), **options)
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    image = torch.randn(2, 4, 7, 8)
    size = F.conv2d(image, ours.weight, None, ours.stride, ours.padding, ours.dilation, ours.groups).shape[2:]
    offset, mask = torch.randn(2, 12, *size), torch.rand(2, 6, *size)
    assert_matches(ours(image, offset, mask), theirs(image, offset, mask), 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 0}, "groups must be at least 1, got 0"),
        ({"groups": 3}, "in_channels must be a positive multiple of groups=3, got 4"),
        ({"groups": 4}, "out_channels must be a positive multiple of groups=4, got 6"),
        ({"kernel_size": 0}, "kernel_size must be one number or two, each at least 1, got 0"),
        ({"stride": (1, 1, 1)}, "stride must be one number or two"),
        ({"padding": -1}, "padding must be one number or two, each at least 0, got -1"),
        ({"padding": "same"}, "padding must be one number or two"),
    ],
)
def test_module_refuses_bad_options(change, message):
    with pytest.raises(ValueError, match=message):
        ops.DeformConv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | change)


def test_a_map_of_more_than_two_billion_pixels():
    side = 46_400
    try:
        image = torch.empty(1, 1, side, side)  # only the pages that are touched take memory
    except RuntimeError:
        pytest.skip("cannot reserve 8.6 GB of addresses")
    image[0, 0, -2:, -2:] = torch.tensor([[1.0, 2.0], [5.0, 10.0]])
    offset = torch.full((1, 2, 1, 1), side - 1.5, requires_grad=True)
    output = ops.deform_conv2d(image, offset, torch.ones(1, 1, 1, 1), stride=side)
    assert output.item() == 4.5
    assert torch.autograd.grad(output, offset)[0].flatten().tolist() == [6, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_far_below_the_column_matrix():
    torch.set_num_threads(2)
    arguments = call((1, 64, 96, 96), 8, kernel=7)  # its columns would take 116 MB
    result_bytes = sum(tensor.nbytes for tensor in results(arguments))
    scratch = peak_bytes(lambda: results(arguments), "cpu") - result_bytes
    assert scratch < 2 * arguments["input"].nbytes + (6 << 20)
