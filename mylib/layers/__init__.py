"""Declare a network line by line, and get modules and a backward graph from it before any data exists.

Every public operator of mylib is a layer here too, generated from its schema.
"""

from collections.abc import Callable
from typing import Any

from . import _generated
from ._backward import BackwardGraph
from ._helper import LayerHelper, ParamAttr
from ._program import Program
from ._variable import Variable
from .apply import apply
from .conv2d import conv2d
from .cross_entropy import cross_entropy
from .data import data
from .deform_conv2d import deform_conv2d
from .fc import fc
from .mean import mean
from .recurrent import Recurrent, recurrent
from .square_error_cost import square_error_cost

__all__ = [
    "BackwardGraph",
    "LayerHelper",
    "ParamAttr",
    "Program",
    "Recurrent",
    "Variable",
    "apply",
    "conv2d",
    "cross_entropy",
    "data",
    "deform_conv2d",
    "fc",
    "mean",
    "recurrent",
    "square_error_cost",
]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_") or name not in _generated.public_operators():
        raise AttributeError(f"module {__name__!r} has no layer {name!r}, and mylib has no operator of that name")
    return _generated.generate_layer(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_generated.public_operators()})
