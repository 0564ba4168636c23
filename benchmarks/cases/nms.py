"""nms, batched_nms and multiclass_nms."""

from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Peer, Target, difference, few_differ
from benchmarks.runtimes import missing_peers, onnx_peers
from scenes.boxes import dense_head, detections


def few_differ_in_each(kept: list, expected: tuple[Tensor, ...]) -> str | None:
    return next(filter(None, map(few_differ, kept, expected)), None)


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
            lambda rows, expected: few_differ_in_each([table[:, 2] for table in rows], expected),
        )
        if count >= 20_000 and "lsnms" not in missing_peers():
            import lsnms

            arrays = [((boxes - boxes.min()).numpy(), scores.numpy()) for boxes, scores in frames]  # none negative
            calls["lsnms"] = Peer(lambda: [lsnms.nms(*frame, iou) for frame in arrays], few_differ_in_each)
        return calls

    return Case(lambda ops: tuple(ops.nms(boxes, scores, iou) for boxes, scores in frames), peers=peers)


def batched_nms(count: int, objects: int, classes: int, scale: int = 1) -> Case:
    """The reference is torchvision's exact form, a loop over the classes."""
    boxes, scores, owner = detections(count * scale, objects * scale, 1000 * scale**0.5, (16, 400))
    labels = (owner + torch.randint(3, (count * scale,))) % classes
    ranked, order, gathered = map(torch.empty_like, (scores, labels, boxes))

    def sort_and_gather() -> Tensor:
        return torch.index_select(boxes, 0, torch.sort(scores, out=(ranked, order))[1], out=gathered)

    shifting = Peer(lambda: torchvision.ops.batched_nms(boxes, scores, labels, 0.5), few_differ)
    return Case(
        lambda ops: ops.batched_nms(boxes, scores, labels, 0.5),
        reference=lambda: torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, labels, 0.5),
        peers=lambda: {"torchvision's default": shifting},
        floor=sort_and_gather,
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

    def same_best_scores(outputs: list[Tensor], expected: tuple[Tensor, ...]) -> str | None:
        """The node keeps `most` of each class, and leaves the choice among classes to its caller."""
        image, label, row = outputs[0].unbind(1)
        best = [scores[image, row, label][image == index].topk(most).values for index in range(batch)]
        return difference(torch.stack(best), expected[1])

    def peers() -> dict[str, Call]:
        return onnx_peers(
            "NonMaxSuppression",
            [{"boxes": boxes, "scores": scores.transpose(1, 2)}],
            {"most": torch.tensor([most]), "iou": torch.tensor([0.6]), "threshold": torch.tensor([threshold])},
            ["boxes", "scores", "most", "iou", "threshold"],
            same_best_scores,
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
