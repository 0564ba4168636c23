"""Options that are numpy numbers or tensors work under torch's tracers as they do in eager mode."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from records import as_tuple, assert_identical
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
        traced = torch.jit.trace(call, tensors_of(first), check_trace=False)
    assert_identical(traced(*tensors_of(second)), record.function(**second))
