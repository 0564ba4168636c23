"""A small detector with masks, in the manner of YOLO: its network, its loss and its post-processing."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from examples.detector.scenes import CLASSES, SIDE, Batch
from mylib import ops

STRIDE, MASK_STRIDE = 8, 2  # pixels between anchors, and between the prototypes' pixels
PROTOTYPES = 8
MOST_DETECTIONS = 10


class Predictions(NamedTuple):
    logits: Tensor  # [B, A, classes]
    boxes: Tensor  # [B, A, 4]
    coefficients: Tensor  # [B, A, PROTOTYPES]
    prototypes: Tensor  # [B, PROTOTYPES, h, w]


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    points: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = block(3, 8, 2)
        self.body = nn.Sequential(block(8, 24, 2), block(24, 32, 2), block(32, 32))
        self.head = nn.Conv2d(32, len(CLASSES) + 4 + PROTOTYPES, 1)
        self.to_prototypes = nn.Conv2d(8, PROTOTYPES, 1)
        centres = (torch.arange(SIDE // STRIDE) + 0.5) * STRIDE
        self.register_buffer("points", torch.cartesian_prod(centres, centres).flip(1))

    def forward(self, images: Tensor) -> Predictions:
        fine = self.stem(images)
        logits, reach, coefficients = self.head(self.body(fine)).flatten(2).mT.split([len(CLASSES), 4, PROTOTYPES], 2)
        reach = STRIDE * (1 + reach.float())  # how far each side of the box is from the anchor
        boxes = torch.cat([self.points - reach[..., :2], self.points + reach[..., 2:]], 2)
        return Predictions(logits - 3, boxes, coefficients, self.to_prototypes(fine))  # objects start out rare


def loss_of(predicted: Predictions, points: Tensor, batch: Batch) -> Tensor:
    """No step reads a value, so all of it compiles into one graph, and none waits for a GPU."""
    logits, boxes, coefficients, prototypes = predicted
    matches, weights = ops.task_aligned_assign(
        logits.sigmoid(), boxes, points, batch.boxes, batch.labels, batch.valid, topk=5, alpha=0.5
    )
    classes = ops.anchor_class_loss(logits, batch.labels, matches, weights)
    places = ops.anchor_box_loss(boxes, batch.boxes, matches, weights)

    small_masks = nn.functional.avg_pool2d(batch.masks.float(), MASK_STRIDE).flatten(0, 1)
    instances = torch.arange(len(small_masks), device=points.device).view_as(batch.labels)
    outlines = ops.anchor_mask_loss(
        prototypes, coefficients, batch.boxes / MASK_STRIDE, matches, small_masks, instances
    )
    return (classes + 3 * places + outlines).sum() / weights.sum().clamp(min=1)


class Predictor(nn.Module):
    """From one image to MOST_DETECTIONS boxes, scores, labels and masks. Rows that are left over have the label -1."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits, boxes, coefficients, prototypes = self.detector(image[None])
        found = ops.multiclass_nms(boxes, logits.sigmoid(), 0.5, 0.05, MOST_DETECTIONS)
        chosen = coefficients[0, found.indices[0].clamp(min=0)]
        masks = ops.assemble_masks(prototypes[0], chosen, found.boxes[0], (SIDE, SIDE))
        return found.boxes[0], found.scores[0], found.labels[0], masks
