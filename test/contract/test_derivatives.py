"""Derivatives of the first and second order, in both modes, and torch.func."""

from functools import partial

import pytest
import torch
from records import as_tuple, assert_matches, map_tensors, tensors_in, upstream_gradient
from support.calls import over_tensors, requiring_grad
from torch.autograd import gradcheck, gradgradcheck

from contract import for_records

for_differentiable = for_records(lambda record: record.differentiable)
for_true_slopes = for_records(lambda record: record.differentiable and record.finite_differences)


def differentiable_part(record, sample: int, device):
    """A float64 function from the differentiable arguments to the floating results, and those arguments."""
    seed = record.seeds_with_gradients(sample + 1, "tiny")[-1]
    arguments = requiring_grad(record.arguments(seed, torch.float64, device, "tiny"), record.differentiable)
    call, leaves = over_tensors(record.function, arguments, record.differentiable)
    return lambda *tensors: tuple(r for r in as_tuple(call(*tensors)) if r.is_floating_point()), leaves


@pytest.fixture
def reordering_slack(on_cuda_kernels):
    """Atomics add in another order on each call."""
    return 1e-12 if on_cuda_kernels else 0.0


@for_true_slopes
def test_gradcheck_in_both_modes(record, device, reordering_slack):
    for seed in range(6):
        call, leaves = differentiable_part(record, seed, device)
        assert gradcheck(call, leaves, check_forward_ad=True, fast_mode=seed > 1, nondet_tol=reordering_slack)


@for_true_slopes
def test_gradgradcheck_in_both_modes(record, device, reordering_slack):
    for seed in range(6):
        call, leaves = differentiable_part(record, seed, device)
        assert gradgradcheck(call, leaves, check_fwd_over_rev=True, fast_mode=seed > 0, nondet_tol=reordering_slack)


@for_differentiable
def test_gradients_are_the_same_when_they_build_a_graph(record, device):
    """The kernel may serve the one, and the definition the other."""
    for seed in record.seeds_with_gradients(3):
        arguments = requiring_grad(record.arguments(seed, torch.float64, device), record.differentiable)
        leaves = tensors_in(arguments, record.differentiable)
        results = [result for result in as_tuple(record.function(**arguments)) if result.requires_grad]
        actual = torch.autograd.grad(results, leaves, list(map(upstream_gradient, results)), create_graph=True)
        expected = record.with_gradients(record.function, arguments)[-len(leaves) :]
        record.assert_gradients_match(actual, expected, arguments, f"seed {seed}")


@for_records(lambda record: record.floating and not record.differentiable)
def test_results_carry_no_gradient(record, device):
    for seed in range(3):
        results = as_tuple(record.function(**requiring_grad(record.arguments(seed, device=device))))
        assert results and not any(result.requires_grad for result in results)


@for_differentiable
def test_only_differentiable_arguments_get_a_gradient(record, device):
    arguments = record.arguments(*record.seeds_with_gradients(1), device=device)
    others = set(arguments) - set(record.differentiable)
    arguments = requiring_grad(arguments)
    results = [result for result in as_tuple(record.function(**arguments)) if result.requires_grad]
    torch.autograd.backward(results, [upstream_gradient(result) for result in results])
    assert all(tensor.grad is None for tensor in tensors_in(arguments, others))
    assert all(tensor.grad is not None for tensor in tensors_in(arguments, record.differentiable))


@for_differentiable
def test_each_gradient_can_be_asked_alone(record, device):
    for seed in record.seeds_with_gradients(4):
        arguments = record.arguments(seed, device=device)
        call, tensors = over_tensors(record.function, arguments, record.differentiable)
        together = record.with_gradients(record.function, arguments)[-len(tensors) :]
        for position, expected in enumerate(together):
            leaves = [tensor.detach().requires_grad_(index == position) for index, tensor in enumerate(tensors)]
            results = [result for result in as_tuple(call(*leaves)) if result.requires_grad]
            alone = torch.autograd.grad(results, leaves[position], [upstream_gradient(result) for result in results])
            record.assert_gradients_match(alone, expected, arguments, f"seed {seed}, tensor {position}")


@for_records(lambda record: record.differentiable and not record.data_dependent_shape)
@pytest.mark.parametrize("seed", range(2))
def test_func_grad_jvp_and_jacobians_agree_with_autograd(record, seed, device):
    call, leaves = differentiable_part(record, seed, device)
    points, positions = tuple(leaf.detach() for leaf in leaves), tuple(range(len(leaves)))

    def flat(*tensors):
        # The extra zero gives an operator with an empty result a Jacobian too.
        return torch.cat([*(result.flatten() for result in call(*tensors)), points[0].new_zeros(1)])

    def loss(*tensors):
        return flat(*tensors).square().sum()

    jacobians = torch.autograd.functional.jacobian(flat, points)
    assert_matches(torch.func.jacrev(flat, positions)(*points), jacobians, 1e-11, "jacrev")
    assert_matches(torch.func.jacfwd(flat, positions)(*points), jacobians, 1e-11, "jacfwd")
    assert_matches(torch.func.grad(loss, positions)(*points), torch.autograd.grad(loss(*leaves), leaves), 1e-11, "grad")
    tangents = tuple(torch.randn_like(point) for point in points)
    pushed = sum(j.reshape(len(j), -1) @ t.flatten() for j, t in zip(jacobians, tangents, strict=True))
    assert_matches(torch.func.jvp(flat, points, tangents)[1], pushed, 1e-11, "jvp")


@for_records(lambda record: record.floating + record.discrete and not record.data_dependent_shape)
@pytest.mark.parametrize("batch_dim", [0, -1])
def test_vmap_agrees_with_a_loop(record, batch_dim, device):
    for seed in range(3):
        arguments = record.arguments(seed, torch.float64, device, count=3)
        present = tuple(name for name in record.floating + record.discrete if tensors_in(arguments, [name]))
        for names in dict.fromkeys([present, *((name,) for name in present)]):
            variants = [map_tensors(partial(another, step=step), arguments, names) for step in range(3)]
            columns = zip(*(tensors_in(variant, names) for variant in variants), strict=True)
            call, _ = over_tensors(record.function, arguments, names)
            batched = as_tuple(torch.vmap(call, batch_dim)(*(torch.stack(column, batch_dim) for column in columns)))
            for variant, *actual in zip(variants, *batched, strict=True):
                record.assert_matches(actual, record.function(**variant), variant, f"seed {seed} {names}")


@for_records(lambda record: record.differentiable and not record.data_dependent_shape)
def test_per_sample_gradients_agree_with_a_loop(record, device):
    call, leaves = differentiable_part(record, 0, device)
    gradient = torch.func.grad(lambda *t: sum(r.square().sum() for r in call(*t)), tuple(range(len(leaves))))
    variants = [[another(leaf.detach(), step) for leaf in leaves] for step in range(3)]
    looped = [torch.stack(column) for column in zip(*(gradient(*variant) for variant in variants), strict=True)]
    assert_matches(torch.vmap(gradient)(*map(torch.stack, zip(*variants, strict=True))), looped, 1e-11)


def another(tensor, step):
    """A different valid argument of the same shape: rows keep their meaning, and move."""
    dims = list(range(max(tensor.dim() - 1, 1))) if tensor.dim() else []
    return tensor.roll([step] * len(dims), dims) if dims else tensor + step
