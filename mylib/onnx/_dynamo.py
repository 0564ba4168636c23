"""Adds mylib's operators to torch's ONNX exporter when that is loaded, which takes too long to do at import."""

import importlib.abc
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from mylib.ops._definition import definition_of

# The exporter imports this just before it first lists the operators that it knows.
_BUILT_IN_FORMS = "torch.onnx._internal.exporter._torchlib.ops"


def register_with_exporter() -> None:
    if _BUILT_IN_FORMS in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())


def _register() -> None:
    try:
        from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

        from mylib.onnx._table import FIRST_OPSET, build_table, refusal

        _show_definitions()
        for operator, form in build_table().items():
            first = FIRST_OPSET.get(operator.name(), 18)
            onnx_impl(operator, no_compile=True, opset_introduced=first)(form)
            if first > 18:  # the exporter's own error would not say why it finds no form
                onnx_impl(operator, no_compile=True)(refusal(f"{operator.name()} needs opset_version={first} or later"))
    except Exception as error:  # the export of models that do not use mylib must go on
        warnings.warn(
            f"mylib could not register with this torch's ONNX exporter ({error!r}); "
            "pass custom_translation_table=mylib.onnx.translation_table()",
            stacklevel=2,
        )


def _show_definitions() -> None:
    """Extends the exporter's own table of decompositions. torch's global one would change fake tensors too."""
    from torch.onnx._internal.exporter import _decomp

    from mylib.onnx._table import by_definition

    usual_table = _decomp.create_onnx_friendly_decomposition_table

    def with_definitions(translated: Any) -> dict[Any, Any]:
        ours = {getattr(torch.ops.mylib, name).default: definition_of(name) for name in by_definition()}
        return usual_table(translated) | {op: function for op, function in ours.items() if op not in translated}

    _decomp.create_onnx_friendly_decomposition_table = with_definitions  # type: ignore[assignment]


class _AfterImport(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets the usual machinery load the exporter's module, and registers afterwards. Other imports pass by."""

    _loader: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _BUILT_IN_FORMS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        _register()
