"""Every operator's CUDA kernels on the emulator, against its record."""

import pytest
import torch
from records import FLOAT_DTYPES, all_records, as_tuple, assert_identical, map_tensors, tensors_in

from emulator import ASCENDING, DESCENDING, H100, SHUFFLED, cuda_kernels, operators_with

ORDERS = (ASCENDING, DESCENDING, SHUFFLED)


ON_CUDA = {name: record for name, record in all_records().items() if record.operator.name() in operators_with("CUDA")}


def for_records(condition=lambda record: True):
    chosen = {name: record for name, record in ON_CUDA.items() if condition(record)}
    return pytest.mark.parametrize("record", chosen.values(), ids=list(chosen))


def check_against_reference(record, arguments, order, note, deterministic=False):
    with cuda_kernels(order, deterministic=deterministic):
        actual = record.with_gradients(record.function, arguments)
    record.assert_matches(actual, record.expected(arguments), arguments, f"{note}, order {order}")


def check_against_cpu(record, arguments, run, deterministic=False):
    with cuda_kernels(deterministic=deterministic):
        actual = run(record.function, arguments)
    expected = run(record.function, arguments)
    record.assert_matches(actual, expected, arguments)
    return actual, expected


@pytest.mark.parametrize("record", all_records().values(), ids=list(all_records()))
def test_every_operator_has_cuda_kernels_or_runs_on_any_device(record):
    names = {record.operator.name(), *record.private_operators}
    has_kernels = names & operators_with("CPU") <= operators_with("CUDA")
    assert has_kernels or record.operator.name() in operators_with("CompositeExplicitAutograd")


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@for_records()
def test_matches_the_reference(record, dtype):
    for seed in range(18 if dtype == torch.float32 else 6):
        arguments = record.arguments(seed, dtype)
        check_against_reference(
            record, arguments, seed % 3 + seed // 9 * 3, f"seed {seed}", deterministic=seed % 2 == 1
        )


@for_records()
def test_on_a_large_gpu_with_vector_atomics(record):
    for seed in range(50, 54):
        arguments = record.arguments(seed, torch.float32 if seed % 2 else torch.float16)
        with cuda_kernels(gpu=H100):
            actual = record.with_gradients(record.function, arguments)
        record.assert_matches(actual, record.expected(arguments), arguments, f"seed {seed}")


@for_records(lambda record: record.coordinates)
def test_coordinates_of_another_dtype(record):
    for seed, (data, coordinates) in enumerate([(torch.float32, torch.float64), (torch.float64, torch.bfloat16)]):
        arguments = record.arguments(seed, data, coordinate_dtype=coordinates)
        check_against_cpu(record, arguments, record.with_gradients)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


LAYOUTS = {
    "channels_last": channels_last,
    "misaligned": misaligned,
    "misaligned_channels_last": lambda tensor: misaligned(channels_last(tensor)),
    "every_other": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@for_records()
def test_any_layout(record, layout):
    for seed in range(20, 26):
        arguments = map_tensors(LAYOUTS[layout], record.arguments(seed, torch.float16 if seed % 3 else torch.float32))
        actual, expected = check_against_cpu(record, arguments, record.with_gradients, deterministic=seed % 2 == 1)
        assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
        for got, wanted in zip(actual, expected, strict=True):
            assert got.is_contiguous() == wanted.is_contiguous()


@pytest.mark.parametrize("deterministic", [False, True])
@for_records()
def test_empty_input(record, deterministic):
    check_against_reference(record, record.arguments(count=0), SHUFFLED, "empty", deterministic)


@for_records()
def test_the_same_bits_in_any_order_when_deterministic(record):
    for seed in range(30, 33):
        arguments, results = record.arguments(seed), []
        for order in ORDERS:
            with cuda_kernels(order, deterministic=True):
                results.append(record.with_gradients(record.function, arguments))
        for other in results[1:]:
            assert_identical(other, results[0], f"seed {seed}")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30], ids=str)
@for_records(lambda record: record.coordinates)
def test_hostile_coordinates(record, value):
    def spoil(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        rows = tensor.view(-1, tensor.shape[-1])
        rows[::3, -1], rows[1::4, -2 % rows.shape[1]] = value, -value  # never the first column, an image's index
        return tensor

    for seed in range(40, 44):
        arguments = map_tensors(spoil, record.arguments(seed), record.coordinates)
        check_against_cpu(record, arguments, record.with_gradients, deterministic=seed % 2 == 1)


@for_records(lambda record: record.differentiable)
def test_second_derivatives(record):
    def run(function, arguments):
        arguments = map_tensors(lambda tensor: tensor.detach().requires_grad_(), arguments, record.differentiable)
        leaves = tensors_in(arguments, record.differentiable)
        results = as_tuple(function(**arguments))
        for _ in range(2):
            loss = sum(result.sin().sum() for result in results if result.requires_grad)
            results = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        return results

    for seed in record.seeds_with_gradients(3, "tiny"):
        check_against_cpu(record, record.arguments(seed, torch.float64, size="tiny"), run)


@pytest.mark.parametrize("deterministic", [False, True])
@for_records()
def test_waits_for_the_device_only_to_learn_a_shape(record, deterministic):
    for seed in range(3):
        with cuda_kernels(deterministic=deterministic, watch_aten=True) as log:
            record.with_gradients(record.function, record.arguments(seed))
        assert len(log.waits) <= record.data_dependent_shape, log.waits


@for_records()
def test_bad_input(record):
    for bad in record.bad_inputs:
        message = f"device-side assert|{bad.message}" if bad.needs_values else bad.message
        with cuda_kernels(), pytest.raises((RuntimeError, ValueError, TypeError, IndexError), match=message):
            record.function(**bad.applied_to(record.arguments(count=5)))
