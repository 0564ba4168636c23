"""DETR's matching and losses."""

from functools import partial
from typing import Any

import torch
import torchvision.ops as tv
from torch import Tensor

from benchmarks.case import Benchmark, Case, Target, with_grads
from mylib import ops

Batch = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def object_counts(images: int, most: int) -> Tensor:
    """Most images have few objects."""
    return (1 + most * torch.rand(images) ** 3).long().clamp(max=most)


def linear_assignment(problems: int, queries: int, most: int, scale: int = 1) -> Case:
    from scipy.optimize import linear_sum_assignment

    problems *= scale
    counts = object_counts(problems, most)
    distances = torch.cdist(torch.rand(problems, queries, 4), torch.rand(problems, most, 4))
    costs = distances + 0.3 * torch.rand(problems, queries, 1)

    def by_scipy() -> Tensor:
        matches = torch.full((problems, most), -1, device="cpu")
        for found, matrix, count in zip(matches.numpy(), costs.cpu().numpy(), counts.tolist(), strict=True):
            rows, columns = linear_sum_assignment(matrix[:, :count])
            found[columns] = rows
        return matches.to(costs.device)

    return Case(lambda ops: ops.linear_assignment(costs, counts), reference=by_scipy)


def decoder_outputs(images: int, layers: int = 7, queries: int = 300, most: int = 60) -> Batch:
    """The tensors that detr_matching_cost takes, for 80 classes."""
    logits, boxes = torch.randn(layers, images, queries, 80) - 4, 0.05 + 0.6 * torch.rand(layers, images, queries, 4)
    truth, labels = 0.05 + 0.6 * torch.rand(images, most, 4), torch.randint(80, (images, most))
    return logits, boxes, truth, labels, object_counts(images, most)


def corners(boxes: Tensor) -> Tensor:
    return tv.box_convert(boxes, "cxcywh", "xyxy")


def matching_cost(scale: int = 1) -> Case:
    batch = logits, boxes, truth, labels, counts = decoder_outputs(8 * scale)

    def by_image() -> Tensor:
        costs = logits.new_zeros(*logits.shape[:3], truth.shape[1])
        for image, count in enumerate(counts.tolist()):
            chosen, mine, theirs = logits[:, image, :, labels[image, :count]], boxes[:, image], truth[image, :count]
            present, absent = (tv.sigmoid_focal_loss(chosen, torch.full_like(chosen, target)) for target in (1, 0))
            giou = tv.generalized_box_iou(corners(mine).flatten(0, 1), corners(theirs)).view_as(chosen)
            costs[:, image, :, :count] = present - absent + torch.cdist(mine, theirs, 1) - giou
        return costs

    return Case(lambda ops: ops.detr_matching_cost(*batch), reference=by_image)


def losses(scale: int = 1) -> Case:
    batch = logits, boxes, truth, labels, counts = decoder_outputs(8 * scale)
    matches = ops.linear_assignment(ops.detr_matching_cost(*batch), counts)

    def of_layer(logits: Tensor, boxes: Tensor, matches: Tensor) -> Tensor:
        image, target = (matches >= 0).nonzero(as_tuple=True)
        query = matches[image, target]
        present = torch.zeros_like(logits).index_put_((image, query, labels[image, target]), logits.new_ones(()))
        mine, theirs = boxes[image, query], truth[image, target]
        giou = tv.generalized_box_iou_loss(corners(mine), corners(theirs), "sum", eps=0)
        return torch.stack([tv.sigmoid_focal_loss(logits, present, reduction="sum"), (mine - theirs).abs().sum(), giou])

    def all_layers(ops: Any) -> Tensor:
        if ops is tv:
            return torch.stack(list(map(of_layer, logits, boxes, matches)))
        return ops.detr_losses(logits, boxes, truth, labels, matches)

    return Case(with_grads(all_layers, logits, boxes))


BENCHMARKS = [
    Benchmark("linear_assignment/detr", partial(linear_assignment, 112, 300, 60), Target(4), against="scipy"),
    Benchmark("linear_assignment/crowd", partial(linear_assignment, 6, 900, 400), Target(4), against="scipy"),
    Benchmark("detr_matching_cost/rt-detr", matching_cost, Target(4), memory=True),
    Benchmark("detr_losses/train", losses, Target(4), memory=True),
]
