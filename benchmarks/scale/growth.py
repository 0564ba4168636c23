"""Time and memory at ten times the work."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases import all_benchmarks
from benchmarks.inputs import detections
from benchmarks.scale import Row
from benchmarks.table import figure
from benchmarks.timing import peak_bytes, time_side_by_side
from mylib import ops

HEADING = ["Case", "ms", "ms at 10×", "Growth", "Floor's growth", "MB", "MB at 10×"]
SCALE = 10
# Data that fitted a cache no longer does, so even a plain pass over it, the floor, grows by more than ten. Time may
# grow by twice as much as the larger of the two. Quadratic work would grow a hundredfold.
TIME_SLACK = 2
MEMORY_SLACK, MEMORY_NOISE = 1.2, 4e6


def measure_growth(build: Callable[..., Case]) -> Row:
    seconds, peaks = [], []
    for scale in (1, SCALE):
        torch.manual_seed(0)
        case = build(scale=scale)
        calls = {"mylib": partial(case.run, ops)} | ({"floor": case.floor} if case.floor else {})
        seconds.append(time_side_by_side(calls, "cpu", rounds=2, turn_s=0.05))
        peaks.append(peak_bytes(partial(case.run, ops), "cpu"))
    growth = {name: seconds[1][name] / seconds[0][name] for name in seconds[0]}
    row = Row(
        [
            *(figure(each["mylib"] * 1e3) for each in seconds),
            f"{growth['mylib']:.1f}×",
            f"{growth['floor']:.1f}×" if "floor" in growth else "",
            *(f"{peak / 1e6:,.1f}" for peak in peaks),
        ]
    )
    if growth["mylib"] > TIME_SLACK * max(SCALE, growth.get("floor", 0)):
        row.fault = "time grows faster than the work"
    if peaks[1] > MEMORY_SLACK * SCALE * (peaks[0] + MEMORY_NOISE):
        row.fault = "memory grows faster than the work"
    return row


def spread(count: int) -> Tensor:
    return detections(count, count // 8, 36 * count**0.5, (12, 120))[0]


def piled(count: int) -> Tensor:
    centres, halves = 10 * torch.randn(count, 2), torch.empty(count, 2).uniform_(10, 50)
    return torch.cat([centres - halves, centres + halves], 1)


def mixed_sizes(count: int) -> Tensor:
    """Sides from 0.1 to 100,000, and one box far from the rest."""
    centres = torch.rand(count, 2) * 30 * count**0.5
    halves = 10 ** torch.empty(count, 1).uniform_(-1, 5) * torch.empty(count, 2).uniform_(0.35, 0.7)
    centres[0] = 1e9
    return torch.cat([centres - halves, centres + halves], 1)


def selection_fault(boxes: Tensor, scores: Tensor, labels: Tensor, kept: Tensor) -> str | None:
    """Tries the definition on a sample: a box is kept unless a better kept one of its class overlaps it."""
    if not (scores[kept].diff() < 0).all():
        return "the kept boxes are not in order"
    kept_boxes, kept_scores, kept_labels = boxes[kept], scores[kept], labels[kept]
    for index in torch.cat([torch.randint(len(boxes), (60,)), kept[torch.randint(len(kept), (60,))]]):
        overlaps = torchvision.ops.box_iou(boxes[index, None], kept_boxes)[0] > 0.5
        suppressed = (overlaps & (kept_scores > scores[index]) & (kept_labels == labels[index])).any()
        if suppressed == (kept == index).any():
            return f"box {index} is wrongly {'kept' if suppressed else 'dropped'}"
    return None


def million_boxes(scene: Callable[[int], Tensor], classes: int = 0) -> Row:
    def inputs(scale: int) -> tuple[Tensor, Tensor, Tensor]:
        count = 1_000_000 * scale // SCALE
        return scene(count), torch.randperm(count).float(), torch.randint(classes * scale // SCALE or 1, (count,))

    def select(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        return ops.batched_nms(boxes, scores, labels, 0.5) if classes else ops.nms(boxes, scores, 0.5)

    def build(scale: int) -> Case:
        boxes, scores, labels = inputs(scale)
        return Case(lambda _: select(boxes, scores, labels), floor=lambda: boxes[scores.argsort()])

    row, tensors = measure_growth(build), inputs(SCALE)
    row.fault = selection_fault(*tensors, select(*tensors)) or row.fault
    return row


def checks() -> dict[str, Callable[[], Row]]:
    builds = {name: benchmark.build for name, benchmark in all_benchmarks().items()}
    return {
        **{
            name: partial(measure_growth, b) for name, b in builds.items() if "scale" in inspect.signature(b).parameters
        },
        "nms/million-spread": partial(million_boxes, spread),
        "nms/million-piled": partial(million_boxes, piled),
        "nms/million-mixed-sizes": partial(million_boxes, mixed_sizes),
        "batched_nms/million-100k-classes": partial(million_boxes, piled, 100_000),
    }
