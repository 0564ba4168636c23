"""ONNX export. Once mylib is imported, `torch.onnx.export` turns its operators into standard nodes by itself."""

import warnings
from collections.abc import Callable
from typing import Any

from mylib import _torch
from mylib._imports import when_imported
from mylib.onnx import _dynamo, _tracing

__all__ = ["translation_table"]


def translation_table() -> dict[Any, Callable[..., Any]]:
    """The operators' ONNX nodes, for `torch.onnx.export(..., custom_translation_table=...)`. Needs onnxscript."""
    return _dynamo.translation_table()


def _attempt(register: Callable[[], None], advice: str) -> None:
    try:
        register()
    except Exception as error:  # the export of models that do not use mylib must go on
        warnings.warn(f"mylib could not register with this torch's ONNX exporter ({error!r}); {advice}", stacklevel=2)


# The exporters take too long to load with mylib.
when_imported(
    _torch.ONNX_BUILT_IN_FORMS,
    lambda _: _attempt(_dynamo.register, "pass custom_translation_table=mylib.onnx.translation_table()"),
)
when_imported("torch.onnx", lambda _: _attempt(_tracing.register, "export with dynamo=True"))
