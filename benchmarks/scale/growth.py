"""Time and memory at ten times the work."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Call, Case
from benchmarks.cases import all_benchmarks
from benchmarks.scale import Row
from benchmarks.table import figure
from benchmarks.timing import time_side_by_side
from mylib import ops
from scenes.boxes import detections
from scenes.memory import peak_bytes

HEADING = ["Case", "ms", "ms at 10×", "Growth", "Floor's growth", "MB", "MB at 10×"]
SCALE = 10
# Even a plain pass or a sort, the floor, may grow by more than ten: it meets slower memory and fresh pages. Time may
# grow by twice as much as the larger of the two, up to a bound. Quadratic work would grow a hundredfold.
TIME_SLACK, MOST_GROWTH = 2, 40
MEMORY_SLACK, MEMORY_NOISE = 1.2, 4e6


def call_each(calls: Sequence[Call]) -> list[object]:
    return [call() for call in calls]


def measure_growth(build: Callable[..., Case]) -> Row:
    seconds, peaks = [], []
    for scale in (1, SCALE):
        torch.manual_seed(0)
        # Ten small inputs take turns, so that they fit the caches no better than one large input does.
        cases = [build(scale=scale) for _ in range(SCALE // scale)]
        calls: dict[str, Call] = {"mylib": partial(call_each, [partial(case.run, ops) for case in cases])}
        if floors := [case.floor for case in cases if case.floor]:
            calls["floor"] = partial(call_each, floors)
        totals = time_side_by_side(calls, rounds=2, turn_s=0.05)
        seconds.append({name: total / len(cases) for name, total in totals.items()})
        peaks.append(peak_bytes(partial(cases[0].run, ops), "cpu"))
    growth = {name: seconds[1][name] / seconds[0][name] for name in seconds[0]}
    row = Row(
        [
            *(figure(each["mylib"] * 1e3) for each in seconds),
            f"{growth['mylib']:.1f}×",
            f"{growth['floor']:.1f}×" if "floor" in growth else "",
            *(f"{peak / 1e6:,.1f}" for peak in peaks),
        ]
    )
    if growth["mylib"] > min(TIME_SLACK * max(SCALE, growth.get("floor", 0)), MOST_GROWTH):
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
    builds = {name: benchmark.build for name, benchmark in all_benchmarks().items() if benchmark.runs_on("cpu")}
    return {
        **{
            name: partial(measure_growth, b) for name, b in builds.items() if "scale" in inspect.signature(b).parameters
        },
        "nms/million-spread": partial(million_boxes, spread),
        "nms/million-piled": partial(million_boxes, piled),
        "nms/million-mixed-sizes": partial(million_boxes, mixed_sizes),
        "batched_nms/million-100k-classes": partial(million_boxes, piled, 100_000),
    }
