"""Meta tensors, opcheck, torch.compile, torch.export, TorchScript and torch.fx."""

import io
from functools import partial

import pytest
import torch
from records import assert_identical, map_tensors, tensors_in
from support import torchscript
from support.calls import over_tensors, private_calls, requiring_grad
from support.layouts import LAYOUTS, channels_last
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_unflatten

from contract import for_records, for_records_and_dtypes

# No other dimension of a small sample has these sizes, so torch cannot take them for the same symbol.
COUNT, OTHER_COUNT = 101, 103


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Calling(torch.nn.Module):
    """A module that takes the tensors of `function` as one tuple."""

    def __init__(self, function, arity):
        super().__init__()
        self.function, self.arity = function, arity

    def forward(self, tensors):
        return self.function(*[tensors[position] for position in range(self.arity)])


def telling_seed(record, position=0):
    """A seed whose sample has a backward pass, if any has."""
    return record.seeds_with_gradients(position + 1)[-1] if record.differentiable else position


def counted_dims(record, seed):
    """For each tensor of a sample, the dimensions whose size is the count."""
    one, other = (tensors_in(record.arguments(seed, count=count)) for count in (COUNT, OTHER_COUNT))
    return [[d for d in range(a.dim()) if a.shape[d] != b.shape[d]] for a, b in zip(one, other, strict=True)]


def description(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, tensor.dtype, strides if tensor.numel() else None


@for_records_and_dtypes(lambda record: not record.data_dependent_shape)
def test_meta_tensors_give_shapes_dtypes_and_strides(record, dtype, device):
    for seed, layout in enumerate([torch.clone, *LAYOUTS, channels_last, channels_last]):
        real, meta = (map_tensors(layout, record.arguments(seed, dtype, place)) for place in (device, "meta"))
        predicted, actual = (record.with_gradients(record.function, arguments) for arguments in (meta, real))
        assert all(tensor.is_meta for tensor in predicted)
        assert list(map(description, predicted)) == list(map(description, actual)), f"seed {seed} {layout.__name__}"


@for_records()
def test_opcheck(record, device):
    arguments = requiring_grad(record.arguments(telling_seed(record, 1), torch.float64, device), record.differentiable)
    names = [argument.name for argument in record.operator._schema.arguments if not argument.kwarg_only]
    leading = next((position for position, name in enumerate(names) if name not in arguments), len(names))
    positional = tuple(arguments.pop(name) for name in names[:leading])
    assert set(torch.library.opcheck(record.operator, positional, arguments).values()) == {"SUCCESS"}


@for_records(lambda record: record.private_operators)
def test_opcheck_of_private_operators(record, device):
    calls = dict(private_calls(record, record.arguments(telling_seed(record, 2), device=device)))
    assert calls
    for operator, keywords in calls.items():
        outcome = torch.library.opcheck(operator, (), keywords, test_utils=("test_schema", "test_faketensor"))
        assert set(outcome.values()) == {"SUCCESS"}


@for_records(lambda record: any("::_check_" in schema for schema in record.schemas))
def test_a_shape_rule_in_python_refuses_bad_input(record):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    for bad in record.bad_inputs:
        if not bad.needs_values:
            arguments = map_tensors(
                partial(mode.from_tensor, static_shapes=True), bad.applied_to(record.arguments(count=5))
            )
            with mode, pytest.raises((RuntimeError, ValueError, IndexError, TypeError), match=bad.message):
                record.operator(**arguments)


@pytest.mark.inductor
@for_records()
def test_inductor_compiles_both_passes_once_for_any_count(record, device):
    compiled, seed = torch.compile(record.function, fullgraph=True, dynamic=True), telling_seed(record)
    for count, stance in [(COUNT, "default"), (OTHER_COUNT, "fail_on_recompile"), (2, "fail_on_recompile")]:
        arguments = record.arguments(seed, device=device, count=count)
        with torch.compiler.set_stance(stance):
            actual = record.with_gradients(compiled, arguments)
        record.assert_matches(actual, record.with_gradients(record.function, arguments), arguments, f"count {count}")


@for_records(lambda record: any(name.startswith("boxes") for name in record.floating))
def test_compiles_after_a_filter_on_the_boxes(record, device):
    """The count is then unknown while tracing, as it is after a score threshold or NMS."""
    arguments, dims = record.arguments(device=device, count=7), counted_dims(record, 0)
    names = list(arguments)

    def filtered(mask, **keywords):
        rows, remaining = mask.nonzero()[:, 0], list(dims)

        def select(tensor):
            for dim in remaining.pop(0):
                tensor = tensor.index_select(dim, rows)
            return tensor

        return function(**map_tensors(select, keywords, names))

    function, compiled = record.function, torch.compile(filtered, fullgraph=True, backend="aot_eager")
    for survivors in (5, 1, 0):
        masked = {"mask": torch.arange(7, device=device) < survivors} | arguments
        actual, expected = (record.with_gradients(call, masked) for call in (compiled, filtered))
        record.assert_matches(actual, expected, arguments, f"{survivors} boxes")


@for_records()
def test_exports_with_a_dynamic_count(record, device):
    call, tensors = over_tensors(record.function, record.arguments(device=device, count=COUNT))
    count = torch.export.Dim("count")
    shapes = tuple(dict.fromkeys(dims, count) for dims in counted_dims(record, 0))
    assert any(shapes), "the sample does not use its count"
    program = torch.export.export(Calling(call, len(tensors)), (tensors,), dynamic_shapes=(shapes,))
    assert record.operator in [node.target for node in program.graph.nodes]
    exported = program.module()
    for other in (OTHER_COUNT, 1, 0):
        tensors = tuple(tensors_in(record.arguments(device=device, count=other)))
        assert_identical(exported(tensors), call(*tensors), f"count {other}")


@for_records(lambda record: record.is_public)
def test_function_scripts(record, device):
    scripted = torchscript.script(record.function)
    for seed in range(4):
        arguments = record.arguments(seed, device=device)
        actual, expected = (record.with_gradients(call, arguments) for call in (scripted, record.function))
        record.assert_matches(actual, expected, arguments, f"seed {seed}")


@for_records(lambda record: record.module)
def test_module_scripts_and_saves(record, device):
    module, inputs = record.module(record.arguments(device=device))
    saved = io.BytesIO(torchscript.script(module.to(device)).save_to_buffer())
    assert_identical(torchscript.load(saved)(*inputs), module(*inputs))


@for_records(lambda record: record.is_public)
def test_function_traces_symbolically(record, device):
    call, tensors = over_tensors(record.function, record.arguments(device=device, count=3))
    traced = torch.fx.symbolic_trace(Calling(call, len(tensors)))
    tensors = tensors_in(record.arguments(device=device, count=6))
    assert_identical(traced(tensors), call(*tensors))


@for_records(lambda record: record.module)
def test_module_traces_symbolically(record, device):
    module, inputs = record.module(record.arguments(device=device))
    leaves, structure = tree_flatten(inputs)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def call(*proxies):
        remaining = list(proxies)
        filled = [remaining.pop(0) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return module(*tree_unflatten(filled, structure))

    model = Calling(call, len(tensors))
    model.module = module.to(device)
    assert_identical(torch.fx.symbolic_trace(model)(tensors), module(*inputs))
