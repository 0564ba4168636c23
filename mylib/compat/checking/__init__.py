"""Compares a replacement with its original: on a probe before the first use, and on every call under `check=True`."""

from mylib.compat.checking._values import map_tensors, mismatch, tensors_in

__all__ = ["map_tensors", "mismatch", "tensors_in"]
