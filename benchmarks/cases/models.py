"""Whole models on one photo, with and without `mylib.accelerate`. All but MTCNN have random weights."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torchvision.models import get_model

import mylib
from benchmarks.case import Benchmark, Case


def photo(side: int) -> Tensor:
    from skimage.data import astronaut

    return nn.functional.interpolate(torch.from_numpy(astronaut()).permute(2, 0, 1)[None] / 255, side, mode="area")


def calibrated(detector: Any, side: int) -> nn.Module:
    """Sets the batch norms' statistics, without which random weights give features that vanish or explode."""
    for module in detector.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    image = detector.transform.normalize(photo(side))
    with torch.no_grad():
        detector.backbone.train()(torch.cat([image, image.flip(3)]))
    return detector.eval()


def with_and_without(run: Callable[[], Any], model: nn.Module | None = None) -> Case:
    """Switching on and off, about a millisecond, counts against mylib."""
    plain = torch.no_grad()(run)

    def switched(ops: object) -> Any:
        with mylib.accelerate(model):
            return plain()

    return Case(switched, plain)


def torchvision_detector(name: str, **options: float) -> Case:
    model, image = calibrated(get_model(name, weights_backbone=None, **options), 320), photo(512)
    return with_and_without(lambda: model(image)[0]["scores"])


def mtcnn() -> Case:
    from facenet_pytorch import MTCNN
    from skimage.data import astronaut

    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # newer torch refuses its weights' old format
        detector, image = MTCNN(), astronaut()
    return with_and_without(lambda: torch.from_numpy(detector.detect(image)[0].astype("float32")))


def deformable_detr() -> Case:
    import transformers

    resnet50 = transformers.ResNetConfig.from_dict({"out_indices": [2, 3, 4]})
    config = transformers.DeformableDetrConfig(backbone_config=resnet50)
    model, image = transformers.DeformableDetrForObjectDetection(config).eval(), photo(640)
    return with_and_without(lambda: model(pixel_values=image).logits, model)


def rt_detr() -> Case:
    import transformers

    model, image = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig()).eval(), photo(640)
    return with_and_without(lambda: model(pixel_values=image).logits, model)


# Random weights score every class near 0.01, so the default thresholds would leave NMS nothing to do.
_MODELS: dict[str, Callable[[], Case]] = {
    "faster-r-cnn-resnet50": partial(torchvision_detector, "fasterrcnn_resnet50_fpn", box_score_thresh=0.02),
    "faster-r-cnn-mobilenet": partial(
        torchvision_detector, "fasterrcnn_mobilenet_v3_large_fpn", box_score_thresh=0.013
    ),
    "mask-r-cnn-resnet50": partial(torchvision_detector, "maskrcnn_resnet50_fpn", box_score_thresh=0.02),
    "retinanet-resnet50": partial(torchvision_detector, "retinanet_resnet50_fpn", score_thresh=0.0105),
    "ssdlite": partial(torchvision_detector, "ssdlite320_mobilenet_v3_large"),
    "mtcnn": mtcnn,
    "deformable-detr": deformable_detr,
    "rt-detr": rt_detr,
}
BENCHMARKS = [Benchmark(f"model/{name}", build, against="unswitched", cpu_only=True) for name, build in _MODELS.items()]
