"""Semantic labels, masks at full size and mask metrics in other libraries, with and without `mylib.accelerate`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Benchmark, Case, Target
from benchmarks.cases.binary_masks import objects
from benchmarks.cases.models import with_and_without
from scenes.ultralytics import import_ultralytics

_FRAME = 1080, 1920


def _few_pixels_differ(ours: Tensor, expected: Tensor) -> str | None:
    count = int((ours != expected).sum())
    return f"{count} pixels differ" if count > 1e-4 * expected.numel() else None


def semantic_prediction() -> Case:
    """YOLO26n-sem with random weights, whose batch norms are set so that its scores do not vanish."""
    model = import_ultralytics("models").YOLO("yolo26n-sem.yaml")
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.model.train()(torch.rand(2, 3, 160, 160))
    frame, threads = torch.randint(256, (*_FRAME, 3), dtype=torch.uint8).numpy(), torch.get_num_threads()

    def predict() -> Tensor:
        return model.predict(frame, device="cpu", verbose=False)[0].semantic_mask.data

    predict()
    torch.set_num_threads(threads)  # The first prediction chooses a number of its own.
    return replace(with_and_without(predict, [(model.predictor, "postprocess")]), check=_few_pixels_differ)


def rfdetr_masks() -> Case:
    from rfdetr.models.postprocess import PostProcess

    logits = 8 * objects(100, 108, 108)[None].float() - 4 + torch.randn(1, 100, 108, 108)
    outputs = {"pred_logits": torch.randn(1, 100, 91), "pred_boxes": torch.rand(1, 100, 4), "pred_masks": logits}
    post_process = partial(PostProcess(num_select=100), outputs, torch.tensor([_FRAME]))
    return replace(with_and_without(lambda: post_process()[0]["masks"]), check=_few_pixels_differ)


def rfdetr_matcher() -> Case:
    """A training step's four layers, for 8 images with 13 groups of 300 queries."""
    from rfdetr.models.matcher import HungarianMatcher

    def boxes(*shape: int) -> Tensor:
        return torch.cat([torch.rand(*shape, 2), 0.02 + 0.4 * torch.rand(*shape, 2)], -1)

    layers = [{"pred_logits": torch.randn(8, 3900, 91), "pred_boxes": boxes(8, 3900)} for _ in range(4)]
    targets = [{"boxes": boxes(count), "labels": torch.randint(91, (count,))} for count in (1, 2, 3, 5, 7, 9, 12, 20)]
    return with_and_without(partial(HungarianMatcher(2, 5, 2)._match_many, layers, targets, 13))


def mask_metric_update() -> Case:
    from torchmetrics.detection import MeanAveragePrecision

    found = {"masks": objects(100, 480, 640), "scores": torch.rand(100), "labels": torch.zeros(100, dtype=torch.int64)}
    metric, truth = MeanAveragePrecision(iou_type="segm"), {name: values[:9] for name, values in found.items()}

    def update() -> Any:
        metric.reset()
        metric.update([found], [truth])
        return list(metric.detection_mask)

    return replace(with_and_without(update), check=lambda a, b: None if a == b else "counts differ")


unswitched = partial(Benchmark, against="unswitched", cpu_only=True)
BENCHMARKS = [
    unswitched("ultralytics/yolo-sem-predict", semantic_prediction, Target(3)),
    unswitched("rfdetr/masks-1080p", rfdetr_masks, Target(10)),
    unswitched("rfdetr/matcher", rfdetr_matcher, Target(2)),
    unswitched("torchmetrics/mask-update", mask_metric_update, Target(8)),
]
