"""One module or package for each library that `accelerate` switches, named as that library is imported.

Nothing lists them. A client is loaded when its library is, and each patch is applied as soon as its module has been
imported. A client never imports its library at the top of the file. It sets `OLDEST_RELEASE = "1.2"` there, or in its
`__init__.py`: an earlier release keeps its own code.

    def _two_sets(sample, owner):
        yield {"boxes1": sample.boxes(5).requires_grad_(), "boxes2": sample.boxes(7), "scaled": False}

    @replaces("library.metrics", "overlap", _two_sets)
    def _overlap(original, boxes1, boxes2, scaled=False):
        require(not scaled, "for scaled=True")
        dtype = float_dtype(boxes1, boxes2)
        return ops.box_iou(boxes1, boxes2).to(dtype)

**The target** is a function, or a method of any kind. It gets new code and stays the same object, so every name and
instance that holds it is reached. Its decorators are replaced with it: if one is `no_grad`, the replacement needs that
too. `replaces` can be stacked, and its docstring has the options.

**The replacement** gets `original`, then every argument by name, with the installed release's defaults filled in. It
must name each parameter that the release has, `self` included, or take `**rest`. One that some release lacks needs a
default, which says what that release does. `original()` runs the library's code on this call's arguments, and
`original(name=value)` changes some. Arguments may be tensors, NumPy arrays or anything else.

It declines by raising `Declined`, as `require` does, before it writes into an argument. Decline each option, dtype,
shape and type that is not covered. When an operator of mylib refuses an argument, that declines too. After any other
error the original runs, so that bad input gets the library's own error; if the original succeeds, the error was
mylib's fault, and the user sees it. A test must look at `handle.calls`, or pass `strict=True`, to know that mylib ran.

**Trust.** A replacement runs only while all the code that it bypasses is the library's own. That code is found from
the original's: the globals, imports and module attributes that it names, what it calls on `self` and on its other
arguments (`self.matcher(...)`, `self.coder.decode(...)`), and so on through every switched library. An edited file, a
replaced function, a user's subclass or callable, and a hook on a bypassed module all leave the call to the original.
Three things remain for the client:
- Another part of the same library counts as its own, and so does a part of torch. If `self.loss` might be any of
  several such classes, or a subclass in the library overrides a step, check which it is. `is_named` helps.
- Name in `keeps` what the replacement still calls as the original does, so that users may change it and stay switched.
- Name in `bypasses` what the original reaches only through a local variable, a container or `getattr`.

**The probe** yields the arguments of tiny calls, which both sides run before the first use. Results, writes into
arguments, and gradients for the tensors that require them must agree. Cover each step that a release might change.
Yield float32 tensors on the CPU. They are moved to the device of the user's call and run, then run again in that
call's dtypes and under its autocast. Tensors inside lists, dicts, dataclasses and a `SimpleNamespace` are converted;
put those inside any other object on `sample.device`. Arguments that the release lacks are dropped, and a call that the
replacement declines is passed over. Draw only from `sample`. For `self`, a `SimpleNamespace` or
`object.__new__(owner)` often does. test/compat/test_probes.py runs every probe, and
test_every_replacement.py beside it holds the replacement to the original's reads, dtypes and strides on it.

**The comparison,** in probes and under `check=True`, gives both sides the same state of torch's random generator. With
16-bit tensors or under autocast, mylib's result may agree either with the original as it was called, or with the
original in float32. Where several results are equally right, as among equal scores, pass `compared_as`. Where the
original is plainly wrong and mylib is not, pass a `Correction`, and list it in docs/accelerate.md.

A change of another kind, such as a kernel in the dispatcher, is a `Change` from a function marked with `patches`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib.compat._pair import Arguments, Correction, Declined
from mylib.compat._routing import ROUTER
from mylib.compat.checking import map_tensors, tensors_in
from mylib.compat.checking._probe import Sample
from mylib.compat.clients._dtypes import HALVES, float_dtype, is_autocast, widened, widened_on_cuda
from mylib.compat.patching._origins import LIBRARIES
from mylib.compat.patching._patches import Change, patches, replaces
from mylib.compat.patching._redirect import Unreachable
from mylib.compat.patching._releases import OLDEST

__all__ = [
    "HALVES",
    "Arguments",
    "Change",
    "Correction",
    "Declined",
    "Original",
    "Sample",
    "Unreachable",
    "float_dtype",
    "is_autocast",
    "is_named",
    "is_switched",
    "map_tensors",
    "patches",
    "replaces",
    "require",
    "require_floats",
    "require_numbers",
    "tensors_in",
    "widened",
    "widened_on_cuda",
]

Original = Callable[..., Any]

LIBRARIES += [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]


def load(library: str) -> None:
    client = importlib.import_module(f"{__name__}.{library}")
    OLDEST[library] = getattr(client, "OLDEST_RELEASE", "0")


def require(covered: object, otherwise: str) -> None:
    """Declines the call unless it is covered. The reason follows the function's name, as in "for scaled=True"."""
    if not covered:
        raise Declined(otherwise)


def require_floats(*tensors: Tensor) -> None:
    """It declines 16 bits too. For tensors that autocast may narrow, use `float_dtype`."""
    dtype = tensors[0].dtype
    alike = all(tensor.dtype == dtype for tensor in tensors)
    require(alike and dtype in (torch.float32, torch.float64), "for tensors that are not all float32 or all float64")


def require_numbers(*options: object) -> None:
    """For options that the original computes with, so that a tensor would broadcast, or get a gradient."""
    for option in options:
        plain = getattr(option, "ndim", 0) == 0 and not getattr(option, "requires_grad", False)
        require(plain, "for an option that has dimensions or needs a gradient")


def is_switched(device: torch.device) -> bool:
    """For tensors that a replacement meets on its way. Those among its arguments have been checked."""
    return device.type in ROUTER.devices


def is_named(definition: object, name: str) -> bool:
    """Whether a class or function is the one defined under that full name."""
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', '')}" == name
