"""Errors that all of `mylib.ops` shares: for an array in place of a tensor, and an option that requires a gradient."""

from collections.abc import Mapping
from inspect import Parameter
from types import UnionType
from typing import Any, Union, get_args, get_origin

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

# Options of these types need no check, and `isinstance(value, Tensor)` is slow to say so.
PLAIN_TYPES = (float, type(None), int, str, bool)


def refuse_gradient(owner: str, name: str, value: Any) -> None:
    """The dispatcher would read such an option as a number, and it would never learn."""
    if isinstance(value, (tuple, list)):
        for item in value:
            if type(item) not in PLAIN_TYPES:
                refuse_gradient(owner, name, item)
    elif isinstance(value, Tensor) and _is_differentiated(value):
        raise ValueError(
            f"{owner}: {name} must be a number, got a tensor that requires a gradient, which {name} cannot get; "
            "pass it detached"
        )


def fixed_float(module: torch.nn.Module, name: str, value: float) -> float:
    """An option that a module stores. It may be built without gradients, and trained later."""
    with torch.enable_grad():
        refuse_gradient(type(module).__name__, name, value)
    return float(value)


def wrong_type(owner: str, parameters: Mapping[str, Parameter], given: dict[str, Any], error: Exception) -> str | None:
    """After a call has failed with `error`: a short message, if the cause is something other than a tensor."""
    if isinstance(error, TypeError) and str(error).startswith(f"{owner}:"):  # the function has said so itself
        return None
    for name, value in given.items():
        kinds = _alternatives(parameters[name].annotation) if name in parameters else set()
        if kinds and kinds <= {Tensor, list[Tensor], type(None)}:
            if got := _misfit(value, kinds):
                wanted = [
                    text for kind, text in ((Tensor, "a tensor"), (list[Tensor], "a list of tensors")) if kind in kinds
                ]
                advice = "; convert it with torch.from_numpy" if "ndarray" in got else ""
                return f"{owner}: {name} must be {' or '.join(wanted)}, got {got}{advice}"
        elif _name_of(value) == "numpy.ndarray" and f"argument '{name}'" in str(error):
            return f"{owner}: {name} cannot be a numpy.ndarray of shape {list(value.shape)} and dtype {value.dtype}"
    return None


def _is_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return not is_dynamo_compiling() and unpack_dual(tensor).tangent is not None


def _alternatives(annotation: Any) -> set[Any]:
    return set(get_args(annotation)) if get_origin(annotation) in (Union, UnionType) else {annotation}


def _misfit(value: Any, kinds: set[Any]) -> str | None:
    """What `value` is, unless it is one of `kinds`."""
    if isinstance(value, (tuple, list)) and list[Tensor] in kinds:
        return next((f"an entry of {got}" for item in value if (got := _misfit(item, {Tensor}))), None)
    fits = isinstance(value, (Tensor, torch.fx.Proxy)) or type(value) in kinds
    return None if fits else _name_of(value)


def _name_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
