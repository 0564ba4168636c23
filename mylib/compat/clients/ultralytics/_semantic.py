"""Semantic segmentation, where the original stores every class's scores at the image's size to take their argmax."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require, widened
from mylib.compat.clients.ultralytics._assembly import _Form, _letterbox

_TASK = "ultralytics.models.yolo.semantic"
_PIXELS_NEAR_A_TIE = 1e-4
_IGNORED = 255


def _scores_in(preds: Any) -> Tensor:
    scores = preds[0] if isinstance(preds, (tuple, list)) else preds
    require(isinstance(scores, Tensor) and scores.dim() == 4, "for an exported model that gives labels")
    float_dtype(scores)
    return scores.detach()


def _labels(scores: Tensor, size: Sequence[int], **route: Any) -> Tensor:
    """A single class is told from the background by its sign."""
    if scores.shape[-3] > 1:
        return ops.resize_argmax(scores, size, **route)
    return ops.resize_masks(scores.flatten(0, -3), size, **route).view(*scores.shape[:-3], *size)


def _predictions(sample: Sample, owner: type) -> Iterator[Arguments]:
    """The images are padded by nothing, by an even count, by an odd one and by a fraction."""
    images = [torch.zeros(*size, 3, dtype=torch.uint8).numpy() for size in ((16, 24), (24, 48), (40, 33), (19, 37))]
    for count, classes in ((3, None), (3, [2, 0]), (1, [0])):
        predictor: Any = object.__new__(owner)
        predictor.args, predictor.batch = SimpleNamespace(classes=classes), [list("abcd")]
        predictor.model = SimpleNamespace(names=dict(enumerate("xyz"[:count])))
        scores = sample.randn(4, count, 4, 6)
        yield {"self": predictor, "preds": scores, "img": sample.rand(4, 3, 16, 24), "orig_imgs": images}


@replaces(
    f"{_TASK}.predict",
    "SemanticSegmentationPredictor.postprocess",
    _predictions,
    flips=_PIXELS_NEAR_A_TIE,
    eager_only=True,
    keeps=["Results", "convert_torch2numpy_batch", "_class_map_dtype"],
)
def _predict(original: Original, self: Any, preds: Any, img: Tensor, orig_imgs: Any) -> list[Any]:
    from ultralytics.models.yolo.semantic import predict

    batch, canvas = _scores_in(preds).float(), img.shape[2:]
    images = orig_imgs if isinstance(orig_imgs, list) else predict.ops.convert_torch2numpy_batch(orig_imgs)[..., ::-1]
    paths, names, count = self.batch[0], self.model.names, max(batch.shape[1], 2)
    dtype, shown_as = self._class_map_dtype(count), None
    if self.args.classes is not None and len(names) > 1:
        every, chosen = (
            torch.arange(count, device=batch.device),
            torch.as_tensor(self.args.classes, device=batch.device),
        )
        shown_as = every.where(torch.isin(every, chosen), _IGNORED).to(dtype)
    results = []
    for index, (scores, image) in enumerate(zip(batch, images, strict=False)):
        size = image.shape[:2]
        labels = _labels(scores, size, via=canvas, crop=_letterbox(_Form(), canvas, size))
        labels = labels.to(dtype) if shown_as is None else shown_as.take(labels.long())
        path = paths[index] if isinstance(paths, list) else paths
        results.append(predict.Results(image, path=path, names=names, semantic_mask=labels))
    return results


def _validated_batches(sample: Sample, owner: type) -> Iterator[Arguments]:
    for count in (3, 1):
        validator: Any = object.__new__(owner)
        validator.nc, validator._semantic_target_shape = count, (13, 24)
        yield {"self": validator, "preds": sample.randn(2, count, 4, 6)}


@replaces(f"{_TASK}.val", "SemanticSegmentationValidator.postprocess", _validated_batches, flips=_PIXELS_NEAR_A_TIE)
def _validate(original: Original, self: Any, preds: Any) -> Tensor:
    scores = _scores_in(preds)
    require((self.nc > 1) == (scores.shape[1] > 1), "for a model and a data set of which only one has a single class")
    return _labels(widened(scores), self._semantic_target_shape).to(torch.int32)
