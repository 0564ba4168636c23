"""The classification loss."""

import torch
from torch.nn import functional as F

from ._helper import LayerHelper, declared_shape
from ._variable import Variable


def cross_entropy(
    input: Variable, label: Variable, *, dim: int | None = None, ignore_index: int = -100, name: str | None = None
) -> Variable:
    """The cross entropy of each sample: the result has the input's shape without the class dimension.

    Args:
        input: logits. Given the result of a layer with ``act="softmax"``, the logits behind it are used.
        label: int64 class indices in the result's shape, or class probabilities in the input's shape.
        dim: the class dimension. By default it is the last if ``input`` is the result of ``fc``, and otherwise 1.
        ignore_index: the class index whose samples cost 0.
        name: names the result.
    """
    with LayerHelper("cross_entropy", [input, label], name=name) as helper:
        shape = declared_shape(input)
        dim = (input.node.meta.get("feature_dim") or 1) if dim is None else dim
        if len(shape) < 2 or not -len(shape) <= dim < len(shape):
            raise ValueError(f"input must have a batch dimension and the class dimension {dim}, got shape {shape}")
        is_soft = label.dtype.is_floating_point
        expected = shape if is_soft else [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
        if declared_shape(label) != expected or not (is_soft or label.dtype == torch.int64):
            raise ValueError(
                f"label must be int64 class indices, one for each sample, or probabilities of shape {shape}"
            )
        logits = input.node.meta.get("logits", input).movedim(dim, 1)
        logits.node.meta["stands_in_for"] = input.node  # so that no_grad on a softmax stops this path too
        target = label.movedim(dim, 1) if is_soft else label
        return helper.finish(F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none"))
