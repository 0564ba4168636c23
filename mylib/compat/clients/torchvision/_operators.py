"""The functions of `torchvision.ops` that are written in Python."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, is_named, replaces, require
from mylib.compat.clients.torchvision._dispatcher import are_moderate
from mylib.compat.clients.torchvision._ties import with_ties_by_index

_OPS = "torchvision.ops"


def _detections(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"boxes": sample.boxes(20), "scores": sample.rand(20), "idxs": sample.randint(3, 20), "iou_threshold": 0.3}


@replaces(_OPS, "batched_nms", _detections, compared_as=with_ties_by_index)
def _batched_nms(original: Original, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    # torchvision moves and broadcasts the classes, and reads nothing more once it sees that there are no boxes.
    require(boxes.dim() == 2 and boxes.shape[1] == 4, "for boxes that are not [N, 4]")
    require(isinstance(scores, Tensor) and scores.dim() == 1, "for scores that are not a vector")
    alike = isinstance(idxs, Tensor) and idxs.device == boxes.device and idxs.shape == scores.shape
    require(alike, "for classes that are not a tensor like the scores")
    return ops.batched_nms(boxes, scores, idxs, iou_threshold)


def _pyramid(sample: Sample, poolers: Any) -> Iterator[Arguments]:
    yield {
        "x_filtered": [sample.randn(1, 2, side, side).requires_grad_() for side in (10, 5)],
        "boxes": [sample.boxes(8)],
        "output_size": (2, 3),
        "sampling_ratio": 2,
        "scales": [0.5, 0.25],
        "mapper": poolers.LevelMapper(1, 2, canonical_scale=7, canonical_level=2),
    }


def _boxes_are_moderate(arguments: Arguments) -> bool:
    return all(are_moderate(boxes, max(arguments["scales"])) for boxes in arguments["boxes"])


@replaces(
    f"{_OPS}.poolers", "_multiscale_roi_align", _pyramid, name=f"{_OPS}.MultiScaleRoIAlign", is_safe=_boxes_are_moderate
)
def _pool(
    original: Original,
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: Sequence[int],
    sampling_ratio: int,
    scales: list[float],
    mapper: Any,
) -> Tensor:
    """Where it declines, torchvision's loop over the levels calls mylib's roi_align."""
    require(scales is not None and len(x_filtered) == len(scales) > 1, "for a single level")
    require(not isinstance(sampling_ratio, float), "for a sampling ratio that is a float")
    usual_rule = (
        is_named(type(mapper), f"{_OPS}.poolers.LevelMapper")
        and (mapper.k_min, mapper.k_max, mapper.eps) == (-math.log2(scales[0]), -math.log2(scales[-1]), 1e-6)
        and mapper.k_min <= mapper.k_max
        and isinstance(mapper.lvl0, int)
    )
    require(usual_rule, "for a level mapper of its own")
    dtype = float_dtype(*x_filtered)
    levels, rule = [level.to(dtype) for level in x_filtered], (float(mapper.s0), mapper.lvl0)
    pooled = ops.multiscale_roi_align(levels, boxes, output_size, scales, sampling_ratio, False, *rule)
    return pooled.to(x_filtered[0].dtype)


def _kernel_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    call = {"input": sample.randn(1, 4, 12, 13), "boxes": [sample.boxes(4)], "output_size": 2, "spatial_scale": 0.5}
    yield call | {"offset": sample.randn(1, 8, 11, 12), "weight": sample.randn(2, 4, 2, 2)}


def _record_as_mylibs(name: str, probe: Any) -> None:
    """torch.export stops above the dispatcher's kernels, so it needs the function that calls each."""

    @replaces(_OPS, name, probe, export_only=True)
    def record(original: Original, **arguments: Any) -> Any:
        return getattr(ops, name)(**arguments)


_record_as_mylibs("nms", _detections)
for _name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"):
    _record_as_mylibs(_name, _kernel_calls)
