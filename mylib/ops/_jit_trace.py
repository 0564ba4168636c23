"""Under torch.jit.trace a size is a tensor. This keeps it a value of the graph when it is an operator's option."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mylib import _torch

# For each type of a schema, the node that reads it from a tensor, and Python's own type.
_READERS = {"int": ("aten::Int", int), "float": ("aten::Float", float), "bool": ("aten::Bool", bool)}

# The options that an ONNX graph can compute. It holds most others in attributes.
_DYNAMIC_IN_ONNX = ("size", "via", "crop", "shape", "max_output")

# By operator, the torch code that the tracing ONNX exporter records in its place. `mylib.onnx` fills this.
onnx_substitutes: dict[str, Callable[..., Any]] = {}


class KeepingNumbers(TorchFunctionMode):
    """The tracer records a constant for each option of an operator. This puts the traced value in its place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = _torch.schema_of(getattr(func, "default", func)) if _is_ours(func) else None
        if schema is None:
            return func(*args, **(kwargs or {}))
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        if onnx_substitutes and torch.onnx.is_in_onnx_export():
            given = _fixed_for_onnx(schema, given)
            if schema.name in onnx_substitutes:
                return onnx_substitutes[schema.name](**given)
        graph, traced = _torch.get_tracing_state().graph(), {}
        for position, argument in enumerate(schema.arguments):
            if "Tensor" not in str(argument.type) and _holds_a_tensor(value := given.get(argument.name)):
                traced[position] = _as_value(graph, value, argument.type, argument.N or 1)
                given[argument.name] = _untraced(value)
        if not traced:
            return func(**given)
        result = func(**given)
        for position, value in traced.items():
            graph.findAllNodes(schema.name)[-1].replaceInput(position, value)
        return result


def size_row(sizes: Any) -> Tensor:
    """Sizes as a tensor on the CPU, in which those that are traced stay traced."""
    return torch.stack([_as_tensor(size) for size in sizes])


def size_table(rows: Any) -> Tensor:
    return torch.stack([size_row(row) for row in rows])


def _fixed_for_onnx(schema: Any, given: dict[str, Any]) -> dict[str, Any]:
    options = (argument.name for argument in schema.arguments if "Tensor" not in str(argument.type))
    fixed = [name for name in options if name not in _DYNAMIC_IN_ONNX and _holds_a_tensor(given.get(name))]
    if fixed:
        message = f"{schema.name}: the ONNX file stores {', '.join(fixed)} as in the example"
        warnings.warn(message, torch.jit.TracerWarning, stacklevel=2)
    return given | {name: _untraced(given[name]) for name in fixed}


def _as_tensor(size: Any) -> Tensor:
    return size.cpu() if isinstance(size, Tensor) else torch.full((), size, device="cpu")


def _is_ours(func: Any) -> bool:
    return str(func).startswith("mylib.")


def _holds_a_tensor(value: Any) -> bool:
    return any(map(_holds_a_tensor, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)


def _as_value(graph: Any, value: Any, kind: Any, length: int) -> Any:
    """Appends the nodes that make `value` one of type `kind`. One number stands for a list of `length`."""
    if isinstance(kind, torch.OptionalType):
        return _as_value(graph, value, kind.getElementType(), length)
    if isinstance(kind, torch.ListType):
        if isinstance(value, Tensor):
            value = value.unbind() if value.dim() else [value] * length
        name, inputs = "prim::ListConstruct", [_as_value(graph, item, kind.getElementType(), 1) for item in value]
    else:
        name, python_type = _READERS[str(kind)]
        if not isinstance(value, Tensor):
            return graph.insertConstant(python_type(value))
        inputs = [_torch.get_value_trace(value)]
    return graph.insertNode(graph.create(name, inputs)).output().setType(kind)


def _untraced(value: Any) -> Any:
    """The Python numbers, without the warning that the trace would not follow them."""
    if isinstance(value, tuple | list):
        return [_untraced(item) for item in value]
    state = _torch.get_tracing_state()
    _torch.set_tracing_state(None)
    try:
        return value.tolist() if isinstance(value, Tensor) else value
    finally:
        _torch.set_tracing_state(state)
