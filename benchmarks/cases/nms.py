"""nms, batched_nms and multiclass_nms."""

from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target, difference
from benchmarks.inputs import dense_head, detections
from benchmarks.runtimes import missing_peers, onnx_peers


def nms(
    count: int, objects: int, canvas: float, side: tuple[float, float], iou: float, images: int = 1, scale: int = 1
) -> Case:
    """Small cases take several images a call: on one, the branch predictor learns the answer."""
    frames = [detections(count * scale, objects * scale, canvas * scale**0.5, side)[:2] for _ in range(images)]

    def peers() -> dict[str, Call]:
        calls = onnx_peers(
            "NonMaxSuppression",
            [{"boxes": boxes[None], "scores": scores[None, None]} for boxes, scores in frames],
            {"most": torch.tensor([count]), "iou": torch.tensor([iou])},
            ["boxes", "scores", "most", "iou"],
        )
        if count >= 20_000 and "lsnms" not in missing_peers():
            import lsnms

            arrays = [(boxes.clamp(min=0).numpy(), scores.numpy()) for boxes, scores in frames]
            calls["lsnms"] = lambda: [lsnms.nms(boxes, scores, iou) for boxes, scores in arrays]
        return calls

    return Case(lambda ops: tuple(ops.nms(boxes, scores, iou) for boxes, scores in frames), peers=peers)


def batched_nms(count: int, objects: int, classes: int, scale: int = 1) -> Case:
    """The reference is torchvision's exact form, a loop over the classes."""
    boxes, scores, owner = detections(count * scale, objects * scale, 1000 * scale**0.5, (16, 400))
    labels = (owner + torch.randint(3, (count * scale,))) % classes
    return Case(
        lambda ops: ops.batched_nms(boxes, scores, labels, 0.5),
        reference=lambda: torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, labels, 0.5),
        peers=lambda: {"torchvision's default": lambda: torchvision.ops.batched_nms(boxes, scores, labels, 0.5)},
        floor=lambda: boxes[scores.argsort()],
    )


def multiclass_nms(batch: int, count: int, classes: int, threshold: float, most: int, scale: int = 1) -> Case:
    """A one-stage detector's raw output, from score filter to the `most` best detections of each image."""
    boxes, scores = map(torch.stack, zip(*(dense_head(count * scale, classes) for _ in range(batch)), strict=True))

    def pipeline(select: Callable[..., Tensor] = torchvision.ops.batched_nms) -> tuple[Tensor, ...]:
        best = []
        for image_boxes, image_scores in zip(boxes, scores, strict=True):
            row, label = torch.nonzero(image_scores > threshold, as_tuple=True)
            keep = select(image_boxes[row], image_scores[row, label], label, 0.6)[:most]
            best.append((image_boxes[row[keep]], image_scores[row[keep], label[keep]], label[keep]))
        return tuple(torch.stack(column) for column in zip(*best, strict=True))

    def peers() -> dict[str, Call]:
        return onnx_peers(
            "NonMaxSuppression",
            [{"boxes": boxes, "scores": scores.transpose(1, 2)}],
            {"most": torch.tensor([most]), "iou": torch.tensor([0.6]), "threshold": torch.tensor([threshold])},
            ["boxes", "scores", "most", "iou", "threshold"],
        )

    return Case(
        lambda ops: tuple(ops.multiclass_nms(boxes, scores, 0.6, threshold, most))[:3],
        pipeline,
        peers,
        scores.sum,
        # On a GPU, torchvision's default shifts each class by an offset, which is not exact.
        check=lambda ours, _: difference(ours, pipeline(torchvision.ops.boxes._batched_nms_vanilla)),
    )


BENCHMARKS = [
    Benchmark("nms/8", partial(nms, 8, 3, 640, (24, 300), 0.5, images=32), Target(1)),
    Benchmark(
        "nms/300", partial(nms, 300, 12, 640, (24, 300), 0.45, images=32), Target(4, 1.5), chart="nms, 300 boxes"
    ),
    Benchmark(
        "nms/2k-proposals",
        partial(nms, 2000, 300, 1000, (16, 400), 0.7, images=8),
        Target(60, 3),
        chart="nms, 2,000 boxes",
    ),
    Benchmark("nms/8k-dense", partial(nms, 8400, 400, 640, (12, 300), 0.6), Target(80, 3)),
    Benchmark(
        "nms/50k-aerial", partial(nms, 50_000, 6000, 8000, (12, 120), 0.3), Target(250, 8), chart="nms, 50,000 boxes"
    ),
    Benchmark("batched_nms/1k-80", partial(batched_nms, 900, 40, 80), Target(best_peer=4)),
    Benchmark(
        "batched_nms/20k-80",
        partial(batched_nms, 20_000, 500, 80),
        Target(best_peer=12),
        chart="batched_nms, 20,000 boxes",
    ),
    Benchmark(
        "multiclass_nms/8k-80",
        partial(multiclass_nms, 4, 8400, 80, 0.001, 100),
        Target(20, 2),
        chart="multiclass_nms, 4 × 8,400 × 80",
    ),
]
