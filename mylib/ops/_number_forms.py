"""Lets every operator's options be numpy numbers or tensors under torch's tracers, as they can be in eager mode.

The dispatcher turns such a number into a plain one. torch.jit.trace would then store it, even if it is the size of an
input, and torch.compile, which has no values, would fail. So each public function is wrapped: `_jit_trace` keeps the
numbers as values of the trace, and `_dynamo` compiles for them as constants. The wrapper also raises the
errors of `_argument_errors`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

from mylib.ops._argument_errors import PLAIN_TYPES, refuse_gradient, wrong_type
from mylib.ops._dynamo import as_constant
from mylib.ops._jit_trace import KeepingNumbers

Function = Callable[..., Any]


def accept_number_forms(namespace: dict[str, Any]) -> None:
    """Wraps the public functions in `namespace`, in their own modules too, where pickle looks."""
    for name in namespace["__all__"]:
        if inspect.isfunction(namespace[name]):
            function = namespace[name] = _wrapped(namespace[name])
            setattr(sys.modules[function.__module__], name, function)


def _wrapped(function: Function) -> Function:
    parameters = inspect.signature(function, eval_str=True).parameters
    names = tuple(parameters)
    options = tuple(name for name in names if "Tensor" not in str(parameters[name].annotation))
    # `decode_rle`'s list of masks is data, not a number: searching it for tensors would cost more than decoding.
    numbers = [name for name in options if "Mapping" not in str(parameters[name].annotation)]
    owner, placed_options = function.__name__, tuple((names.index(name), name) for name in numbers)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for position, name in placed_options:
            value = args[position] if position < len(args) else kwargs.get(name)
            if type(value) not in PLAIN_TYPES:  # spares the usual option a call
                refuse_gradient(owner, name, value)
        if is_dynamo_compiling():
            unknown: list[Any] = []
            plain = [_plain(arg, i < len(names) and names[i] in options, unknown) for i, arg in enumerate(args)]
            keywords = {name: _plain(arg, name in options, unknown) for name, arg in kwargs.items()}
            if unknown:  # the graph computes them, so it ends here
                return torch.compiler.disable(function)(*args, **kwargs)
            return function(*plain, **keywords)
        try:
            if is_tracing():
                with KeepingNumbers():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        except Exception as error:
            if message := wrong_type(owner, parameters, dict(zip(names, args, strict=False)) | kwargs, error):
                raise TypeError(message) from None
            raise

    # torch.compile keeps only a few graphs for each code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    functools.update_wrapper(wrapper, function)
    wrapper.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    return wrapper


def _plain(value: Any, is_option: bool, unknown: list[Any]) -> Any:
    """`value` with Python's numbers for numpy's and, in an option, for tensors. Those with no value join `unknown`."""
    if isinstance(value, (tuple, list)):  # torch 2.9 cannot compile `tuple | list`
        items = [_plain(item, is_option, unknown) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if is_option if isinstance(value, Tensor) else _is_numpy(value):
        constant = as_constant(value)
        if constant is None:
            unknown.append(value)
        return constant
    return value


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy"
