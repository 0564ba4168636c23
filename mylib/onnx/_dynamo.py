"""Adds mylib's operators to torch's ONNX exporter when that is loaded, which takes too long to do at import."""

import warnings
from typing import Any

import torch

from mylib import _torch
from mylib._imports import when_imported
from mylib.ops._definition import definition_of


def register_with_exporter() -> None:
    when_imported(_torch.ONNX_BUILT_IN_FORMS, lambda _: _register())


def _register() -> None:
    try:
        from mylib._torch import onnx_impl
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
    from mylib.onnx._table import by_definition

    def with_definitions(translated: Any) -> dict[Any, Any]:
        ours = {getattr(torch.ops.mylib, name).default: definition_of(name) for name in by_definition()}
        return _torch.onnx_decompositions(translated) | {
            op: function for op, function in ours.items() if op not in translated
        }

    _torch.replace("onnx_decompositions", with_definitions)
