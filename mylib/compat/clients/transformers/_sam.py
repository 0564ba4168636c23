"""The automatic mask generation of the Segment Anything family."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require, require_floats
from mylib.compat.clients.transformers._deferred import route_to, with_stand_ins_passed_on
from mylib.compat.clients.transformers._processors import bare, processors

_SAM = processors("sam*")


def _candidates(sample: Sample, owner: type) -> Iterator[Arguments]:
    call = {"self": bare(owner), "masks": 4 * sample.randn(4, 3, 5, 6), "iou_scores": sample.rand(4, 3)}
    call |= {"original_size": (8, 9), "cropped_box_image": [1, 2, 7, 7], "pred_iou_thresh": 0.3}
    yield call | {"stability_score_thresh": 0.75, "mask_threshold": 0.5, "stability_score_offset": 0.7}


@replaces(_SAM, "*.filter_masks", _candidates, eager_only=True)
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
    require_floats(masks)
    route, scores = route_to(masks), iou_scores.flatten()
    logits, size, steps = route.maps.detach().flatten(0, 1), route.size, (route.via, route.crop)

    def is_stable(index: int) -> bool:
        stability = ops.mask_stability(logits[index, None], size, mask_threshold, stability_score_offset, *steps)
        return bool(stability > stability_score_thresh)

    kept = (scores > pred_iou_thresh).nonzero()[:, 0].tolist() if pred_iou_thresh > 0 else list(range(len(scores)))
    if stability_score_thresh > 0:
        kept = list(filter(is_stable, kept))
    binary = logits.new_empty((len(kept), *size), dtype=torch.bool)
    for index, mask in zip(kept, binary, strict=True):
        mask.copy_(ops.resize_masks(logits[index, None], size, mask_threshold, *steps)[0])
    passed = {"masks": binary.view(torch.uint8)[None], "iou_scores": scores[kept][None]}
    return original(**passed, pred_iou_thresh=0, stability_score_thresh=0, mask_threshold=0)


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
    result = with_stand_ins_passed_on(lambda: original(model_inputs=left))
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
    return ops.encode_rle(input_mask, compressed=False)


def _run_lengths(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"rle": {"size": [3, 4], "counts": [0, 2, 5, 4, 1]}}


@replaces(_SAM, "_rle_to_mask", _run_lengths, eager_only=True)
def _decode(original: Original, rle: dict[str, Any]) -> Any:
    mask = ops.decode_rle([rle])[0]
    gives_tensors = isinstance(original(rle={"size": [1, 1], "counts": [1]}), Tensor)  # some processors give arrays
    return mask if gives_tensors else mask.numpy()
