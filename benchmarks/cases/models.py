"""What the cases of whole models share, and MTCNN, whose package has trained weights."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import mylib
from benchmarks.case import Benchmark, Case, Stage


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
