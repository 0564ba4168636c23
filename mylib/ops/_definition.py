"""An operator's definition: a few lines of plain torch that say what it computes. Kernels only make it fast.

A definition runs on devices that have no kernel, gives the derivatives that no kernel gives (csrc/autograd/rules.h),
is what the ONNX exporters see, and is the reference in the tests. So it never branches on values or writes in place,
and it leaves sizes symbolic. It gets every argument of the schema, checked, by position.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mylib._torch import schema_of
from mylib.ops._batching import map_by_loop, register_vmap

Function = Callable[..., Any]
_Defined = TypeVar("_Defined", bound=Function)

_OPERATORS = torch.library.Library("mylib", "IMPL")
# As operators, the definitions can be called from the autograd rules in C++.
_FOR_AUTOGRAD = torch.library.Library("mylib_definitions", "DEF")
_definitions: dict[str, Function] = {}


def definition(name: str, *, vmap: Function | None = map_by_loop) -> Callable[[_Defined], _Defined]:
    """Makes the decorated function the definition of `mylib::name`.

    `vmap(operator, info, in_dims, *arguments)` becomes its `torch.vmap` rule, and gets every argument too. It is None
    where the shape of the result depends on values.
    """

    def register(function: _Defined) -> _Defined:
        operator = getattr(torch.ops.mylib, name).default
        defined = _definitions[name] = partial(_with_every_argument, function, operator)
        _FOR_AUTOGRAD.define(str(schema_of(operator)).removeprefix("mylib::"))
        _FOR_AUTOGRAD.impl(name, defined, "CompositeImplicitAutograd")
        _serve_other_devices(name, partial(_checked, defined, operator), vmap)
        return function

    return register


def through_the_cpu(name: str, *, vmap: Function | None = map_by_loop) -> None:
    """For an operator that cannot be tensor code: tensors on other devices go to its CPU kernel, and results return."""
    _serve_other_devices(name, partial(_on_the_cpu, getattr(torch.ops.mylib, name).default), vmap)


def definition_of(name: str) -> Function:
    """The definition, called as the operator is: by position or keyword, and with its defaults."""
    return _definitions[name]


def defined_operators() -> list[str]:
    return list(_definitions)


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    """What kernels compute in: float64 if a tensor is, and otherwise float32."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def _serve_other_devices(name: str, kernel: Function, vmap: Function | None) -> None:
    _OPERATORS.impl(name, kernel, "CompositeExplicitAutograd")  # a device's own kernel comes first
    if vmap is not None:
        register_vmap(name, partial(_map, vmap))


def _all_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The dispatcher leaves out the trailing arguments that have their default value."""
    rest = schema_of(operator).arguments[len(args) :]
    return (*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest))


def _with_every_argument(function: Function, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*_all_arguments(operator, args, kwargs))


def _map(rule: Function, operator: Any, info: Any, in_dims: tuple[Any, ...], *args: Any) -> Any:
    args = _all_arguments(operator, args, {})
    return rule(operator, info, (*in_dims, *[None] * (len(args) - len(in_dims))), *args)


def _moved(values: Any, device: torch.device | str) -> Any:
    if isinstance(values, (tuple, list)):
        return type(values)(_moved(value, device) for value in values)
    return values.to(device) if isinstance(values, Tensor) else values


def _checked(defined: Function, operator: Any, *args: Any) -> Any:
    operator(*_moved(args, "meta"))
    return defined(*args)


def _on_the_cpu(operator: Any, *args: Any) -> Any:
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    return _moved(operator(*_moved(args, "cpu")), device)
