"""Makes a YOLO with random weights answer as a trained one would, so that its post-processing has real work."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from scenes.boxes import random_boxes

_STRIDES_PER_OBJECT = (1.0, 14.0)  # the sizes that a level answers for
_NETWORKS_SHARE = 1e-3  # of its own output, which keeps the whole backward pass at work


class Scene:
    """The objects that every image of a batch shows, in shares of the image's sides."""

    def __init__(self, objects: int, classes: int, sides: tuple[float, float], rotated: bool) -> None:
        corners = random_boxes(objects, 1, 1, sides)
        self.centres, self.sides = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
        self.angles = torch.rand(objects) * (math.pi / 2 if rotated else 0)
        self.labels, self.confidence = torch.randint(classes, (objects,)), torch.empty(objects).uniform_(-1, 3)
        self.rotated = rotated

    def batch(self, images: int, side: int) -> dict[str, Any]:
        """What ultralytics' data loaders give."""
        boxes = torch.cat([self.centres, self.sides, self.angles[:, None]], 1)[:, : 4 + self.rotated]
        depth, owner = self._depths(side // 4, side // 4).max(0)
        return {
            "img": torch.randint(256, (images, 3, side, side), dtype=torch.uint8),
            "batch_idx": torch.arange(images).repeat_interleave(len(boxes)).float(),
            "cls": self.labels.repeat(images)[:, None].float(),
            "bboxes": boxes.repeat(images, 1),
            "masks": ((owner + 1) * (depth > 0)).repeat(images, 1, 1),
            "sem_masks": (self.labels[owner] * (depth > 0)).repeat(images, 1, 1),
            "ori_shape": [(side, side)] * images,
            "ratio_pad": [((1.0, 1.0), (0, 0))] * images,
            "im_file": [f"{image}.jpg" for image in range(images)],
        }

    def teach(self, head: Any) -> None:
        """Adds to the outputs of the head's branches. Every layer still runs."""
        for level in range(len(head.cv2)):
            _add_to_output(head.cv2[level], self._distances)
            _add_to_output(head.cv3[level], self._scores)
            if hasattr(head, "cv4"):
                _add_to_output(head.cv4[level], self._angle if self.rotated else self._coefficients)
        if hasattr(head, "proto"):
            _add_to_output(head.proto, self._prototypes)

    def _offsets(self, rows: int, columns: int) -> Tensor:
        """[objects, rows, columns, 2]: from each object's centre to each cell's, in cells, along the object's axes."""
        dx = (torch.arange(columns) + 0.5 - columns * self.centres[:, :1])[:, None]
        dy = (torch.arange(rows) + 0.5 - rows * self.centres[:, 1:])[:, :, None]
        cos, sin = self.angles.cos()[:, None, None], self.angles.sin()[:, None, None]
        return torch.stack([dx * cos + dy * sin, dy * cos - dx * sin], 3)

    def _halves(self, rows: int, columns: int) -> Tensor:
        return self.sides * torch.tensor([columns, rows]) / 2

    def _depths(self, rows: int, columns: int) -> Tensor:
        """1 at an object's centre, and 0 on the ellipse that fills its box."""
        return 1 - (self._offsets(rows, columns) / self._halves(rows, columns)[:, None, None]).square().sum(3)

    def _owners(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        size = 2 * self._halves(rows, columns).amax(1)
        fits = (size >= _STRIDES_PER_OBJECT[0]) & (size <= _STRIDES_PER_OBJECT[1])
        depth, owner = self._depths(rows, columns).where(fits[:, None, None], -math.inf).max(0)
        return depth, owner

    def _scores(self, classes: int, rows: int, columns: int) -> Tensor:
        """An object's class fades towards its edge, one other class is mistaken for it, and the rest stay far lower."""
        depth, owner = self._owners(rows, columns)
        own = self.confidence[owner] + 4 * (depth - 1) + 0.3 * torch.randn(rows, columns)
        logits = torch.randn(classes, rows, columns) - 12
        for label, logit in [(self.labels, own), ((self.labels + 1) % classes, own - 4)]:
            logits.scatter_reduce_(0, label[owner][None], logit[None], "amax")
        return logits

    def _distances(self, channels: int, rows: int, columns: int) -> Tensor:
        """For each of the four sides, logits over its distance in whole cells."""
        owner = self._owners(rows, columns)[1]
        offset = self._offsets(rows, columns).take_along_dim(owner[None, ..., None], 0)[0]
        half = self._halves(rows, columns)[owner]
        reach = torch.cat([half + offset, half - offset], 2) + 0.1 * half.repeat(1, 1, 2) * torch.randn(
            rows, columns, 4
        )
        gaps = reach.permute(2, 0, 1)[:, None].clamp(0, channels / 4) - torch.arange(channels // 4)[:, None, None]
        return (-2 * gaps.square()).clamp(min=-12).flatten(0, 1)

    def _angle(self, channels: int, rows: int, columns: int) -> Tensor:
        angles = self.angles[self._owners(rows, columns)[1]] + 0.03 * torch.randn(1, rows, columns)
        return (angles / math.pi + 0.25).logit()

    def _coefficients(self, channels: int, rows: int, columns: int) -> Tensor:
        chosen = nn.functional.one_hot(self._owners(rows, columns)[1] % channels, channels).permute(2, 0, 1)
        return chosen + 0.01 * torch.randn(channels, rows, columns)

    def _prototypes(self, channels: int, rows: int, columns: int) -> Tensor:
        shapes = 6 * self._depths(rows, columns).clamp(min=-1)
        slots = (torch.arange(len(shapes)) % channels)[:, None, None].expand_as(shapes)
        return torch.full((channels, rows, columns), -6.0).scatter_reduce(0, slots, shapes, "amax")


def _add_to_output(module: nn.Module, make: Callable[[int, int, int], Tensor]) -> None:
    @functools.cache
    @torch.inference_mode(False)
    def answer(*shape: int) -> Tensor:
        return make(*shape)

    module.register_forward_hook(lambda _, __, output: answer(*output.shape[1:]).add(output, alpha=_NETWORKS_SHARE))
