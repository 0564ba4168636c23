"""The names of torchvision.ops that need no kernel. They are torchvision's own, imported on first use."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

FUNCTIONS_AND_CLASSES = (
    *("box_area", "box_convert", "clip_boxes_to_image", "remove_small_boxes"),
    *("Conv2dNormActivation", "Conv3dNormActivation", "FrozenBatchNorm2d", "MLP", "Permute", "SqueezeExcitation"),
    *("DropBlock2d", "DropBlock3d", "drop_block2d", "drop_block3d", "StochasticDepth", "stochastic_depth"),
    "FeaturePyramidNetwork",
)
# Those that are files here too, so that they can be imported from, and those that are only attributes.
OWN_SUBMODULES = ("boxes", "feature_pyramid_network", "misc")
OTHER_SUBMODULES = ("ciou_loss", "deform_conv", "diou_loss", "drop_block", "focal_loss", "giou_loss", "poolers")
_ONLY_IN_SUBMODULES = ("ConvNormActivation", "ExtraFPNBlock", "LastLevelMaxPool", "LastLevelP6P7", "interpolate")


def from_torchvision(module: str, name: str) -> Any:
    """The attribute `name` of the torchvision module that mylib's `module` stands for."""
    upstream = module.replace("mylib", "torchvision", 1)
    if not name.startswith("__") and find_spec("torchvision"):
        return getattr(import_module(upstream), name)
    if name in (*FUNCTIONS_AND_CLASSES, *OTHER_SUBMODULES, *_ONLY_IN_SUBMODULES):
        raise ImportError(f"{module}.{name} is {upstream}.{name}, which needs torchvision: pip install torchvision")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def attribute_of_ops(name: str) -> Any:
    if name in OWN_SUBMODULES:
        return import_module(f"mylib.ops.{name}")
    if name in FUNCTIONS_AND_CLASSES or name in OTHER_SUBMODULES:
        return from_torchvision("mylib.ops", name)
    raise AttributeError(f"module 'mylib.ops' has no attribute {name!r}")
