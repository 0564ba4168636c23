"""The cost at which Mask2Former and its relatives match queries to true masks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mylib.compat.clients import Arguments, Original, Sample, float_dtype, is_autocast, replaces, require, widened

_LINEAR_FROM = 40  # where softplus equals its argument in float64 too


def _sampled_masks(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"inputs": (4 * sample.randn(3, 7)).requires_grad_(), "labels": sample.rand(2, 7)}


@replaces("transformers.models.*.modeling_*", "pair_wise_sigmoid_cross_entropy_loss", _sampled_masks)
@replaces("transformers.loss.loss_*", "pair_wise_sigmoid_cross_entropy_loss", _sampled_masks)
def _cross_entropy(original: Original, inputs: Tensor, labels: Tensor) -> Tensor:
    """That of a logit x against a label t is softplus(x) - x t, so all pairs take one product."""
    dtype, device = float_dtype(inputs, labels), inputs.device.type
    require(inputs.dim() == labels.dim() == 2, "for masks that are not [N, points]")
    dtype = torch.get_autocast_dtype(device) if is_autocast(inputs) else dtype
    logits, targets = widened(inputs), widened(labels)
    with torch.autocast(device, enabled=False):  # in 16 bits the difference would lose all its digits
        sums = softplus(logits, threshold=_LINEAR_FROM).sum(1, keepdim=True) - logits @ targets.T
    return (sums / inputs.shape[1]).to(dtype)
