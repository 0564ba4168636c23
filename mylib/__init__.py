"""Fast vision operators for PyTorch."""

from mylib import ops
from mylib._library import instruction_set

__version__ = "0.1.0"

__all__ = ["instruction_set", "ops"]
