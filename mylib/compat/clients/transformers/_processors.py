"""What the patches of image processors share."""

from types import SimpleNamespace
from typing import Any

from torch.nn.functional import interpolate

from mylib.compat.clients import Sample

# The share of a mask's or label map's pixels that rounding may change.
FLIPS = 1e-4
# For the maps of `query_outputs`: an enlargement and a reduction.
PROBED_SIZES = [(21, 30), (7, 9)]


def processors(family: str) -> str:
    """The modules of a family's image and video processors, whatever their backend."""
    return f"transformers.models.{family}.*_processing_*"


def bare(owner: type) -> Any:
    """A processor for a probe. Some constructors download files."""
    processor: Any = object.__new__(owner)
    processor.size = {"shortest_edge": 12, "longest_edge": None}
    return processor


def query_outputs(sample: Sample) -> SimpleNamespace:
    """Two images with six queries each, over three classes and "no object"."""
    masks = interpolate(6 * sample.randn(2, 6, 3, 4) - 3, (10, 12), mode="bilinear")
    classes = 3 * sample.randn(2, 6, 4)
    return SimpleNamespace(class_queries_logits=classes, masks_queries_logits=masks)
