"""Any module as a layer."""

from typing import Any

from torch import nn

from .._torch import tree_leaves
from ._helper import LayerHelper
from ._variable import Variable


def apply(module: nn.Module, *inputs: Any, name: str | None = None) -> Any:
    """``module(*inputs)`` as one node, so that the module stays whole and follows ``train()`` and ``eval()``.

    Its parameters and buffers join the program as ``<name>.*``. A module that is applied again keeps its first name.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"apply: module must be an nn.Module, got {type(module).__name__}")
    variables = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Variable)]
    with LayerHelper("apply", variables, name=name) as helper:
        return helper.finish(helper.call_module(module, *inputs))
