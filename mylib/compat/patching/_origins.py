"""Whose code an object is: a switched library's, that of a package which they build on, or the user's."""

import functools
import sys
from collections.abc import Collection
from types import FunctionType, MethodType
from typing import Any

from mylib.compat.patching._redirect import is_redirected

LIBRARIES: list[str] = []
"""The libraries that have a client. Their code is followed, and held against their files."""

_STANDARD = sys.stdlib_module_names - {"__main__", "unittest"}  # a mock is the user's
# Their code is not followed. It only must not have been replaced by the user's.
_FOUNDATIONS = _STANDARD | {"torch", "numpy", "scipy", "cv2", "PIL", "pycocotools", "shapely", "mmcv", "mmengine"}


def package_of(value: Any) -> str:
    """A wrapper may take the name of what it wraps, so a function is known by its globals."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")
    elif isinstance(value, (functools.partial, MethodType)):
        return package_of(value.func if isinstance(value, functools.partial) else value.__func__)
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]


def is_a_stranger(package: str, expected: Collection[str] = ()) -> bool:
    is_compiled = package.startswith("_cython")  # the type of a compiled function does not say whose it is
    return not (is_compiled or package in LIBRARIES or package in _FOUNDATIONS or package in expected)


def is_the_users(value: Any) -> bool:
    return any(is_a_stranger(package_of(layer)) for layer in layers_of(value))


def layers_of(value: Any) -> list[Any]:
    """Its decorators' wrappers from the outside in, and last the function itself. The switch is not among them."""
    layers: list[Any] = []
    while value is not None and not any(value is layer for layer in layers):
        if not is_redirected(value):
            layers.append(value)
        value = None if isinstance(value, type) else getattr(value, "__dict__", {}).get("__wrapped__")
    return layers
