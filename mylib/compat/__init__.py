"""Runs code written for other libraries on mylib's operators."""

from mylib.compat._accelerate import Acceleration, accelerate, undo_all
from mylib.compat._log import Difference, DifferenceWarning, OutOfReachWarning
from mylib.compat._pair import NotSwitchedError
from mylib.compat.extensions import Provision, provide

__all__ = [
    "Acceleration",
    "Difference",
    "DifferenceWarning",
    "NotSwitchedError",
    "OutOfReachWarning",
    "Provision",
    "accelerate",
    "provide",
    "undo_all",
]
