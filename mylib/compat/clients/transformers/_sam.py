"""The automatic mask generation of the Segment Anything family."""

import copy
from collections.abc import Callable, Iterator
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require, widened
from mylib.compat.clients.transformers._deferred import route_to, with_placeholders_passed_on
from mylib.compat.clients.transformers._processors import bare, processors

_SAM = processors("sam*")


def _candidates(sample: Sample, owner: type) -> Iterator[Arguments]:
    call = {"self": bare(owner), "masks": 4 * sample.randn(4, 3, 5, 6), "iou_scores": sample.rand(4, 3)}
    call |= {"original_size": (8, 9), "cropped_box_image": [1, 2, 7, 7], "pred_iou_thresh": 0.3}
    yield call | {"stability_score_thresh": 0.75, "mask_threshold": 0.5, "stability_score_offset": 0.7}


_AFTER_THE_FILTER = ["_batched_mask_to_box", "_is_box_near_crop_edge", "_pad_masks", "_mask_to_rle"]


@replaces(_SAM, "*.filter_masks", _candidates, eager_only=True, keeps=_AFTER_THE_FILTER)
def _filter_masks(
    original: Original,
    self: Any,
    masks: Tensor,
    iou_scores: Tensor,
    original_size: Any,
    cropped_box_image: Any,
    pred_iou_thresh: float,
    stability_score_thresh: float,
    mask_threshold: float,
    stability_score_offset: float,
    return_tensors: str = "pt",
) -> Any:
    """Reads only the logits of the masks that score well, in place. The library's own code gets those that pass."""
    require(return_tensors == "pt", "for another framework")
    require(masks.dim() == 4 and masks.shape[:2] == iou_scores.shape, "for masks that are not [prompts, N, H, W]")
    require(masks.device == iou_scores.device, "for scores on another device")
    float_dtype(masks)
    route, scores = route_to(masks), iou_scores.flatten()
    logits, size, steps = route.maps.detach().flatten(0, 1), route.size, (route.via, route.crop)

    def stabilities(some: Tensor) -> Tensor:
        return ops.mask_stability(some, size, mask_threshold, stability_score_offset, *steps)

    kept = list(range(len(scores)))
    if pred_iou_thresh > 0:
        kept = list(compress(kept, (widened(scores) > pred_iou_thresh).tolist()))
    if stability_score_thresh > 0 and kept:
        kept = list(compress(kept, (_of_rows(stabilities, logits, kept) > stability_score_thresh).tolist()))
    binary = _of_rows(lambda some: ops.resize_masks(some, size, mask_threshold, *steps), logits, kept)
    passed = {"masks": binary.view(torch.uint8)[None], "iou_scores": scores[kept][None]}
    return original(**passed, pred_iou_thresh=0, stability_score_thresh=0, mask_threshold=0)


def _of_rows(function: Callable[[Tensor], Tensor], logits: Tensor, rows: list[int]) -> Tensor:
    """`function(logits[rows])`, with a call for each run of adjacent rows, so that no logits are copied."""
    wanted = set(rows)
    starts, ends = [row for row in rows if row - 1 not in wanted], [row + 1 for row in rows if row + 1 not in wanted]
    return torch.cat([function(logits[start:end]) for start, end in zip(starts or [0], ends or [0], strict=True)])


def _prompt_batches(sample: Sample, owner: type) -> Iterator[Arguments]:
    outputs = {"pred_masks": sample.randn(1, 2, 3, 4, 4), "iou_scores": sample.rand(1, 2, 3)}
    processor = SimpleNamespace(
        post_process_masks=lambda masks, *args, **kwargs: masks,
        filter_masks=lambda masks, scores, *args: (masks, scores, None),
    )
    pipeline = SimpleNamespace(model=lambda **inputs: outputs, image_processor=processor)
    sizes = dict.fromkeys(("original_sizes", "reshaped_input_sizes"), torch.tensor([[8, 8]]))
    inputs = {"input_boxes": sample.boxes(1), "is_last": True, "full_image_size": torch.tensor([8, 8])}
    yield {"self": pipeline, "model_inputs": inputs | sizes}


@replaces(
    "transformers.pipelines.mask_generation",
    "MaskGenerationPipeline._forward",
    _prompt_batches,
    eager_only=True,
    keeps=["model"],
)
def _generate(original: Original, model_inputs: dict[str, Any], **rest: Any) -> Any:
    """`filter_masks` gets the route from `post_process_masks`, so no logits are stored at the image's size."""
    left = copy.copy(model_inputs)  # it takes items out, and must find them again after an error
    result = with_placeholders_passed_on(lambda: original(model_inputs=left))
    for key in set(model_inputs) - set(left):
        del model_inputs[key]
    return result


def _binary_masks(sample: Sample, owner: Any) -> Iterator[Arguments]:
    masks = sample.rand(4, 6, 7) > torch.tensor([0, 0.5, 0.9, 1])[:, None, None]
    yield {"masks": masks, "input_mask": masks}


@replaces(_SAM, "_batched_mask_to_box", _binary_masks)
def _boxes(original: Original, masks: Tensor) -> Tensor:
    require(masks.dtype == torch.bool, "for masks that are not bool")
    if not masks.numel():
        return original()  # whose boxes are then floats
    return ops.masks_to_boxes(masks.reshape(-1, *masks.shape[-2:])).long().view(*masks.shape[:-2], 4)


@replaces(_SAM, "_mask_to_rle", _binary_masks, eager_only=True)
@replaces(_SAM, "_mask_to_rle_pytorch", _binary_masks, eager_only=True)
def _encode(original: Original, input_mask: Tensor) -> list[dict[str, Any]]:
    require(input_mask.dtype == torch.bool, "for masks that are not bool")
    return ops.encode_rle(input_mask, compressed=False) if len(input_mask) else []


def _run_lengths(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"rle": {"size": [3, 4], "counts": [0, 2, 5, 4, 1]}}


@replaces(_SAM, "_rle_to_mask", _run_lengths, eager_only=True)
def _decode(original: Original, rle: dict[str, Any]) -> Any:
    """The runs go down the columns, and the library stores its mask in that order. So no pixel has to move."""
    (height, width), counts = rle["size"], numpy.asarray(rle["counts"])
    whole = counts.ndim == 1 and counts.dtype.kind == "i" and counts.sum() == height * width
    require(whole and (counts >= 0).all(), "for runs that do not fill the mask")
    mask = numpy.repeat(numpy.arange(len(counts)) % 2 == 1, counts).reshape(int(width), int(height)).T
    gives_tensors = isinstance(original(rle={"size": [1, 1], "counts": [1]}), Tensor)  # some processors give arrays
    return torch.from_numpy(mask) if gives_tensors else mask
