"""Rewrites of a step's graphs that let Python run them faster than autograd runs the step itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ._tracing import aten

_POINTWISE = ("add", "div", "exp", "mul", "neg", "relu", "sigmoid", "sub", "tanh")
_ALLOCATING = (*_POINTWISE, "addmm", "bmm", "cat", "mm", "rsub", "sum")
_VIEWS = ("permute", "reshape", "select", "split_with_sizes", "t", "transpose", "unsafe_split", "unsqueeze")

# Calls through torch.ops cost more than small kernels do. These take the same arguments, and are cheaper.
_BINDINGS: dict[Any, Callable[..., Any]] = {getattr(aten, name): getattr(torch, name) for name in _ALLOCATING + _VIEWS}


class Product(NamedTuple):
    """A weight's gradient ``left @ right``, left for the loop to add into its total without a temporary."""

    left: Tensor
    right: Tensor


def tune(graph: fx.Graph, weight_gradients: int = 0) -> None:
    """Rewrites a graph without mutations, whose first ``weight_gradients`` results may become a ``Product``."""
    # as_strided would notice that a tensor is no longer a dense copy.
    layout_matters = any("as_strided" in str(node.target) for node in graph.nodes)
    for node in list(graph.nodes):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.clone.default and not node.kwargs and not layout_matters:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif node.target is aten.t.default and source.target is aten.t.default:
            node.replace_all_uses_with(source.args[0])
            graph.erase_node(node)
            if not source.users:
                graph.erase_node(source)

    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for node in results[:weight_gradients]:
        is_only_result = len(node.users) == 1 and results.count(node) == 1
        if node.target is aten.mm.default and is_only_result and node.meta["val"].element_size() >= 4:
            node.target = Product

    for node in reversed(graph.nodes):
        name = _operator_name(node)
        if name in _POINTWISE and _can_overwrite_first_argument(node):
            node.op, node.target = "call_method", f"{name}_"
        else:
            node.target = _BINDINGS.get(getattr(node.target, "overloadpacket", None), node.target)


def _operator_name(node: fx.Node) -> str | None:
    packet: Any = getattr(node.target, "overloadpacket", None)
    return packet.__name__ if packet in _BINDINGS else None


def _can_overwrite_first_argument(node: fx.Node) -> bool:
    source = node.args[0]
    if not isinstance(source, fx.Node) or _operator_name(source) not in _ALLOCATING or len(source.users) > 1:
        return False
    return same_layout(source, node)


def same_layout(first: fx.Node, second: fx.Node) -> bool:
    """Whether two nodes were traced with one dtype, shape and strides. Symbolic sizes are compared by name."""
    a, b = first.meta["val"], second.meta["val"]
    return (a.dtype, str(a.shape), str(a.stride())) == (b.dtype, str(b.shape), str(b.stride()))
