"""Decides whether an exception from a replacement means that it declines the call, or that mylib has a fault."""

import re
from types import ModuleType

import torch

from mylib import ops
from mylib.compat._log import warn_once
from mylib.compat._pair import Declined, reason_of

_ABOUT_ARGUMENTS = (RuntimeError, ValueError, TypeError, LookupError)
_NAMES_AN_OPERATOR = re.compile(r'"?(?:mylib::)?(\w+)(?::|\(\)|" not implemented)')


def is_refusal(error: Exception) -> bool:
    """mylib's operators put their name first when they refuse an argument."""
    named = isinstance(error, _ABOUT_ARGUMENTS) and _NAMES_AN_OPERATOR.match(str(error))
    if not named:
        return isinstance(error, Declined)
    return named[1] in ops.__all__ or any(hasattr(torch.ops.mylib, name) for name in (named[1], f"_{named[1]}"))


def show_fault(function: str, error: Exception) -> None:
    """An argument that mylib did not foresee gets a warning, and the original's result. Any other error is raised."""
    lacks_a_member = isinstance(error, AttributeError) and error.name and not isinstance(error.obj, ModuleType)
    if not (lacks_a_member or isinstance(error, _ABOUT_ARGUMENTS)):
        raise error
    shown = re.sub(r"\d+", "N", reason_of(error))  # so that each new shape is not a new warning
    warn_once(f"mylib failed in place of {function}, so the original ran. Please report this: {shown}", RuntimeWarning)
