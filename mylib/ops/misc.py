"""Stands for torchvision.ops.misc. Every name is torchvision's."""

from functools import partial

from mylib.ops._forwarded import from_torchvision

__getattr__ = partial(from_torchvision, __name__)
