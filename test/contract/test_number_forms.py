"""Options that are numpy numbers or tensors work under torch's tracers too, and other forms are refused."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from records import as_tuple, assert_identical, map_tensors, tensors_in
from support import torchscript
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from contract import for_records
from mylib import ops

NUMPY_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}
FORMS = {
    "numpy": lambda number: NUMPY_TYPES[type(number)](number),
    "tensor": lambda number: torch.from_numpy(np.array(number)),
}


def is_number(leaf):
    return type(leaf) in NUMPY_TYPES


def in_form(form, arguments):
    return tree_map_only(is_number, FORMS[form], arguments)


def numbers_in(arguments):
    return list(filter(is_number, tree_leaves(arguments)))


def outline(arguments):
    """What a trace may build in."""
    return tree_map(lambda x: (x.dim(), x.dtype) if torch.is_tensor(x) else type(x) if is_number(x) else x, arguments)


def samples_with_other_numbers(record, device):
    """Two samples of one outline, in which as many numbers differ as possible."""

    def distance(pair):
        return sum(a != b for a, b in zip(*map(numbers_in, pair), strict=True))

    samples = [record.arguments(seed, device=device, count=5) for seed in range(24)]
    outlines = [outline(sample) for sample in samples]
    pairs = itertools.combinations(zip(samples, outlines, strict=True), 2)
    return max(((a, b) for (a, of_a), (b, of_b) in pairs if of_a == of_b), key=distance)


def is_public_and_has_options(record):
    return record.name in ops.__all__ and any(numbers_in(record.arguments(seed)) for seed in range(4))


with_options = for_records(is_public_and_has_options)


@pytest.mark.parametrize("form", FORMS)
@with_options
def test_compiles_with_options_of_any_number_type(record, form, device):
    torch.compiler.reset()
    compiled = torch.compile(record.function, fullgraph=True, backend="eager")
    for arguments in samples_with_other_numbers(record, device):
        expected = record.function(**arguments)
        assert_identical(record.function(**in_form(form, arguments)), expected, "eager")
        assert_identical(compiled(**in_form(form, arguments)), expected, "compiled")


@with_options
def test_jit_trace_keeps_traced_options_as_values(record, device):
    """Under torch.jit.trace `x.shape[2]` is such a tensor."""
    first, second = samples_with_other_numbers(record, device)
    leaves, structure = tree_flatten(in_form("tensor", first))

    def call(*tensors):
        remaining = iter(tensors)
        filled = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return tuple(as_tuple(record.function(**tree_unflatten(filled, structure))))

    def tensors_of(arguments):
        return tuple(filter(torch.is_tensor, tree_leaves(in_form("tensor", arguments))))

    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torchscript.trace(call, tensors_of(first), check_trace=False)
    assert_identical(traced(*tensors_of(second)), record.function(**second))


@with_options
def test_an_option_that_requires_a_gradient_gets_it_or_is_refused(record, device):
    samples = [record.arguments(seed, device=device) for seed in range(8)]
    for name, arguments in {name: each for each in samples for name in each if numbers_in(each[name])}.items():
        learned = tree_map_only(is_number, lambda x: torch.tensor(float(x), requires_grad=True), arguments[name])
        try:
            results = as_tuple(record.function(**arguments | {name: learned}))
        except (ValueError, TypeError, RuntimeError) as error:
            assert f"{name} must" in str(error)
        else:
            total = sum(result.sum() for result in results if result.is_floating_point())
            assert all(gradient is not None for gradient in torch.autograd.grad(total, tree_leaves(learned))), name


@for_records(lambda record: record.is_public)
def test_an_array_in_place_of_a_tensor_gets_a_short_error(record):
    samples = [record.arguments(seed) for seed in range(8)]
    for name, arguments in {name: each for each in samples for name in each if tensors_in(each, [name])}.items():
        try:
            results = record.function(**map_tensors(torch.Tensor.numpy, arguments, [name]))
        except TypeError as error:
            assert f"{record.name}: {name} " in str(error) and "numpy.ndarray" in str(error) and len(str(error)) < 160
        else:  # it may be a list of numbers too
            assert_identical(results, record.function(**arguments))
