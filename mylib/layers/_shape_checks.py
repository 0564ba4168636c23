"""Checks that are nodes of a program's modules. Each returns its tensor, so no pass drops it as unused."""

from typing import Any

import torch
from torch import Tensor, fx

from .._torch import guard_or_false


def of_rank(tensor: Tensor, name: str, rank: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a plain test)
        if not isinstance(tensor, Tensor):  # such as a list of boxes
            return _recorded(of_rank, tensor, name, rank)
    if tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, as it was declared, got shape {list(tensor.shape)}")
    return tensor


def shaped_like(label: Tensor, input: Tensor, layer: str) -> Tensor:
    if torch.jit.is_scripting():
        differs = label.shape != input.shape
    else:
        if not isinstance(label, Tensor) or not isinstance(input, Tensor):
            return _recorded(shaped_like, label, input, layer)
        differs = _shapes_differ(label, input)
    if differs:
        raise ValueError(f"{layer}: label must have the input's shape {list(input.shape)}, got {list(label.shape)}")
    return label


def _shapes_differ(first: Tensor, second: Tensor) -> bool:
    """Sizes that only the data can tell are left to torch, which then takes them to be equal."""
    if first.dim() != second.dim():
        return True
    pairs = zip(first.shape, second.shape, strict=True)
    return not torch.jit.is_tracing() and any(guard_or_false(ours != theirs) for ours, theirs in pairs)


def _recorded(check: Any, *args: Any) -> Any:
    """Under torch.fx, which also traces a module when it is unpickled, the check stays one node."""
    proxy = next((arg for arg in args if isinstance(arg, fx.Proxy)), None)
    return args[0] if proxy is None else proxy.tracer.create_proxy("call_function", check, args, {})
