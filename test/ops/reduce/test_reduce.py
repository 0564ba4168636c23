import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import FLOAT_DTYPES, assert_identical
from records.reduce import random_values, reference
from support import torchscript

from mylib import ops

INTEGER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NAN, INF = math.nan, math.inf

both_directions = pytest.mark.parametrize("largest", [False, True], ids=["min", "max"])


def operator(largest):
    return ops.reduce_max if largest else ops.reduce_min


def check_against_reference(input, dim, keepdim, largest):
    wide = input.detach().cpu().double() if input.is_floating_point() else input.cpu()
    input, wide = (tensor.detach().requires_grad_(input.is_floating_point()) for tensor in (input, wide))
    result, expected = operator(largest)(input, dim, keepdim), reference(wide, dim, keepdim, largest=largest)
    assert result.is_contiguous()
    assert_identical(result.cpu(), expected.to(input.dtype))
    if input.requires_grad:
        upstream = torch.arange(1, 1 + result.numel()).remainder(61).view(result.shape)
        (gradient,) = torch.autograd.grad(result, input, upstream.to(result))
        (wanted,) = torch.autograd.grad(expected, wide, upstream.double())
        torch.testing.assert_close(gradient.cpu(), wanted.to(input.dtype), rtol=torch.finfo(input.dtype).eps, atol=0)


@st.composite
def views(draw):
    """A shape, and strides that are permuted, stepped, padded or expanded."""
    shape = []
    for _ in range(draw(st.integers(0, 5))):
        sizes = [size for size in (1, 2, 3, 5, 8, 17, 31, 64, 131, 700) if size * math.prod(shape) <= 40_000]
        shape.append(draw(st.sampled_from(sizes)))
    strides, extent = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape)))):
        if draw(st.integers(0, 9)) < 9:
            strides[dim], extent = extent, extent * (shape[dim] + draw(st.sampled_from([0, 0, 0, 1])))
    dims = st.lists(st.integers(0, max(len(shape) - 1, 0)), min_size=1, unique=True)
    return shape, strides, extent, draw(st.none() | dims)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES + INTEGER_DTYPES, ids=str)
@settings(max_examples=60)
@given(view=views(), keepdim=st.booleans(), largest=st.booleans(), seed=st.integers(0, 1000))
def test_any_view_matches_the_reference(dtype, device, view, keepdim, largest, seed):
    shape, strides, extent, dim = view
    input = random_values(extent + 1, dtype, seed).to(device).as_strided(shape, strides, 1)
    check_against_reference(input, dim, keepdim, largest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8], ids=str)
def test_every_short_length_along_and_across_memory(dtype, device):
    for length in range(1, 140 // dtype.itemsize):
        values = random_values(67 * length, dtype, length).to(device)
        check_against_reference(values.view(67, length), 1, False, largest=True)
        check_against_reference(values.view(67, length), 0, False, largest=False)
        check_against_reference(values.view(length, 67), 0, False, largest=length % 2 == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((140_001,), None),
        ((3, 50_003), 1),
        ((50_003, 3), 0),
        ((50_003, 3), 1),
        ((2, 3001, 21), 1),
        ((37, 4999), 0),
        ((33, 3, 41, 43), (0, 2, 3)),
        ((40, 37, 7, 7), (0, 2, 3)),
        ((9001, 2, 3), 1),
        ((70, 2, 501, 2), (1, 3)),
    ],
    ids=str,
)
def test_work_cut_into_tiles_and_parts(shape, dim, dtype, device):
    torch.set_num_threads(3)
    check_against_reference(random_values(math.prod(shape), dtype, 1).to(device).view(shape), dim, False, True)


@both_directions
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value_is_ranked_rightly(dtype, largest, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    rivals = [values.roll(1), values.roll(2**15), values.flip(0)]
    check_against_reference(torch.stack([values.repeat(3), torch.cat(rivals)]).to(device), 0, False, largest)


@both_directions
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("row", "upstream", "result", "gradient"),
    [
        ([1, 3, 3, 2], 1, 3, [0, 0.5, 0.5, 0]),
        ([-0.0, -1, 0.0], 1, 0, [0.5, 0, 0.5]),
        ([NAN, INF, -NAN, 1], 1, NAN, [0.5, 0, 0.5, 0]),
        ([-INF, -INF], 1, -INF, [0.5, 0.5]),
        ([1, 3, 2], INF, 3, [0, INF, 0]),
        ([1, 3, 2], NAN, 3, [0, NAN, 0]),
    ],
    ids=["ties", "zeros", "NaNs", "infinities", "infinite upstream", "NaN upstream"],
)
def test_edge_values(row, upstream, result, gradient, dtype, largest, device):
    def tensor(values):
        return torch.tensor(values, dtype=dtype, device=device)

    sign = 1 if largest else -1
    input = (tensor(row) if largest else -tensor(row)).requires_grad_()
    output = operator(largest)(input)
    output.backward(tensor(upstream))
    assert_identical((output, input.grad), (sign * tensor(result), tensor(gradient)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ties", [3001, 70_001])
@pytest.mark.parametrize("dim", [0, 1])
def test_thousands_of_ties_in_half_precision(dtype, ties, dim, device):
    input = torch.ones((ties, 2) if dim == 0 else (2, ties), dtype=dtype, device=device, requires_grad=True)
    (ops.reduce_max(input, dim) * 1024).sum().backward()
    assert torch.equal(input.grad, torch.full_like(input, 1024 / ties))
    assert torch.func.jvp(lambda x: ops.reduce_max(x, dim), (input,), (3 * input,))[1].tolist() == [3, 3]


@both_directions
@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2)], ids=str)
def test_derivatives_and_vmap_when_the_first_dimension_is_reduced(dim, largest):
    def function(x):
        return operator(largest)(x, dim)

    input = torch.randn(3, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(function, input, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, input, check_fwd_over_rev=True)
    batch = torch.stack([input, -input], 1)
    assert torch.equal(torch.vmap(function, 1)(batch), torch.stack([function(input), function(-input)]))


def test_vmap_over_scalars_and_with_a_dim_that_would_name_the_batch():
    values = torch.arange(3.0)
    assert torch.equal(torch.vmap(ops.reduce_max)(values), values)
    assert torch.equal(torch.vmap(torch.func.grad(ops.reduce_max))(values), torch.ones(3))
    with pytest.raises(IndexError, match="dim must be from -1 to 0"):
        torch.vmap(lambda row: ops.reduce_max(row, -2))(torch.ones(3, 4))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)], ids=str)
def test_gradient_has_the_layout_of_the_input(order, device):
    for where in (device, "meta"):
        input = torch.ones(2, 3, 4, 5, device=where).permute(order).requires_grad_()
        assert torch.autograd.grad(ops.reduce_max(input, 1).sum(), input)[0].stride() == input.stride()


def test_numpy_names():
    input = torch.arange(6.0).view(2, 3)
    assert ops.reduce_max(input, axis=1, keepdims=True).tolist() == [[2], [5]]
    assert ops.ReduceMin(axis=(0,), keepdims=True)(input).tolist() == [[0, 1, 2]]
    assert torch.compile(ops.reduce_min, fullgraph=True, backend="eager")(input, axis=-1).tolist() == [0, 3]
    with pytest.raises(TypeError, match="either dim or its alias axis"):
        ops.reduce_max(input, dim=0, axis=1)
    with pytest.raises(TypeError, match="multiple values for argument 'dim'"):
        ops.reduce_max(input, 0, axis=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_long_runs_of_one_sign_with_one_odd_value(dtype, sign):
    odd = torch.tensor([0.0, 0.25, 1.5, 4, torch.inf, torch.nan], dtype=dtype)
    odd = torch.cat([odd, odd.copysign(torch.tensor(-1.0))]).repeat_interleave(3)
    input = (sign * (1 + torch.rand(len(odd), 1501))).to(dtype)
    input[torch.arange(len(odd)), torch.tensor([0, 700, 1500]).repeat(len(odd) // 3)] = odd
    assert_identical(ops.reduce_max(input, 1), input.amax(1))
    assert_identical(ops.reduce_min(input, 1), input.amin(1))


def test_dim_may_be_a_numpy_integer():
    input, dim = torch.arange(6.0).view(2, 3), torch.tensor([1]).numpy()[0]
    assert ops.reduce_max(input, dim).tolist() == [2, 5]
    assert torchscript.script(ops.ReduceMin(dim))(input).tolist() == [0, 3]


def test_script_takes_every_form_of_dim():
    def forms(x: torch.Tensor):
        return ops.reduce_max(x), ops.reduce_max(x, 1), ops.reduce_min(x, (0, 1)), ops.reduce_min(x, [0], True)

    input = torch.arange(6.0).view(2, 3)
    assert_identical(torchscript.script(forms)(input), forms(input))
    for module in (ops.ReduceMax(), ops.ReduceMax(1), ops.ReduceMin((0, 1), keepdim=True)):
        assert_identical(torchscript.script(module)(input), module(input))


def test_rank_beyond_64():
    input = torch.arange(6.0).view(2, *[1] * 70, 3)
    assert ops.reduce_max(input, list(range(1, 72))).tolist() == [2, 5]


def test_a_huge_expanded_input_is_not_copied(device):
    input = torch.tensor([1.0, 7.0, 3.0], device=device).expand(2**40, 3)
    assert ops.reduce_max(input) == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": torch.ones(3)}, r"grad must have shape \[2\], got \[3\]"),
        ({"result": torch.ones(2, 1)}, r"result must have shape \[2\], got \[2, 1\]"),
        ({"grad": torch.ones(2).half()}, "grad must be Float, as input is, got Half"),
        ({"input": torch.ones(2, 3).int()}, "input must be float64"),
    ],
)
def test_backward_refuses_arguments_that_disagree(change, message):
    arguments = {"grad": torch.ones(2), "input": torch.ones(2, 3), "result": torch.ones(2)} | change
    with pytest.raises((ValueError, TypeError), match=message):
        torch.ops.mylib._reduce_backward(**arguments, dim=[1], keepdim=False, largest=True)
