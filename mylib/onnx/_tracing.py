"""The tracing exporter, `torch.onnx.export(..., dynamo=False)`.

It traces the model, and then translates each node of the trace. An operator with nodes of its own is translated in the
second step. One that is written in torch is replaced in the first: by its function in `mylib.ops`, which still has
the traced sizes, or for a call through `torch.ops` by a kernel that only the tracer reaches.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mylib import _torch
from mylib.onnx._nodes import ONNX_TYPES, Value, adding_to
from mylib.onnx._table import node_forms, refusal, torch_forms
from mylib.ops._jit_trace import onnx_substitutes

_FIRST_OPSET = 11
_AXES_ARE_AN_INPUT_SINCE = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMin": 18, "ReduceMax": 18}
_OUTPUT_COUNTS = {"TopK": 2, "Unique": 4}
_ATTRIBUTE_SUFFIXES = {int: "i", float: "f", str: "s"}

_TRACER_KERNELS = torch.library.Library("mylib", "IMPL")


def register() -> None:
    if not hasattr(torch.onnx, "register_custom_op_symbolic"):  # torch has dropped this exporter
        return
    for operator, form in node_forms().items():
        torch.onnx.register_custom_op_symbolic(operator.name(), partial(_translate, operator, form), _FIRST_OPSET)
    for operator, form in torch_forms().items():
        onnx_substitutes[operator.name()] = partial(_trace_form, operator, form)
        record = torch.library.get_kernel(operator, _torch.parse_dispatch_key("Tracer"))
        _TRACER_KERNELS.impl(operator, partial(_trace, operator, record), "Tracer", with_keyset=True)
        scripted = refusal(f"{operator.name()} has no ONNX form in TorchScript: export the plain module")
        torch.onnx.register_custom_op_symbolic(operator.name(), scripted, _FIRST_OPSET)


def _trace_form(operator: Any, form: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Sizes may be tensors, as the tracer hands them out."""
    state = _torch.get_tracing_state()
    _torch.set_tracing_state(None)
    try:
        operator(*args, **kwargs)  # for its checks
    finally:
        _torch.set_tracing_state(state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # a form branches only on sizes that are fixed
        return form(*args, **kwargs)


def _trace(operator: Any, record: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.onnx.is_in_onnx_export():
        return onnx_substitutes[operator.name()](*args, **kwargs)
    return record.call_boxed(keys, *args, **kwargs)


@dataclass
class _Traced:
    """A value of the graph. Only the operator's arguments have a known dtype and shape, those of the example."""

    value: Any
    dtype: int | None = None
    shape: Sequence[int | None] | None = None


def _translate(operator: Any, form: Callable[..., Any], context: Any, *inputs: Any) -> Any:
    parameters, originals = _torch.schema_of(operator).arguments, context.original_node.inputs()
    arguments = [_argument(str(p.type), *each) for p, *each in zip(parameters, inputs, originals, strict=True)]
    with adding_to(_TracedGraph(context)):
        results = form(*arguments)
    return tuple(result.value for result in results) if isinstance(results, tuple) else results.value


def _argument(kind: str, value: Any, original: Any) -> Any:
    """Constants become Python's values, unless the schema wants a tensor."""
    node = value.node()
    if node.mustBeNone():
        return None
    if node.kind() == "prim::ListConstruct":
        return [_argument(kind, *each) for each in zip(node.inputs(), original.node().inputs(), strict=True)]
    if "Tensor" in kind:
        known = original.type() if original.type().dtype() else value.type()  # a script has no example
        return _Traced(value, ONNX_TYPES[known.dtype()], known.varyingSizes())
    if not node.hasAttribute("value"):
        return _Traced(value)
    return node.s("value") if node.kindOf("value") == "s" else node.t("value").tolist()


class _TracedGraph:
    def __init__(self, context: Any) -> None:
        self._context = context
        self.opset: int = context.opset

    def node(self, kind: str, *inputs: Value | None, **attributes: Any) -> Any:
        values = [None if input is None else input.value for input in inputs]
        if self.opset < _AXES_ARE_AN_INPUT_SINCE.get(kind, 0) and (axes := values.pop()) is not None:
            attributes["axes"] = axes.node().t("value").tolist()
        while values[-1] is None:
            values.pop()
        outputs = self._context.op(
            kind,
            *(self._omitted() if value is None else value for value in values),
            outputs=_OUTPUT_COUNTS.get(kind, 1),
            **{f"{name}_{_suffix(value)}": value for name, value in attributes.items()},
        )
        return tuple(map(_Traced, outputs)) if kind in _OUTPUT_COUNTS else _Traced(outputs)

    def constant(self, tensor: Tensor) -> Value:
        return _Traced(self._context.op("Constant", value_t=tensor))

    def _omitted(self) -> Any:
        return self._context.op("prim::Constant").setType(torch.OptionalType.ofTensor())


def _suffix(attribute: Any) -> str:
    return _ATTRIBUTE_SUFFIXES[type(attribute[0] if isinstance(attribute, list) else attribute)]
