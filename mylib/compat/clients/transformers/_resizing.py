"""The methods of image and video processors that resize scores to the image's size, then threshold or label them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib.compat.clients import (
    HALVES,
    Arguments,
    Original,
    Sample,
    float_dtype,
    map_tensors,
    replaces,
    require,
    tensors_in,
    widened,
    widened_on_cuda,
)
from mylib.compat.clients.transformers._deferred import with_deferred_resizes
from mylib.compat.clients.transformers._processors import (
    FLIPS,
    PROBED_SIZES,
    bare,
    processors,
    query_outputs,
)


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


_OPTIONS: dict[str, Any] = {"flips": FLIPS, "eager_only": True, "keeps": ["*"]}


@replaces(processors("*"), "*.post_process_semantic_segmentation", _segmentation_calls, **_OPTIONS)
@replaces(processors("rf_detr"), "*.post_process_instance_segmentation", _segmentation_calls, **_OPTIONS)
@replaces(processors("sam*"), "*.post_process_masks", _prompt_calls, **_OPTIONS)
def _resize_last(original: Original, **arguments: Any) -> Any:
    require("num_labels" not in arguments, "it paints colours and resizes to the nearest pixel")  # SegGPT
    result, floats = _in_float32(original, arguments), [t for t in tensors_in(arguments) if t.is_floating_point()]
    if not any(tensor.dtype in HALVES for tensor in floats):
        return result
    maps = max(floats, key=Tensor.dim)
    dtype = widened_on_cuda(maps.dtype, maps)
    # A resize that is still put off is a subclass, and stays as it is.
    return map_tensors(lambda t: t.to(dtype) if type(t) is Tensor and t.is_floating_point() else t, result)


@replaces(processors("sam3"), "*.post_process_instance_segmentation", _segmentation_calls, **_OPTIONS)
def _resize_instances_last(original: Original, **arguments: Any) -> Any:
    """Their scores and boxes have dtypes of their own."""
    outputs, sizes = arguments["outputs"], tensors_in(arguments["target_sizes"])
    scores = float_dtype(*tensors_in([outputs.pred_logits, outputs.presence_logits]))
    boxes = float_dtype(outputs.pred_boxes, *filter(Tensor.is_floating_point, sizes))
    found = _in_float32(original, arguments)
    return [image | {"scores": image["scores"].to(scores), "boxes": image["boxes"].to(boxes)} for image in found]


def _in_float32(original: Original, arguments: Arguments) -> Any:
    """In 16 bits the library would round each step's result, which a route does not do."""
    require(arguments.get("target_sizes", ()) is not None, "without target sizes, where there is nothing to gain")
    halves = [tensor for tensor in tensors_in(arguments) if tensor.dtype in HALVES]
    if not halves:
        return with_deferred_resizes(original)
    with torch.autocast(halves[0].device.type, enabled=False):
        return with_deferred_resizes(lambda: original(**map_tensors(widened, arguments)))
