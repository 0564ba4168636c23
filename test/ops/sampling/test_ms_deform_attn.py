import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from records import all_records, assert_identical, assert_matches
from records.ms_deform_attn import problem, reference
from support import torchscript

from mylib.ops import ms_deform_attn

RECORD = all_records()["ms_deform_attn"]


def by_grid_sample(value, spatial_shapes, sampling_locations, attention_weights):
    batch, queries, heads = attention_weights.shape[:3]
    shapes, total = spatial_shapes.tolist(), 0
    for level, pixels in enumerate(value.split([h * w for h, w in shapes], 1)):
        maps = pixels.unflatten(1, shapes[level]).permute(0, 3, 4, 1, 2).flatten(0, 1)
        grid = sampling_locations[:, :, :, level].transpose(1, 2).flatten(0, 1) * 2 - 1
        samples = F.grid_sample(maps, grid, align_corners=False).unflatten(0, (batch, heads))
        total = total + torch.einsum("bhdqp,bqhp->bqhd", samples, attention_weights[:, :, :, level])
    return total.reshape(batch, queries, -1)


def sample_one_point(image, x, y):
    """The output, and the gradients of the image, the location and the weight."""
    location = torch.tensor([x, y], device=image.device)
    leaves = [tensor.clone().requires_grad_() for tensor in (image, location, torch.ones_like(image[0, 0]))]
    value, location, weight = leaves[0].view(1, -1, 1, 1), leaves[1].view(1, 1, 1, 1, 1, 2), leaves[2].view([1] * 5)
    output = ms_deform_attn(value, [tuple(image.shape)], location, weight).sum()
    return (output, *torch.autograd.grad(output, leaves))


@given(
    shapes=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=5),
    batch=st.integers(1, 3),
    queries=st.sampled_from([1, 2, 7, 60]),
    heads=st.integers(1, 3),
    depth=st.sampled_from([1, 3, 8, 16, 17, 24, 32, 56, 64, 120]),
    points=st.integers(1, 9),
)
def test_agrees_with_grid_sample(device, shapes, batch, queries, heads, depth, points):
    arguments = problem(shapes, batch, queries, heads, depth, points)
    arguments["sampling_locations"] = arguments["sampling_locations"].double()
    expected = RECORD.with_gradients(by_grid_sample, arguments)
    for dtype, tolerance in ((torch.float64, 1e-12), (torch.float32, 1e-5)):
        placed = {name: t.to(device, dtype) if t.is_floating_point() else t for name, t in arguments.items()}
        assert_matches(RECORD.with_gradients(ms_deform_attn, placed), expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("depth", [3, 32, 36])
def test_a_query_gives_the_same_bits_alone_as_among_many(depth, dtype, device):
    """Few queries read the value in place, and many read a packed copy."""
    value, shapes, locations, weights = problem([(9, 7), (4, 5)], 2, 200, 3, depth, 4, dtype, device).values()
    among_many = ms_deform_attn(value, shapes, locations, weights)
    assert_identical(ms_deform_attn(value, shapes, locations[:, 5:6], weights[:, 5:6]), among_many[:, 5:6])


def test_one_head_is_shared_among_threads_without_changing_a_bit():
    arguments = problem([(9, 7), (4, 5), (2, 3)], queries=301, heads=1, depth=32, dtype=torch.float32)
    results = []
    for threads in (1, 2, 3, 8):
        torch.set_num_threads(threads)
        results.append(RECORD.with_gradients(ms_deform_attn, arguments))
        assert_identical(results[-1], results[0])
    assert_matches(results[0], RECORD.expected(arguments), 1e-5)


@pytest.mark.parametrize("far", [-0.25, 1.25, 7.0, -1e9, 1e38, math.inf, -math.inf])
def test_a_sample_outside_reads_no_pixel(far, device):
    image = torch.full((4, 4), math.nan, device=device)
    for x, y in ((far, 0.5), (0.5, far), (far, far)):
        assert not any(result.any() for result in sample_one_point(image, x, y))


def test_a_sample_over_the_edge_reads_neither_the_next_row_nor_the_next_level(device):
    value = torch.full((1, 12, 1, 1), math.nan, device=device)
    value[0, [5, 7]] = 4  # the right column of the second of three levels
    locations = torch.full((1, 1, 1, 3, 2, 2), 9.0, device=device)
    locations[0, 0, 0, 1] = torch.tensor([[1.0, 0.5], [1.0, 1.0]])
    assert ms_deform_attn(value, [(2, 2)] * 3, locations, torch.ones_like(locations[..., 0])).item() == 2 + 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_coordinate_spoils_only_its_own_query_and_head(axis, device):
    arguments = problem([(3, 4), (2, 2)], dtype=torch.float32, device=device)
    spot = (0, 1, 1, 0, 1)
    arguments["sampling_locations"][spot] = 9
    output, grad_value, grad_locations, grad_weights = RECORD.with_gradients(ms_deform_attn, arguments)
    output[0, 1, 8:] = grad_locations[spot] = grad_weights[spot] = math.nan
    arguments["sampling_locations"][spot][axis] = math.nan
    actual = RECORD.with_gradients(ms_deform_attn, arguments)
    assert_matches(actual, (output, grad_value, grad_locations, grad_weights), 1e-6)


@pytest.mark.parametrize(("x", "slope"), [(-0.125, 1), (0.125, 2), (0.375, 4), (0.875, -15), (1.125, 0)])
def test_on_a_pixel_centre_the_derivative_is_the_right_hand_one(x, slope, device):
    row = torch.tensor([[1.0, 3.0, 7.0, 15.0]], device=device)
    assert sample_one_point(row, x, 0.5)[2][0] == 4 * slope
    assert sample_one_point(row.T.contiguous(), 0.5, x)[2][1] == 4 * slope


def test_both_modes_pick_the_same_side_where_rounding_decides(device):
    width = 37
    value, weights = torch.randn(1, width, 1, 1, device=device), torch.ones(1, width, 1, 1, 1, device=device)
    centres = torch.stack([(torch.arange(width) + 0.5) / width, torch.full((width,), 0.5)], -1).to(device)

    def total(points):
        return ms_deform_attn(value, [(1, width)], points.view(1, -1, 1, 1, 1, 2), weights).sum()

    assert_matches(torch.func.jacfwd(total)(centres), torch.func.jacrev(total)(centres), 1e-6)


def test_third_derivatives_match_the_reference():
    def third(function):
        value, shapes, locations, weights = arguments.values()
        leaves = [tensor.double().requires_grad_() for tensor in (value, locations, weights)]
        results = [function(leaves[0], shapes, *leaves[1:])]
        for _ in range(3):
            results = torch.autograd.grad(sum(result.sin().sum() for result in results), leaves, create_graph=True)
        return results

    arguments = problem([(3, 4), (2, 2)], depth=3)
    assert_matches(third(ms_deform_attn), third(reference), 1e-9)


@pytest.mark.parametrize(
    "empty", [{"batch": 0}, {"queries": 0}, {"heads": 0}, {"depth": 0}, {"points": 0}, {"shapes": []}], ids=str
)
def test_nothing_to_add_gives_zeros_and_zero_gradients(empty, device):
    arguments = problem(**({"shapes": [(2, 3)]} | empty), device=device)
    value, _, locations, weights = arguments.values()
    output = value.new_zeros(*weights.shape[:2], math.prod(value.shape[2:]))
    assert_identical(
        RECORD.with_gradients(ms_deform_attn, arguments), (output, *map(torch.zeros_like, (value, locations, weights)))
    )


def test_shapes_in_every_form(device):
    value, shapes, locations, weights = problem([(3, 4), (2, 5)], device=device).values()
    expected = ms_deform_attn(value, shapes, locations, weights)
    forms = [shapes.tolist(), ((3, 4), torch.Size([2, 5])), list(shapes), shapes.int(), shapes.T.contiguous().T]
    for form in [*forms, shapes.to(device)]:
        assert_identical(ms_deform_attn(value, form, locations, weights), expected)
    assert ms_deform_attn(value.to("meta"), shapes.tolist(), locations.to("meta"), weights.to("meta")).is_meta
    for convert in (torch.fx.symbolic_trace, torchscript.script):
        assert_identical(convert(ms_deform_attn)(value, [(3, 4), (2, 5)], locations, weights), expected)


def test_a_list_of_symbolic_shapes_compiles_and_exports_once(device):
    class Attend(torch.nn.Module):
        def forward(self, image, locations, weights):
            return ms_deform_attn(image.flatten(1, 2), [(image.shape[1], image.shape[2])], locations, weights)

    def inputs(height, width):
        value, _, locations, weights = problem([(height, width)], device=device).values()
        return value.unflatten(1, (height, width)).clone(), locations, weights

    compiled = torch.compile(Attend(), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(5, 7))
    sides = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Attend(), inputs(5, 7), dynamic_shapes=(sides, None, None)).module()
    other = inputs(9, 6)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical((compiled(*other), exported(*other)), 2 * (Attend()(*other),))


def test_a_list_of_shapes_beside_fake_tensors_of_another_device():
    with torch._subclasses.FakeTensorMode():
        value, locations = torch.empty(1, 6, 2, 8, device="meta"), torch.empty(1, 3, 2, 1, 4, 2, device="meta")
        assert ms_deform_attn(value, [(2, 3)], locations, locations[..., 0]).shape == (1, 3, 16)


def test_vmap_over_the_shapes():
    value, _, locations, weights = problem([(2, 6)]).values()
    shapes = torch.tensor([[[2, 6]], [[4, 3]]])
    mapped = torch.vmap(ms_deform_attn, (None, 0, None, None))(value, shapes, locations, weights)
    assert_identical(mapped, torch.stack([ms_deform_attn(value, entry, locations, weights) for entry in shapes]))


def test_the_last_pixel_of_the_largest_value_and_one_more():
    side = 2**15
    corner, weight = torch.full((1, 1, 1, 1, 1, 2), 1 - 0.5 / side), torch.ones(1, 1, 1, 1, 1)
    pixel = torch.arange(16.0)
    assert_identical(ms_deform_attn(pixel.expand(1, side**2, 1, 16), [(side, side)], corner, weight).flatten(), pixel)
    with pytest.raises(ValueError, match="value must have at most 1073741824 pixels"):
        ms_deform_attn(pixel.expand(1, side**2 + 1, 1, 16), [(1, side**2 + 1)], corner, weight)


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (torch.ones(1, 3, 15).double(), r"grad must have shape \[1, 3, 16\]"),
        (torch.ones(1, 3, 16), "grad must be Double"),
    ],
)
def test_backward_refuses_a_gradient_that_disagrees(grad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        torch.ops.mylib._ms_deform_attn_backward(grad, **problem([(2, 2)]))
