"""Layers without parameters, made from the schemas in the dispatcher."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import ops
from .._torch import all_operator_names, schema_of, tree_leaves
from ._helper import LayerHelper
from ._variable import Variable


def public_operators() -> set[str]:
    qualified = (name.partition("::") for name in all_operator_names())
    return {name for namespace, _, name in qualified if namespace == "mylib" and name[0] != "_" and "." not in name}


@functools.cache
def generate_layer(operator_name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.mylib, operator_name)
    schema = schema_of(operator.default)
    # The Python function also takes lists of boxes, names its results and exports to ONNX.
    function = getattr(ops, operator_name, None)

    def layer(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
        variables = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Variable)]
        with LayerHelper(operator_name, variables, name=name) as helper:
            return helper.finish(helper.call(function or operator, *args, **kwargs))

    layer.__name__ = layer.__qualname__ = operator_name
    layer.__module__ = __package__
    layer.__doc__ = function.__doc__ if function else str(schema)
    layer.__signature__ = inspect.Signature([_parameter(a) for a in schema.arguments])  # type: ignore[attr-defined]
    return layer


def _parameter(argument: torch.Argument) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name, kind, default=default)
