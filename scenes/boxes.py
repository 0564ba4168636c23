"""Seeded operator inputs shaped like those of real detectors."""

import math
from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor


def random_boxes(count: int, height: float, width: float, side: tuple[float, float]) -> Tensor:
    """xyxy boxes inside an image, their side log-uniform in `side`, their aspect in [1/2, 2]."""
    size = torch.empty(count).uniform_(math.log(side[0]), math.log(side[1])).exp()
    aspect = torch.empty(count).uniform_(-0.35, 0.35).exp()
    half = torch.stack([size * aspect, size / aspect], 1) / 2
    extent = torch.tensor([width, height])
    centre = torch.rand(count, 2) * extent
    return torch.cat([(centre - half).clamp(min=0), torch.minimum(centre + half, extent)], 1)


def detections(
    count: int, objects: int, canvas: float, side: tuple[float, float], jitter: float = 0.08
) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes scattered around `objects` true boxes: (boxes, distinct scores, object of each box)."""
    truth = random_boxes(objects, canvas, canvas, side)
    owner = torch.randint(objects, (count,))
    size = (truth[:, 2:] - truth[:, :2]).repeat(1, 2)[owner]
    boxes = truth[owner] + size * jitter * torch.randn(count, 4).clamp(-2.5, 2.5)
    return boxes, (torch.randperm(count) + 1.0) / (count + 1), owner


def dense_head(count: int, classes: int) -> tuple[Tensor, Tensor]:
    """Boxes and [count, classes] scores: most are near 0, and an object's boxes score alike in its class."""
    boxes, rank, owner = detections(count, 400, 640, (12, 300))
    scores = torch.rand(count, classes) * 1e-5
    confidence = torch.linspace(0, 1, 400)[owner] ** 12
    scores[torch.arange(count), owner % classes] = confidence * (0.7 + 0.3 * rank)
    return boxes, scores


def rois(count: int, images: int, side: tuple[float, float]) -> Tensor:
    """[count, 5] regions of 800 x 1216 images, grouped by image."""
    index = torch.arange(count) * images // count
    return torch.cat([index[:, None].float(), random_boxes(count, 800, 1216, side)], 1)


def anchor_points(side: int) -> tuple[Tensor, Tensor]:
    """The (x, y) centres of a square image's cells at strides 8, 16 and 32, row by row, and the stride of each."""
    levels = []
    for stride in (8, 16, 32):
        steps = (torch.arange(side // stride) + 0.5) * stride
        x, y = torch.meshgrid(steps, steps, indexing="xy")
        levels.append(torch.stack([x, y, torch.full_like(x, stride)], 2).flatten(0, 1))
    cells = torch.cat(levels)
    return cells[:, :2].contiguous(), cells[:, 2]


def anchor_boxes(side: int) -> Tensor:
    """RetinaNet's anchors: three sizes in three shapes around each of `anchor_points`."""
    points, strides = anchor_points(side)
    shapes = torch.tensor(
        [[2 ** (1 + size / 3 + s * shape / 2) for s in (1, -1)] for size in range(3) for shape in (-1, 0, 1)]
    )
    halves = strides[:, None, None] * shapes
    return torch.cat([points[:, None] - halves, points[:, None] + halves], 2).flatten(0, 1)


def training_batch(objects: Sequence[int], side: int, classes: int, rotated: bool = False) -> tuple[Tensor, ...]:
    """The tensors that task_aligned_assign takes, for images with so many objects each."""
    points, strides = anchor_points(side)
    reach = 3 * strides[:, None] * (0.4 * torch.randn(len(objects), len(points), 4)).exp()
    boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2)
    truth = torch.stack([random_boxes(max(objects), side, side, (8, side / 2)) for _ in objects])
    valid = torch.arange(max(objects)) < torch.tensor(objects)[:, None]
    if rotated:
        boxes, truth = (
            torch.cat([torchvision.ops.box_convert(b, "xyxy", "cxcywh"), -90 * torch.rand_like(b[..., :1])], 2)
            for b in (boxes, truth)
        )
    scores, labels = torch.rand(len(objects), len(points), classes), torch.randint(classes, valid.shape)
    return scores, boxes, points, truth * valid[..., None], labels, valid
