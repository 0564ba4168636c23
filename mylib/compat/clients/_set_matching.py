"""What the losses of DETR's family share: from lists of objects to padded tensors, and from matches back to lists."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Sample, is_autocast, require, require_floats


def sent_to(device: torch.device, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers as a tensor. `torch.tensor` would wait for the device to take them."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


class Padding(NamedTuple):
    """Sets out rows that follow each other, image after image, as [B, T]: `rows[padding.sources]`."""

    sources: Tensor
    """In the padding it names other images' rows."""
    counts: Tensor

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device) -> "Padding":
        require(len(sizes), "for no images")
        starts, counts = sent_to(device, [[0, *itertools.accumulate(sizes[:-1])], list(sizes)])
        return cls((starts[:, None] + torch.arange(max(sizes), device=device)).clamp(max=sum(sizes) - 1), counts)

    def of_queries(self, queries: Tensor) -> Tensor:
        """Matches, from each object's query."""
        in_use = torch.arange(self.sources.shape[1], device=queries.device) < self.counts[:, None]
        return queries[self.sources].where(in_use, -1)


class Objects(NamedTuple):
    boxes: Tensor
    labels: Tensor
    counts: Tensor
    sizes: Sequence[int]

    @classmethod
    def padded(cls, boxes: Tensor, labels: Tensor, sizes: Sequence[int]) -> "Objects":
        require(boxes.shape == (sum(sizes), 4) and labels.shape == (sum(sizes),), "for objects of other shapes")
        require(not boxes.requires_grad, "for true boxes that need a gradient")
        index, counts = Padding.of(sizes, boxes.device)
        return cls(boxes[index], labels[index], counts, sizes)

    def matched_by(self, queries: int) -> int:
        """How many of them get a query in each layer."""
        return sum(min(size, queries) for size in self.sizes)


def require_float32_losses(*tensors: Tensor) -> None:
    """Or float64 ones. Without autocast, the losses of 16-bit tensors have 16 bits."""
    if not all(map(is_autocast, tensors)):
        require_floats(*tensors)


def require_plain_numbers(*options: object) -> None:
    require(all(isinstance(option, (int, float)) for option in options), "for an option that is not a number")


def separated(terms: Tensor) -> list[Tensor]:
    """Each element by itself. Unlike those of `unbind`, they may be changed in place, as the original terms may."""
    return [term.view(()) for term in torch.unsafe_split(terms.flatten(), 1)]


def index_pairs(costs: Tensor, counts: Tensor, sizes: Sequence[int], groups: int = 1) -> list[tuple[Tensor, Tensor]]:
    """For each image of [B, Q, T] costs, its matched queries in ascending order and their objects, on the CPU.

    Each of `groups` equal runs of queries is matched to all objects. What is left over after the last takes no part.
    """
    queries, most = costs.shape[1] // groups, costs.shape[2]
    require(queries, "for no queries")
    by_group = costs[:, : groups * queries].unflatten(1, (groups, queries))
    matches = ops.linear_assignment(by_group, counts[:, None]).cpu()
    firsts = queries * torch.arange(groups, device="cpu")[:, None]
    rows, places = (matches + firsts).where(matches >= 0, groups * queries).flatten(1).sort(1)
    lengths = [groups * min(size, queries) for size in sizes]
    return [(row[:n], column[:n]) for row, column, n in zip(rows, places % max(most, 1), lengths, strict=True)]


def sample_boxes(sample: Sample, *shape: int) -> Tensor:
    """For probes: (cx, cy, w, h) in an image of side 1. Most overlap."""
    return torch.cat([0.3 + 0.4 * sample.rand(*shape, 2), 0.1 + 0.5 * sample.rand(*shape, 2)], -1)
