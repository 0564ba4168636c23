"""Sets an attribute of a library's module, reversibly. Provided extensions use it, and the value can be any object."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from mylib.compat._log import warn_once
from mylib.compat.patching._redirect import Undo
from mylib.compat.patching._releases import install_of
from mylib.compat.patching._trust import Trust


def rebind(owner: ModuleType, name: str, replacement: Callable[..., Any]) -> Undo:
    """Call it before other modules import the name. After `undo`, their copies run the original too.

    The rule of trust holds if an installer's record vouches for the library. A clone of it has nothing to be held
    against, since no table has its code.
    """
    original, is_in_force = getattr(owner, name), True
    install = install_of(owner.__name__.partition(".")[0])
    trust = (
        Trust(original, owner, (), ()) if install and install.record and isinstance(original, FunctionType) else None
    )
    objection = trust.objection_to_the_code() if trust else None  # compiled code goes by the last that was found

    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal objection
        if trust and is_in_force and not torch.compiler.is_dynamo_compiling():
            objection = trust.objection_to_the_code()
            if objection:
                warn_once(f"mylib leaves {owner.__name__}.{name} to the original: {objection}")
        return (replacement if is_in_force and not objection else original)(*args, **kwargs)

    def undo() -> None:
        nonlocal is_in_force
        is_in_force = False
        if getattr(owner, name, None) is forward:
            setattr(owner, name, original)

    forward.__name__ = name
    setattr(owner, name, forward)
    return undo
