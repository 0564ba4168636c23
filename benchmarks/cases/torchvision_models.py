"""torchvision's detectors at their default thresholds, with and without `mylib.accelerate`.

Their weights are random. In predictions, the outputs of the heads are moved to those of a trained model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model
from torchvision.models.detection import roi_heads
from torchvision.ops import box_iou

from benchmarks.case import Case, Stage
from benchmarks.cases.models import gradients_of, whole_models, with_and_without
from scenes.boxes import random_boxes
from scenes.models import calibrated, photo

_OBJECTS, _CLASSES = 12, 91
_SIDE = 448  # for the ResNets, which take many seconds at their usual 800 pixels


def trained_head(anchors: Tensor, truth: Tensor, coder: Any) -> tuple[Tensor, Tensor]:
    """Logits [N, classes] that grow with an anchor's overlap with an object, and codes [N, 4] that lead near it."""
    overlap, owner = box_iou(truth, anchors).max(0)
    logits = torch.randn(len(anchors), _CLASSES) - 9
    logits[torch.arange(len(anchors)), 1 + 7 * owner] += 18 * overlap
    codes = coder.encode_single(truth[owner], anchors) * (overlap[:, None] > 0.3)
    return logits, codes.nan_to_num(0, 0, 0) + 0.04 * torch.tensor(coder.weights) * torch.randn(len(anchors), 4)


def against_the_background(logits: Tensor) -> Tensor:
    return logits.index_fill(1, torch.tensor(0), 0)


def move_outputs(head: nn.Module, parts: Callable[[Any], list[Tensor]], wanted: Callable[[Any], list[Tensor]]) -> None:
    """From now on, adds to each part of the head's output what takes it to the wanted value on the first call."""
    offsets: list[Tensor] = []

    def move(module: nn.Module, inputs: Any, outputs: Any) -> None:
        if not offsets:
            offsets.extend(goal - part for goal, part in zip(wanted(outputs), parts(outputs), strict=True))
        for part, offset in zip(parts(outputs), offsets, strict=True):
            part.add_(offset)

    head.register_forward_hook(move)


def anchors_of(model: Any, generator: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    """The anchors, and objects in the resized image."""
    images = model.transform(image)[0]
    side = images.image_sizes[0][0]
    anchors = generator(images, list(model.backbone(images.tensors).values()))[0]
    return anchors, random_boxes(_OBJECTS, side, side, (side / 16, side / 2))


def act_trained_in_one_stage(model: Any, image: Tensor) -> None:
    logits, codes = trained_head(*anchors_of(model, model.anchor_generator, image), model.box_coder)
    wanted = [against_the_background(logits) if type(model).__name__ == "SSD" else logits, codes]
    move_outputs(model.head, lambda head: [head["cls_logits"], head["bbox_regression"]], lambda head: wanted)


def act_trained_in_two_stages(model: Any, image: Tensor) -> None:
    anchors, truth = anchors_of(model, model.rpn.anchor_generator, image)
    proposals: list[Tensor] = []

    def of_the_rpn(outputs: tuple[list[Tensor], list[Tensor]]) -> list[Tensor]:
        logits, codes = trained_head(anchors, truth, model.rpn.box_coder)
        counts = [level.numel() for level in outputs[0]]
        flat = *logits.amax(1).split(counts), *codes.split(counts)
        levels = zip(flat, [*outputs[0], *outputs[1]], strict=True)
        return [values.view(*level.shape[2:], -1).permute(2, 0, 1).contiguous() for values, level in levels]

    def of_the_box_head(outputs: Any) -> list[Tensor]:
        logits, codes = trained_head(proposals[0], truth, model.roi_heads.box_coder)
        return [against_the_background(logits), codes.repeat(1, _CLASSES)]

    move_outputs(model.rpn.head, lambda outputs: [*outputs[0], *outputs[1]], of_the_rpn)
    model.roi_heads.register_forward_pre_hook(lambda module, inputs: proposals.extend([] if proposals else inputs[1]))
    move_outputs(model.roi_heads.box_predictor, list, of_the_box_head)


def stages_of(model: Any) -> list[Stage]:
    """All but the networks and the preparation of the image."""
    if hasattr(model, "rpn"):
        rpn, heads = model.rpn, model.roi_heads
        names = {
            rpn.anchor_generator: "forward",
            rpn.box_coder: "decode encode",
            rpn: "filter_proposals assign_targets_to_anchors compute_loss",
            heads: "select_training_samples postprocess_detections",
            roi_heads: "fastrcnn_loss maskrcnn_loss maskrcnn_inference",
        } | dict.fromkeys(filter(None, (heads.box_roi_pool, heads.mask_roi_pool)), "forward")
    else:
        names = {model.anchor_generator: "forward", model: "postprocess_detections compute_loss"}
    return [(owner, name) for owner in names for name in names[owner].split()] + [(model.transform, "postprocess")]


@torch.no_grad()
def prediction(name: str, **options: int) -> Case:
    model, image = calibrated(get_model(name, weights_backbone=None, **options), 192), photo(640)
    (act_trained_in_two_stages if hasattr(model, "rpn") else act_trained_in_one_stage)(model, image)
    return with_and_without(lambda: model(image)[0]["scores"], stages_of(model))


def training_step(name: str, side: int = 320) -> Case:
    model, image = get_model(name, weights_backbone=None, min_size=side).train(), photo(side)
    boxes, pixels = random_boxes(_OBJECTS, side, side, (side / 16, side / 2)), torch.arange(side)
    x1, y1, x2, y2 = boxes.T[..., None, None]
    masks = (pixels >= x1) & (pixels < x2) & (pixels[:, None] >= y1) & (pixels[:, None] < y2)
    target = {"boxes": boxes, "labels": 1 + 7 * torch.arange(_OBJECTS)}
    target |= {"masks": masks.byte()} if name.startswith("mask") else {}

    def step() -> Tensor:
        torch.manual_seed(0)  # of the sampling of anchors and proposals
        return gradients_of(torch.stack(list(model(list(image), [target]).values())).sum(), model)

    return with_and_without(step, stages_of(model), train=True)


BENCHMARKS = whole_models(
    {
        "faster-r-cnn-resnet50": partial(prediction, "fasterrcnn_resnet50_fpn", min_size=_SIDE),
        "faster-r-cnn-mobilenet": partial(prediction, "fasterrcnn_mobilenet_v3_large_fpn"),
        "mask-r-cnn-resnet50": partial(prediction, "maskrcnn_resnet50_fpn", min_size=_SIDE),
        "retinanet-resnet50": partial(prediction, "retinanet_resnet50_fpn", min_size=_SIDE),
        "ssdlite": partial(prediction, "ssdlite320_mobilenet_v3_large"),
        "train-faster-r-cnn-mobilenet": partial(training_step, "fasterrcnn_mobilenet_v3_large_fpn", 800),
        "train-mask-r-cnn-resnet50": partial(training_step, "maskrcnn_resnet50_fpn"),
        "train-retinanet-resnet50": partial(training_step, "retinanet_resnet50_fpn"),
    }
)
