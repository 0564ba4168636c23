"""torch's default exporter, which translates an exported program with onnxscript."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mylib import _torch
from mylib.onnx._nodes import Value, adding_to
from mylib.onnx._table import node_forms, torch_forms


def translation_table() -> dict[Any, Callable[..., Any]]:
    return {operator: _translating(form) for operator, form in node_forms().items()}


def register() -> None:
    for operator, form in translation_table().items():
        _torch.onnx_impl(operator, no_compile=True)(form)
    _torch.replace("onnx_decompositions", _with_torch_forms)


def _with_torch_forms(translated: Any) -> dict[Any, Any]:
    """Extends the exporter's own table of decompositions. torch's global one would change fake tensors too."""
    ours = {operator: form for operator, form in torch_forms().items() if operator not in translated}
    return _torch.onnx_decompositions(translated) | ours


def _translating(form: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(form)
    def translate(*args: Any, **kwargs: Any) -> Any:
        with adding_to(_RecordedGraph()):
            return form(*args, **kwargs)

    return translate


class _RecordedGraph:
    """The exporter records the calls to onnxscript's operators."""

    def __init__(self) -> None:
        import onnxscript

        self.opset: int = onnxscript.evaluator.default().opset.version  # type: ignore[attr-defined]
        self._operators: Any = onnxscript.opset18 if self.opset == 18 else onnxscript.opset19
        self._tensor = onnxscript.ir.tensor

    def node(self, kind: str, *inputs: Value | None, **attributes: Any) -> Any:
        return getattr(self._operators, kind)(*inputs, **attributes)

    def constant(self, tensor: Tensor) -> Value:
        return self._operators.Constant(value=self._tensor(tensor.numpy()))
