"""Stands for torchvision.ops.feature_pyramid_network. Every name is torchvision's."""

from functools import partial

from mylib.ops._forwarded import from_torchvision

__getattr__ = partial(from_torchvision, __name__)
