"""What the cases of whole models share, and MTCNN, the one model that comes with trained weights."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import mylib
from benchmarks.case import Benchmark, Case, Stage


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


def with_and_without(run: Callable[[], Any], stages: Sequence[Stage] = (), train: bool = False) -> Case:
    """`stages` are the functions whose share of the time is reported, with that of their backward pass."""

    def plain() -> Any:
        with torch.set_grad_enabled(train):
            return run()

    def switched(ops: object) -> Any:
        with mylib.accelerate():
            return plain()

    return Case(switched, plain, stages=stages)


def gradients_of(loss: Tensor, model: nn.Module) -> Tensor:
    """Finishes a training step but for the update, which would make each call differ from the last."""
    model.zero_grad()
    loss.backward()
    return loss.detach()


def whole_models(builders: dict[str, Callable[[], Case]]) -> list[Benchmark]:
    return [Benchmark(f"model/{name}", build, against="unswitched", cpu_only=True) for name, build in builders.items()]


def mtcnn() -> Case:
    from facenet_pytorch import MTCNN
    from skimage.data import astronaut

    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # newer torch refuses its weights' old format
        detector, image = MTCNN(), astronaut()
    return with_and_without(lambda: torch.from_numpy(detector.detect(image)[0].astype("float32")))


BENCHMARKS = whole_models({"mtcnn": mtcnn})
