"""Runs code written for other libraries on mylib's operators."""

from mylib.compat._accelerate import Acceleration, accelerate, undo_all
from mylib.compat._log import Difference, DifferenceWarning

__all__ = ["Acceleration", "Difference", "DifferenceWarning", "accelerate", "undo_all"]
