"""Examples and edge cases that all RoI operators share, and each one's own."""

import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from records import all_records
from support import torchscript

from mylib import ops

NAMES = ["roi_align", "roi_align_rotated", "roi_pool", "ps_roi_align", "ps_roi_pool", "multiscale_roi_align"]
each_operator = pytest.mark.parametrize("name", NAMES)
each_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def arguments_for(name, input, boxes, size, **options):
    """Any operator on one map and on xyxy boxes."""
    if name == "multiscale_roi_align":
        return {"features": [input], "boxes": boxes, "output_size": size, "scales": [1.0], **options}
    if name == "roi_align_rotated":
        boxes = [as_rotated(part) for part in boxes] if isinstance(boxes, list) else as_rotated(boxes)
    return {"input": input, "boxes": boxes, "output_size": size, **options}


def pool(name, input, boxes, size=2, **options):
    return getattr(ops, name)(**arguments_for(name, input, boxes, size, **options))


def as_rotated(boxes):
    low, high = boxes[:, -4:-2], boxes[:, -2:]
    return torch.cat([boxes[:, :-4], (low + high) / 2, high - low, torch.zeros_like(low[:, :1])], 1)


def features(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def table(rows, device="cpu"):
    return torch.tensor(rows, dtype=torch.float32, device=device)


def check_against_reference(name, arguments):
    record = all_records()[name]
    record.assert_matches(record.with_gradients(record.function, arguments), record.expected(arguments), arguments)


def test_roi_align_of_a_ramp_gives_the_bin_centres(device):
    ramp = torch.arange(20.0, device=device).expand(1, 1, 8, 20)
    pooled = ops.roi_align(ramp, table([[0, 2, 1, 14, 5]], device), (1, 3), aligned=True)
    assert pooled.flatten().tolist() == pytest.approx([3.5, 7.5, 11.5])


def test_roi_pool_takes_the_maximum_of_each_quarter(device):
    pooled = ops.roi_pool(torch.arange(16.0, device=device).view(1, 1, 4, 4), table([[0, 0, 0, 3, 3]], device), 2)
    assert pooled.flatten().tolist() == [5, 7, 13, 15]


@pytest.mark.parametrize("name", ["ps_roi_align", "ps_roi_pool"])
def test_each_sensitive_bin_reads_its_own_channel(name, device):
    maps = torch.arange(12.0, device=device).view(1, 12, 1, 1).expand(1, 12, 9, 20)
    pooled = pool(name, maps, table([[0, 1, 1, 7, 7]], device), (2, 3))
    torch.testing.assert_close(pooled, torch.arange(12.0, device=device).view(1, 2, 2, 3))


@each_operator
@given(data=st.data())
def test_any_shape_and_box_matches_the_reference(name, data):
    """Sizes on both sides of every vector width, and boxes that are inverted, empty or off the map."""
    sensitive = name.startswith("ps_")
    size = data.draw(st.lists(st.integers(1, 5 if sensitive else 18), min_size=2, max_size=2))
    channels = data.draw(st.sampled_from([1, 3, 9, 17] if sensitive else [1, 2, 5, 8, 17, 75]))
    height, width = data.draw(st.integers(1, 12)), data.draw(st.sampled_from([1, 3, 7, 8, 15, 16, 17, 130]))
    input = features(2, channels * (size[0] * size[1] if sensitive else 1), height, width)
    input = input.contiguous(memory_format=data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last])))
    x, y = (st.integers(-16, 4 * extent + 16).map(lambda quarters: quarters / 4) for extent in (width, height))
    boxes = table(data.draw(st.lists(st.tuples(st.integers(0, 1), x, y, x, y), min_size=1, max_size=3)))
    options = {"sampling_ratio": data.draw(st.integers(0, 3))} if "align" in name else {}
    if "align" in name and not sensitive:
        options["aligned"] = data.draw(st.booleans())
    arguments = arguments_for(name, input, boxes, size, **options)
    if name == "roi_align_rotated":
        arguments["boxes"][0, 5] = data.draw(st.sampled_from([0, 90, -33.5, 360, 1e20]))
    check_against_reference(name, arguments)


@each_operator
def test_thousands_of_boxes_give_what_each_hundred_gives(name):
    corners = torch.rand(2500, 2, 2, generator=torch.Generator().manual_seed(1)).sort(1).values.flatten(1) * 24
    boxes, input = torch.cat([torch.zeros(2500, 1), corners], 1), features(1, 20, 24, 24).requires_grad_()
    whole, pieces = pool(name, input, boxes), torch.cat([pool(name, input, part) for part in boxes.split(100)])
    assert torch.equal(whole, pieces)
    gradients = [torch.autograd.grad(result, input, whole.detach())[0] for result in (whole, pieces)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_many_wide_boxes_with_few_samples_match_the_reference(dtype):
    """These are pooled from a transposed tile."""
    jitter = torch.rand(150, 5, generator=torch.Generator().manual_seed(1)) * table([2, 20, 2, 20, 2])
    boxes = jitter + table([0, -5, 0, 80, 3])
    input = features(3, 48, 5, 93, dtype=dtype)
    check_against_reference("roi_align", arguments_for("roi_align", input, boxes, [3, 4], sampling_ratio=1))


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
@pytest.mark.parametrize("width", [400, 800, 1600])
def test_a_wide_box_beside_a_wider_one_matches_the_reference(name, width):
    """The narrower needs more scratch, as it takes more rows at once. Each width is for one size of vector."""
    boxes = table([[0, 0, 0, width, 7], [0, 0, 0, 0.9 * width, 7]])
    check_against_reference(name, arguments_for(name, features(1, 9, 8, width), boxes, [4, 5]))


@each_operator
def test_a_list_of_boxes_equals_the_table(name, device):
    input, boxes = features(3, 4, 9, 20, device=device), table([[0, 1, 1, 6, 7], [2, 0, 2, 9, 5]], device)
    as_list = [boxes[:1, 1:], boxes[:0, 1:], boxes[1:, 1:]]
    assert torch.equal(pool(name, input, as_list), pool(name, input, boxes))


@each_operator
def test_an_empty_list_gives_an_empty_result_in_the_graph(name, device):
    input = features(2, 4, 5, 5, device=device).requires_grad_()
    pooled = pool(name, input, [])
    assert pooled.shape == (0, 1 if name.startswith("ps_") else 4, 2, 2)
    assert not torch.autograd.grad(pooled.sum(), input)[0].any()


def test_a_malformed_list_names_its_entry():
    with pytest.raises(ValueError, match=r"boxes\[1\] must have shape \[L, 4\], got \[2, 5\]"):
        ops.roi_align(features(2, 1, 4, 4), [torch.zeros(1, 4), torch.zeros(2, 5)], 2)
    with pytest.raises(TypeError, match="boxes must be a tensor or a list of tensors"):
        ops.roi_align(features(2, 1, 4, 4), [[0, 0, 1, 1]], 2)
    for boxes in (None, torch.zeros(1, 5).numpy()):
        with pytest.raises(TypeError, match=f"list of tensors, got {type(boxes)}"):
            ops.roi_align(features(2, 1, 4, 4), boxes, 2)


@each_operator
def test_half_precision_lists_reach_images_beyond_256(name, device):
    input = torch.arange(300.0, device=device).view(300, 1, 1, 1).expand(300, 4, 4, 4)
    pooled = pool(name, input, [table([[1, 1, 3, 3]], device).bfloat16()] * 300)
    torch.testing.assert_close(pooled[:, 0, 0, 0], input[:, 0, 0, 0])


@each_operator
@each_layout
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_box_that_is_not_finite_gives_nan_and_no_derivative(name, layout, bad, device):
    input = features(1, 4, 6, 18, device=device).contiguous(memory_format=layout).requires_grad_()
    boxes = table([[0, 1, 1, 5, 4], [0, 1, bad, 5, 4]], device)
    pooled, alone = pool(name, input, boxes), pool(name, input, boxes[:1])
    assert pooled[1].isnan().all() and torch.equal(pooled[:1], alone)

    upstream = torch.ones_like(pooled).requires_grad_()
    (gradient,) = torch.autograd.grad(pooled, input, upstream, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(alone.sum(), input)[0])
    (second,) = torch.autograd.grad(gradient.sum(), upstream)
    _, tangent = torch.func.jvp(lambda x: pool(name, x, boxes), (input.detach(),), (torch.ones_like(input),))
    for derivative in (second, tangent):
        assert not derivative[1].any() and derivative[0].all()


@pytest.mark.parametrize("name", ["roi_align", "roi_align_rotated", "ps_roi_align", "multiscale_roi_align"])
def test_a_vast_box_is_sampled_only_on_the_map(name, device):
    pooled = pool(name, torch.ones(1, 1, 4, 4, device=device), table([[0, 0, 0, 1e5, 1e5]], device), 1)
    on_map = 5 if name in ("ps_roi_align", "roi_align_rotated") else 4  # aligned samples fall on 0, 1, ..., 4
    assert pooled.item() == pytest.approx(on_map**2 / 1e10, rel=1e-5, abs=0)


@each_operator
@pytest.mark.parametrize("far", [1e12, 1e30, 1.7e38])
def test_coordinates_beyond_any_integer_stay_finite(name, far, device):
    boxes = table([[0, -far, -far, far, far], [0, 0, 0, far, 3], [0, far, far, -far, -far]], device)
    assert pool(name, features(1, 4, 5, 20, device=device), boxes).isfinite().all()


@each_operator
@each_layout
def test_a_nan_pixel_reaches_only_the_bins_that_read_it(name, layout, device):
    input = features(1, 4, 12, 20, device=device).contiguous(memory_format=layout)
    boxes = table([[0, 14, 8, 30, 20], [0, 2, 2, 5, 5]], device)
    expected = pool(name, input, boxes)
    input[:, :, 0, 0] = input[:, :, 3, 8] = math.nan
    assert torch.equal(pool(name, input, boxes), expected)


def test_boxes_without_samples_give_zero(device):
    input = features(1, 4, 8, 20, device=device)
    assert not ops.ps_roi_align(input, table([[0, 3, 3, 3, 3]], device), 2).any()
    assert not ops.roi_align(input, table([[0, 6, 1, 2, 5]], device), 2, aligned=True).any()


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_an_output_size_of_zero_gives_an_empty_result(name, device):
    input = features(1, 3, 4, 4, device=device).requires_grad_()
    pooled = pool(name, input, table([[0, 0, 0, 3, 3]], device), 0)
    assert pooled.shape == (1, 3, 0, 0) and not torch.autograd.grad(pooled.sum(), input)[0].any()


def test_half_precision_is_summed_in_float32(device):
    ones = torch.ones(1, 1, 100, 100, dtype=torch.float16, device=device)
    assert ops.roi_align(ones, table([[0, 0, 0, 99, 99]], device), 1).item() == 1


@each_operator
@each_layout
def test_the_output_is_contiguous_and_the_gradient_has_the_layout_of_the_input(name, layout, device):
    input = features(2, 8, 6, 18, device=device).contiguous(memory_format=layout).requires_grad_()
    pooled = pool(name, input, table([[1, 0, 0, 5, 5]], device))
    assert pooled.is_contiguous() and torch.autograd.grad(pooled.sum(), input)[0].stride() == input.stride()


@each_operator
def test_boxes_get_no_gradient_and_the_input_may_change_afterwards(name, device):
    leaf, boxes = features(1, 4, 6, 6, device=device).requires_grad_(), table([[0, 0, 0, 5, 5]], device)
    input = leaf.clone()
    pooled = pool(name, input, boxes.requires_grad_())
    input.zero_()
    gradient, box_gradient = torch.autograd.grad(pooled.sum(), (leaf, boxes), allow_unused=True)
    assert box_gradient is None and gradient.sum().item() == pytest.approx(pooled.numel())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_call_may_take_its_output_size_from_a_shape():
    inputs = features(1, 3, 4, 6), table([[0, 0, 0, 4, 4]])
    traced = torchscript.trace(lambda x, boxes: ops.roi_align(x, boxes, (x.shape[2], x.shape[3])), inputs)
    assert torch.equal(traced(*inputs), ops.roi_align(*inputs, (4, 6)))


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_a_long_narrow_map_matches_the_reference(name):
    check_against_reference(name, arguments_for(name, features(2, 3, 9000, 3), table([[1, 0, 8950, 2, 8990]]), [5, 2]))


def test_ps_roi_pool_has_the_gradient_of_its_forward_at_the_edge():
    input, boxes = features(1, 4, 4, 4, dtype=torch.float64).requires_grad_(), table([[0, 0, 0, 4, 4]]).double()
    torch.testing.assert_close(ops.ps_roi_pool(input, boxes, 2), torchvision.ops.ps_roi_pool(input, boxes, 2))
    assert torch.autograd.gradcheck(lambda x: ops.ps_roi_pool(x, boxes, 2), input)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_roi_pool_treats_ties_nan_and_infinity_as_torchvision_does(layout, dtype):
    input = features(1, 19, 12, 21, dtype=dtype).round()
    input[input == -1], input[:, 3], input[:, 4] = math.nan, -math.inf, math.nan
    input = input.contiguous(memory_format=layout).requires_grad_()
    boxes = table([[0, 0, 0, 20, 11], [0, 3, 2, 9, 8], [0, 15, 8, 30, 20]]).to(dtype)
    ours, theirs = ops.roi_pool(input, boxes, 3), torchvision.ops.roi_pool(input, boxes, 3)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(result.sum(), input)[0] for result in (ours, theirs)))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_rotated_at_angle_zero_equals_roi_align(aligned, sampling_ratio, device):
    input, boxes = features(1, 9, 14, 22, device=device), table([[0, 1.25, 2, 17, 9.5], [0, -4.5, 3, 8, 20]], device)
    options = {"aligned": aligned, "sampling_ratio": sampling_ratio}
    torch.testing.assert_close(*(pool(name, input, boxes, (3, 5), **options) for name in NAMES[:2]))


def test_a_box_turned_counter_clockwise_comes_out_turned_back(device):
    input = features(1, 2, 6, 6, device=device)
    pooled = ops.roi_align_rotated(input, table([[0, 3, 3, 6, 6, 90]], device), 6)
    torch.testing.assert_close(pooled, input.rot90(-1, (2, 3)))


@pytest.mark.parametrize("angle", [0, 30, 90, 200])
def test_a_vast_rotated_box_counts_every_sample_on_the_map(angle, device):
    arguments = {"input": torch.ones(1, 1, 9, 30).double(), "boxes": table([[0, 500, -300, 4e4, 3e4, angle]]).double()}
    expected = all_records()["roi_align_rotated"].reference(**arguments, output_size=(1, 1))
    pooled = ops.roi_align_rotated(*(tensor.to(device) for tensor in arguments.values()), 1)
    assert expected > 0 and pooled.item() == pytest.approx(expected.item(), rel=1e-9, abs=0)


@pytest.mark.parametrize("name", ["RoIAlign", "RoIPool", "PSRoIAlign", "PSRoIPool"])
def test_modules_print_as_torchvision_does(name):
    arguments = (7, 0.25, 2) if "Align" in name else (7, 0.25)
    assert repr(getattr(ops, name)(*arguments)) == repr(getattr(torchvision.ops, name)(*arguments))


def test_hours_of_rotated_samples_are_refused():
    box = torch.tensor([[0.0, 2, 2, 4, 4, 30]])
    with pytest.raises(ValueError, match=r"sampling_ratio must give a box at most 2\^32 samples, got 1024"):
        ops.roi_align_rotated(torch.ones(1, 1, 4, 4), box, 4096, sampling_ratio=1024)
