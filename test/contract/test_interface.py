"""Names, schemas, modules and torch's modes."""

import copy
import inspect
import pickle

import pytest
import torch
from records import all_records, as_tuple, assert_identical, map_tensors
from support.calls import private_calls

from contract import for_records
from mylib import ops


def name_in(schema: str) -> str:
    return schema.partition("(")[0]


def test_every_operator_has_a_record_that_pins_its_schema():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("mylib::")}
    pinned = {name_in(schema) for record in all_records().values() for schema in record.schemas}
    takes_tensors = {name for name in registered if "Tensor" in str(torch._C._jit_get_schemas_for_operator(name))}
    assert takes_tensors == pinned
    public = {name for name, record in all_records().items() if record.is_public}
    assert {name.removeprefix("mylib::") for name in pinned if "::_" not in name} == public


@for_records()
def test_schemas_are_the_pinned_ones(record):
    assert (record.name in ops.__all__) == record.is_public
    assert str(record.operator._schema) in record.schemas
    for schema in record.schemas:
        assert str(getattr(torch.ops.mylib, name_in(schema).removeprefix("mylib::")).default._schema) == schema


@for_records(lambda record: record.is_public)
def test_schema_mirrors_the_python_function(record):
    def plain(default):
        return list(default) if isinstance(default, tuple) else default

    parameters = inspect.signature(record.function).parameters.values()
    in_python = [(p.name, plain(p.default)) for p in parameters if p.name not in record.python_only]
    in_schema = [
        (argument.name, argument.default_value if argument.has_default_value() else inspect.Parameter.empty)
        for argument in record.operator._schema.arguments
    ]
    assert in_schema == in_python


@for_records(lambda record: record.is_public)
def test_torch_ops_gives_the_functions_result(record, device):
    for seed in range(4):
        arguments = record.arguments(seed, device=device)
        assert_identical(record.operator(**arguments), record.function(**arguments))


@for_records(lambda record: record.private_operators)
def test_private_operators_are_reached(record, device):
    samples = (record.arguments(seed, device=device, size="tiny") for seed in range(12))
    missing = record.private_operators
    for arguments in samples:
        missing -= {operator.name() for operator, _ in private_calls(record, arguments)}
        if not missing:
            break
    assert not missing


@for_records()
def test_runs_in_inference_mode(record, device):
    expected = record.function(**record.arguments(device=device))
    with torch.inference_mode():
        results = as_tuple(record.function(**record.arguments(device=device)))
    assert all(result.is_inference() for result in results)
    assert_identical(results, expected)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@for_records()
def test_autocast_narrows_only_what_it_should(record, narrow, device):
    def as_autocast_would(tensor):
        return tensor if tensor.dtype == torch.float64 else tensor.to(narrow)

    for seed, dtype in enumerate([torch.float32, torch.float32, narrow, torch.float64]):
        arguments = record.arguments(seed, dtype, device)
        expected = record.function(**map_tensors(as_autocast_would, arguments, record.autocast))
        with torch.autocast(device, narrow):
            assert_identical(record.function(**arguments), expected, str(dtype))


@for_records()
def test_has_autocast_rules_for_cpu_and_cuda(record):
    for key in ("AutocastCPU", "AutocastCUDA"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(record.operator.name(), key), key


@for_records(lambda record: record.module)
def test_module_pickles_and_deep_copies(record, device):
    for seed in range(4):
        arguments = record.arguments(seed, device=device)
        module, inputs = record.module(arguments)
        for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert_identical(twin.to(device)(*inputs), record.function(**arguments))
            assert repr(twin) == repr(module)
