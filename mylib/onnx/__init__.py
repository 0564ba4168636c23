"""ONNX export. Once mylib is imported, `torch.onnx.export` turns its operators into standard nodes by itself."""

from collections.abc import Callable
from typing import Any

from mylib.onnx._dynamo import register_with_exporter

__all__ = ["translation_table"]


def translation_table() -> dict[Any, Callable[..., Any]]:
    """The ONNX form of each operator, for `torch.onnx.export(..., custom_translation_table=...)`. Needs onnxscript."""
    from mylib.onnx._table import build_table

    return build_table()


register_with_exporter()
