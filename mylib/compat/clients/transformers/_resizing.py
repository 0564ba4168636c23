"""The methods of image and video processors that resize scores to the image's size, then threshold or label them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from mylib.compat.clients import Arguments, Original, Sample, replaces, require, tensors_in
from mylib.compat.clients.transformers._deferred import with_deferred_resizes
from mylib.compat.clients.transformers._processors import FLIPS, PROBED_SIZES, bare, processors, query_outputs


def _segmentation_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    queries = query_outputs(sample)
    classes, masks = queries.class_queries_logits, queries.masks_queries_logits
    outputs = SimpleNamespace(
        **vars(queries),
        logits=classes if "detr" in owner.__module__ else masks,
        pred_masks=masks,
        pred_logits=classes[..., 0],
        pred_boxes=sample.rand(*classes.shape[:2], 4),
        presence_logits=None,
        patch_offsets=[(0, 0, 12), (1, 2, 14)],
        semantic_seg=masks[:, :1],
    )
    yield {"self": bare(owner), "outputs": outputs, "target_sizes": PROBED_SIZES}


def _prompt_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    for binarize in (True, False):
        call = {"self": bare(owner), "masks": [sample.randn(2, 3, 6, 6).requires_grad_()], "binarize": binarize}
        sizes = {"original_sizes": [(11, 17)], "reshaped_input_sizes": [(10, 16)]}
        yield call | sizes | {"pad_size": {"height": 16, "width": 16}, "mask_threshold": 0.25}


_OPTIONS: dict[str, Any] = {"flips": FLIPS, "eager_only": True}


@replaces(processors("*"), "*.post_process_semantic_segmentation", _segmentation_calls, **_OPTIONS)
@replaces(processors("sam3"), "*.post_process_instance_segmentation", _segmentation_calls, **_OPTIONS)
@replaces(processors("rf_detr"), "*.post_process_instance_segmentation", _segmentation_calls, **_OPTIONS)
@replaces(processors("sam*"), "*.post_process_masks", _prompt_calls, **_OPTIONS)
def _resize_last(original: Original, **arguments: Any) -> Any:
    require("num_labels" not in arguments, "it paints colours and resizes to the nearest pixel")  # SegGPT
    require(arguments.get("target_sizes", ()) is not None, "without target sizes, where there is nothing to gain")
    halves = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors_in(arguments))
    require(not halves, "for half precision")
    return with_deferred_resizes(original)
