"""One module or package for each library that `accelerate` switches, named as that library is imported.

Nothing lists them. A client is loaded when its library is, and each patch is applied as soon as its module has been
imported. A client never imports its library at the top of the file.

    def _two_sets(sample, owner):
        yield {"boxes1": sample.boxes(5).requires_grad_(), "boxes2": sample.boxes(7), "scaled": False}

    @replaces("library.metrics", "overlap", _two_sets)
    def _overlap(original, boxes1, boxes2, scaled=False):
        require(not scaled, "for scaled=True")
        require_floats(boxes1, boxes2)
        return ops.box_iou(boxes1, boxes2)

The target is a function, or a method of any kind. It gets new code and stays the same object, so every name and
instance that holds it is reached. Its decorators are replaced with it: if one is `no_grad`, the replacement needs that
too. `replaces` can be stacked, and its docstring has the options.

The replacement gets `original`, then every argument by name, with the installed release's defaults filled in. It
must name each parameter that the release has, `self` included, or take `**rest`. One that some release lacks needs a
default, which says what that release does. `original()` runs the library's code on this call's arguments, and
`original(name=value)` changes some.

The original runs, and the report says why, when:
- the signature does not fit, or a probe disagrees;
- the model is being traced or exported, or a tensor is quantised or on a device that is not switched;
- the replacement raises `Declined`, as `require` does. Decline each option, dtype and subclass that is not covered
  (`overrides` and `is_named` help), and do so before writing into an argument;
- the replacement raises an ordinary error. So bad input gets the library's own error or result, and a test must look
  at `handle.calls` to know that mylib ran.

The probe yields the arguments of tiny calls, which both sides run before the first use. Results, writes into
arguments, and gradients for the tensors that require them must agree. Cover each step that a release might change.
Arguments that the release lacks are dropped, and a call that the replacement declines is passed over. Draw only from
`sample`, and build no layer with weights: that would move the user's random state. For `self`, a `SimpleNamespace` or
`object.__new__(owner)` often does. test/compat/test_probes.py runs every probe.

A change of another kind, such as a kernel in the dispatcher, is a `Change` from a function marked with `patches`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib.compat._functions import Unreachable
from mylib.compat._pair import Arguments, Declined
from mylib.compat._patches import Change, patches, replaces
from mylib.compat._probe import Sample

__all__ = [
    "Arguments",
    "Change",
    "Declined",
    "Original",
    "Sample",
    "Unreachable",
    "is_named",
    "overrides",
    "patches",
    "replaces",
    "require",
    "require_floats",
]

Original = Callable[..., Any]

LIBRARIES = [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]


def load(library: str) -> None:
    importlib.import_module(f"{__name__}.{library}")


def require(covered: object, otherwise: str) -> None:
    """Declines the call unless it is covered. The reason follows the function's name, as in "for scaled=True"."""
    if not covered:
        raise Declined(otherwise)


def require_floats(*tensors: Tensor) -> None:
    """Elsewhere mylib's dtypes and rounding differ from those of plain torch code."""
    dtype = tensors[0].dtype
    alike = all(tensor.dtype == dtype for tensor in tensors)
    require(alike and dtype in (torch.float32, torch.float64), "for tensors that are not all float32 or all float64")


def is_named(definition: object, name: str) -> bool:
    """Whether a class or function is the one defined under that full name."""
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', '')}" == name


def overrides(instance: object, library: str, *methods: str) -> bool:
    """Whether any of these methods, which a replacement would bypass, comes from outside the library."""
    found = [getattr(instance, method, None) for method in methods]
    return any(str(getattr(method, "__module__", "")).partition(".")[0] != library for method in found if method)
