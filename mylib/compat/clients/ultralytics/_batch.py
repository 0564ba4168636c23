"""Converts ultralytics' training batch to the tensors that mylib's losses take, without a copy from the host."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mylib.compat.clients import require


def anchor_grid(maps: Sequence[Tensor], strides: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of all levels' cells, [A, 2] in cells, and their [A, 1] strides. Both have the maps' dtype."""
    sizes = [level.shape[2:] for level in maps]
    centres = torch.arange(max(map(max, sizes)), device=maps[0].device).to(maps[0].dtype) + 0.5
    grids = [torch.stack([centres[:w].expand(h, w), centres[:h, None].expand(h, w)], 2).view(-1, 2) for h, w in sizes]
    of_cells = [strides[level].expand(len(grid), 1) for level, grid in enumerate(grids)]
    return torch.cat(grids), torch.cat(of_cells).to(centres.dtype)


def objects_by_image(batch_idx: Tensor, images: int) -> tuple[Tensor, Tensor]:
    """The batch's objects in the order of their images, and where each image starts in that order, as [images + 1]."""
    owners, order = batch_idx.flatten().long().sort(stable=True)
    return order, torch.searchsorted(owners, torch.arange(images + 1, device=owners.device))


def padded_objects(batch: dict[str, Any], images: int, columns: int) -> Tensor:
    """[images, most objects, 1 + columns]: a class and a box, and zeros as padding. Its size is the one read."""
    classes, boxes = batch["cls"].view(-1, 1), batch["bboxes"]
    require(boxes.shape == (len(classes), columns), f"for true boxes that are not [N, {columns}]")
    require(batch["batch_idx"].numel() == len(classes), "for a batch_idx of another length than cls")
    order, starts = objects_by_image(batch["batch_idx"], images)
    edges = starts.tolist()
    require(edges[0] == 0 and edges[-1] == len(classes), "for an object of no image in the batch")
    most = max((end - start for start, end in pairwise(edges)), default=0)
    places = starts[:-1, None] + torch.arange(most, device=starts.device)
    rows = torch.cat([classes, boxes], 1)[order[places.clamp(max=len(classes) - 1)]]
    return rows.where((places < starts[1:, None])[..., None], 0).to(torch.get_default_dtype())
