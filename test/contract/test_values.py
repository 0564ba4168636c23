"""Results and gradients, for every dtype and layout."""

import pytest
import torch
from records import all_records, as_tuple, assert_identical, map_tensors, tensors_in, upstream_gradient
from support.calls import requiring_grad
from support.layouts import LAYOUTS, expanded

from contract import for_records, for_records_and_dtypes


def check_against_reference(record, arguments, note):
    actual = record.with_gradients(record.function, arguments)
    record.assert_matches(actual, record.expected(arguments), arguments, note)
    results = actual[: len(actual) - len(tensors_in(arguments, record.differentiable))]
    first = (tensors_in(arguments, record.data) or tensors_in(arguments))[0]
    usual = tuple(first.dtype if result.is_floating_point() else result.dtype for result in results)
    wanted = record.result_dtypes(arguments) if record.result_dtypes else usual
    assert tuple(result.dtype for result in results) == tuple(wanted)
    assert all(result.device == first.device for result in results)


@for_records_and_dtypes()
def test_agrees_with_the_reference(record, dtype, device):
    for seed in range(12):
        check_against_reference(record, record.arguments(seed, dtype, device), f"seed {seed}")


@for_records_and_dtypes(lambda record: record.definition)
def test_agrees_with_its_definition(record, dtype, device):
    """Dtypes too, since the definition takes the kernel's place on other devices."""
    for seed, count in enumerate([None, None, None, None, 0, 1]):
        arguments = record.arguments(seed, dtype, device, count=count)
        actual, defined = (record.with_gradients(call, arguments) for call in (record.function, record.definition))
        assert [tensor.dtype for tensor in defined] == [tensor.dtype for tensor in actual], f"seed {seed}"
        record.assert_matches(actual, defined, arguments, f"seed {seed}")


@for_records(lambda record: record.undecided)
def test_few_elements_are_undecided(record):
    masks = [mask for seed in range(12) for mask in record.undecided_in(record.arguments(seed)) if mask is not None]
    assert torch.cat([mask.flatten().float() for mask in masks]).mean() < 0.1


@pytest.mark.parametrize(
    ("dtype", "coordinate_dtype"),
    [
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float64),
    ],
    ids=str,
)
@for_records(lambda record: record.coordinates)
def test_coordinates_may_have_any_floating_dtype(record, dtype, coordinate_dtype, device):
    for seed in range(3):
        arguments = record.arguments(seed, dtype, device, coordinate_dtype=coordinate_dtype)
        check_against_reference(record, arguments, f"seed {seed}")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@for_records(lambda record: record.torchvision)
def test_agrees_with_torchvision(record, dtype, device):
    for seed, size in [*((seed, "small") for seed in range(12)), (0, "large")]:
        arguments = record.arguments(seed, dtype, device, size)
        actual, expected = record.with_gradients(record.function, arguments), record.by_torchvision(arguments)
        record.assert_matches(actual[: len(expected)], expected, arguments, f"{size} seed {seed}")


@for_records_and_dtypes()
def test_takes_any_strides(record, dtype, device):
    for seed, size in [(0, "small"), (1, "small"), (2, "small"), (3, "large" if dtype == torch.float32 else "tiny")]:
        arguments = record.arguments(seed, dtype, device, size)
        expected = record.with_gradients(record.function, arguments)
        for layout in LAYOUTS:
            actual = record.with_gradients(record.function, map_tensors(layout, arguments))
            record.assert_matches(actual, expected, arguments, f"seed {seed} {layout.__name__}")


@pytest.mark.parametrize("dim", [0, -1])
@for_records(lambda record: record.floating + record.discrete)
def test_takes_expanded_tensors(record, dim, device):
    names = {*record.discrete, *(record.floating if dim == 0 else set(record.data) - {"boxes"})}
    for seed in range(4):
        arguments = map_tensors(lambda tensor: expanded(tensor, dim), record.arguments(seed, device=device), names)
        expected = record.with_gradients(record.function, map_tensors(torch.Tensor.contiguous, arguments))
        record.assert_matches(record.with_gradients(record.function, arguments), expected, arguments, f"seed {seed}")


@for_records(lambda record: record.differentiable)
def test_takes_an_upstream_gradient_in_any_strides(record, device):
    for seed in record.seeds_with_gradients(4):
        arguments = requiring_grad(record.arguments(seed, device=device), record.differentiable)
        leaves = tensors_in(arguments, record.differentiable)
        results = [result for result in as_tuple(record.function(**arguments)) if result.requires_grad]
        for layout in (*LAYOUTS, lambda tensor: tensor.new_ones(()).expand(tensor.shape)):
            upstream = [layout(upstream_gradient(result)) for result in results]
            actual = torch.autograd.grad(results, leaves, upstream, retain_graph=True)
            expected = torch.autograd.grad(results, leaves, [u.contiguous() for u in upstream], retain_graph=True)
            record.assert_gradients_match(actual, expected, arguments, f"seed {seed} {layout.__name__}")


@pytest.mark.parametrize("count", [0, 1])
@for_records_and_dtypes()
def test_takes_empty_and_single_input(record, dtype, count, device):
    for seed in range(3):
        arguments = record.arguments(seed, dtype, device, count=count)
        check_against_reference(record, arguments, f"seed {seed}")
        results = as_tuple(record.function(**requiring_grad(arguments, record.differentiable)))
        has_gradient = bool(record.differentiable) and any(result.is_floating_point() for result in results)
        assert any(result.requires_grad for result in results) == has_gradient


@for_records()
def test_leaves_its_arguments_alone(record, device):
    for seed in range(4):
        arguments = record.arguments(seed, device=device)
        record.with_gradients(record.function, arguments)
        assert_identical(tensors_in(arguments), tensors_in(record.arguments(seed, device=device)))


@pytest.mark.parametrize(
    ("record", "bad"),
    [
        pytest.param(record, bad, id=f"{name}-{bad.label}")
        for name, record in all_records().items()
        for bad in record.bad_inputs
    ],
)
def test_bad_input_gets_a_clear_error(record, bad, device, on_cuda_kernels):
    if bad.needs_values and device != "cpu":
        pytest.skip("a device-side assertion would end this process's use of the GPU")
    message = f"{bad.message}|device-side assert triggered" if bad.needs_values and on_cuda_kernels else bad.message
    arguments = bad.applied_to(record.arguments(count=5))
    for place in [device] if bad.needs_values or record.data_dependent_shape else [device, "meta"]:
        placed = map_tensors(lambda tensor, place=place: tensor.to(place) if tensor.is_cpu else tensor, arguments)
        for call in (record.function, record.operator):
            with pytest.raises((RuntimeError, ValueError, IndexError, TypeError), match=message):
                call(**placed)
