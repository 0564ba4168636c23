"""What the report says about the deformable attention of `accelerate(model)`, from the code of its classes."""

import inspect
import re
import sys
from types import FunctionType, ModuleType

from torch import nn

from mylib.compat.patching._redirect import is_redirected

_NAMED_AS_ATTENTION = re.compile("deform(able)?att(entio)?n", re.IGNORECASE)


def source_modules(model: nn.Module) -> list[ModuleType]:
    names = {kind.__module__ for module in model.modules() for kind in _classes(module)}
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


def unreached_attention(model: nn.Module) -> dict[str, str]:
    one_of_each = {type(module): module for module in model.modules()}.values()
    attention = [module for module in one_of_each if _NAMED_AS_ATTENTION.search(type(module).__name__)]
    if not attention and not any(map(_may_sample, one_of_each)):
        return {"the model": f"{type(model).__name__} has no deformable attention to switch"}
    return {
        type(module).__name__: "it samples in a way of its own"
        for module in attention
        if not any(is_redirected(function) for part in module.modules() for function in _functions(part))
    }


def _classes(module: nn.Module) -> list[type]:
    return [kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__]


def _functions(module: nn.Module) -> list[FunctionType]:
    """Its methods, the functions that it holds, and the global functions that those name."""
    members = [member for holder in (module, *_classes(module)) for member in vars(holder).values()]
    own = [member for member in members if isinstance(member, FunctionType)]
    plain = [function for function in map(inspect.unwrap, own) if isinstance(function, FunctionType)]
    named = [function.__globals__.get(name) for function in plain for name in function.__code__.co_names]
    return own + [function for function in named if isinstance(function, FunctionType)]


def _may_sample(module: nn.Module) -> bool:
    codes = [getattr(inspect.unwrap(function), "__code__", function.__code__) for function in _functions(module)]
    return any("grid_sample" in name or "deform" in name for code in codes for name in code.co_names)
