"""Instance masks from prototypes. Releases differ in how they crop, so a few tiny calls find out which form this is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require, widened

_OPS = "ultralytics.utils.ops"
_PIXELS_PER_PROTOTYPE = 4
_PIXELS_NEAR_ZERO = 1e-5
_FEW_MASKS = 50


class _Form(NamedTuple):
    """How a release differs from the newest."""

    crops_first: bool = False
    """`process_mask` crops the prototypes' grid, and then enlarges it."""
    cuts_whole_prototypes: bool = False
    """`process_mask_native` cuts the padding off on the prototypes' grid."""
    rounds_the_padding: bool = False
    """It rounds the padding, not the size of the image inside it."""
    rounds_boxes: bool = False
    """On a CPU, fewer than `_FEW_MASKS` are cropped by slicing at rounded coordinates."""
    wraps_boxes: bool = False
    """A negative one then counts from the far edge."""


_FROM_8_4_175 = _Form()
_FROM_8_4_93 = _FROM_8_4_175._replace(cuts_whole_prototypes=True)
_FROM_8_4_83 = _FROM_8_4_93._replace(crops_first=True)
_FROM_8_4_34 = _FROM_8_4_83._replace(rounds_boxes=True)
_FROM_8_4_27 = _FROM_8_4_34._replace(wraps_boxes=True)
_FROM_8_4_0 = _FROM_8_4_27._replace(rounds_the_padding=True)
_FORMS = [_FROM_8_4_175, _FROM_8_4_93, _FROM_8_4_83, _FROM_8_4_34, _FROM_8_4_27, _FROM_8_4_0]
# Each gets its function's form, once that is known. torch.compile would not see a second item come into a shared one.
_of_process_mask: list[_Form] = []
_of_process_mask_native: list[_Form] = []


def _prototypes(sample: Sample, owner: Any) -> Iterator[Arguments]:
    """The shapes pad the input by nothing, by whole and half prototypes, by an odd count and by a fraction."""
    shapes = [(32, 48), (36, 72), (42, 72), (47, 72), (40, 41), (8, 12), (40, 72), (38, 72)]
    for index, (shape, count) in enumerate(zip(shapes, [4] * 6 + [_FEW_MASKS - 1, _FEW_MASKS], strict=True)):
        yield {
            "protos": sample.randn(3, 8, 12),
            "masks_in": sample.randn(count, 3),
            "bboxes": sample.boxes(count, max(shape)) - 0.1 * max(shape),
            "shape": shape,
            "upsample": index % 2 == 0,
        }


def _installed_form(known: list[_Form], original: Original, compute: Callable[..., Tensor], *names: str) -> _Form:
    """The one that comes nearest. The probe, during which this is first asked, then tells whether that is enough."""
    if not known:
        keys = ("protos", "masks_in", "bboxes", "shape", *names)
        calls = [{key: call[key] for key in keys} for call in _prototypes(Sample(), None)]
        wanted = [original(**call) for call in calls]

        def wrong_pixels(form: _Form) -> int:
            return sum(int((compute(form, **call) != masks).sum()) for call, masks in zip(calls, wanted, strict=True))

        known.append(min(_FORMS, key=wrong_pixels))
    return known[0]


def _require_covered(protos: Tensor, coefficients: Tensor, boxes: Tensor, shape: Sequence[int]) -> None:
    require(float_dtype(coefficients) != torch.float64, "for float64 coefficients")
    require(
        protos.dim() == 3 and len(shape) == 2, "for prototypes that are not [C, h, w], or a size that is not (H, W)"
    )
    require(boxes.shape == (len(coefficients), 4), "for boxes that do not fit the coefficients")


@replaces(_OPS, "process_mask", _prototypes, flips=_PIXELS_NEAR_ZERO)
def _process_mask(
    original: Original, protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], upsample: bool
) -> Tensor:
    _require_covered(protos, masks_in, bboxes, shape)
    form = _installed_form(_of_process_mask, original, _in_the_input, "upsample")
    return _in_the_input(form, protos, masks_in, bboxes, shape, upsample).view(torch.uint8)


def _in_the_input(
    form: _Form, protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], upsample: bool
) -> Tensor:
    if upsample and not form.crops_first:
        return _assembled(form, protos, masks_in, bboxes, shape)
    rows, columns = grid = protos.shape[1:]
    boxes = bboxes * bboxes.new_tensor([columns / shape[1], rows / shape[0]] * 2, dtype=torch.float32)
    if upsample:
        return ops.resize_masks(_assembled(form, protos, masks_in, boxes, grid, threshold=None), shape)
    return _assembled(form, protos, masks_in, boxes, grid)


@replaces(_OPS, "process_mask_native", _prototypes, flips=_PIXELS_NEAR_ZERO)
def _process_mask_native(
    original: Original, protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int]
) -> Tensor:
    _require_covered(protos, masks_in, bboxes, shape)
    form = _installed_form(_of_process_mask_native, original, _in_the_image)
    return _in_the_image(form, protos, masks_in, bboxes, shape).view(torch.uint8)


def _in_the_image(form: _Form, protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int]) -> Tensor:
    grid, via = list(protos.shape[1:]), None
    if not form.cuts_whole_prototypes:
        # The padding was added to the network's input. It is cut off on the coarsest grid that has lines at its edges.
        padded = [_PIXELS_PER_PROTOTYPE * side for side in grid]
        window = _letterbox(form, padded, shape)
        cell = next(cell for cell in (4, 2, 1) if all(length % cell == 0 for length in window))
        if cell != _PIXELS_PER_PROTOTYPE:
            grid = via = [side // cell for side in padded]
    return _assembled(form, protos, masks_in, bboxes, shape, via=via, crop=_letterbox(form, grid, shape))


def _letterbox(form: _Form, canvas: Sequence[int], image: Sequence[int]) -> list[int]:
    """The (top, left, height, width) of an image that is scaled to fit a canvas, and centred on it."""
    scale = min(outer / inner for outer, inner in zip(canvas, image, strict=True))
    starts, lengths = [], []
    for outer, inner in zip(canvas, image, strict=True):
        margin = (outer - (inner * scale if form.rounds_the_padding else max(round(inner * scale), 1))) / 2
        before, after = round(margin - 0.1), round(margin + 0.1)  # the odd pixel goes to the far side
        starts.append(before)
        lengths.append(outer - before - after)
    return starts + lengths


def _assembled(
    form: _Form, protos: Tensor, coefficients: Tensor, boxes: Tensor, size: Sequence[int], **options: Any
) -> Tensor:
    if form.rounds_boxes and len(boxes) < _FEW_MASKS and not protos.is_cuda:
        boxes = widened(boxes).round()
        if form.wraps_boxes:
            boxes = boxes.where(boxes >= 0, boxes + boxes.new_tensor([size[1], size[0]] * 2))
    return ops.assemble_masks(protos.float(), widened(coefficients), boxes, size, **options)
