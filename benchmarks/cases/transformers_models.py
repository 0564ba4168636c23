"""Models of transformers and their processors at default thresholds, with and without `mylib.accelerate`.

Their weights are random, so the processors of segmenters get outputs like those of a trained model in their place.
"""

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.case import Case, Stage
from benchmarks.cases.models import gradients_of, whole_models, with_and_without
from scenes.boxes import random_boxes
from scenes.models import ellipses, photo, sam_pipeline

_OBJECTS, _PHOTO_SIZE = 12, (768, 1024)


def areas(labels: Tensor) -> Tensor:
    """Stands for a label map, of which rounding may change a few pixels."""
    return torch.bincount(labels.flatten().long() + 1).float()


def attention_of(model: Any) -> list[Stage]:
    source = sys.modules[type(model).__module__]
    if hasattr(source, "MultiScaleDeformableAttention"):
        return [(source.MultiScaleDeformableAttention, "forward")]
    holders = [(module, "ms_deformable_attn_core") for module in model.modules()]
    places = [*holders, (source, "multi_scale_deformable_attention"), (source, "multi_scale_deformable_attention_v2")]
    return [(owner, name) for owner, name in places if hasattr(owner, name)]


def detector(family: str) -> Any:
    import transformers as hf

    options: dict[str, Any] = {"num_labels": 80}
    if family == "DeformableDetr":
        options["backbone_config"] = hf.ResNetConfig.from_dict({"out_indices": [2, 3, 4]})
    return getattr(hf, f"{family}ForObjectDetection")(getattr(hf, f"{family}Config")(**options))


def detection(family: str) -> Case:
    import transformers as hf

    model, image = detector(family).eval(), photo(640)
    processor = hf.DeformableDetrImageProcessor() if family == "DeformableDetr" else hf.RTDetrImageProcessor()

    def predict() -> Tensor:
        outputs = model(pixel_values=image)
        processor.post_process_object_detection(outputs, target_sizes=[_PHOTO_SIZE])
        return outputs.logits

    return with_and_without(predict, [*attention_of(model), (processor, "post_process_object_detection")])


def detection_training(family: str) -> Case:
    model, image, corners = detector(family).train(), photo(320), random_boxes(_OBJECTS, 1, 1, (1 / 16, 1 / 2))
    boxes = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)
    labels = [{"class_labels": 6 * torch.arange(_OBJECTS), "boxes": boxes}]
    losses = SimpleNamespace(compute=model.loss_function)
    model.loss_function = lambda *args, **kwargs: losses.compute(*args, **kwargs)

    def step() -> Tensor:
        torch.manual_seed(0)  # of the noisy copies of the objects
        return gradients_of(model(pixel_values=image, labels=labels).loss, model)

    return with_and_without(step, [*attention_of(model), (losses, "compute")], train=True)


def segformer() -> Case:
    import transformers as hf

    model, image = (
        hf.SegformerForSemanticSegmentation(hf.SegformerConfig.from_dict({"num_labels": 150})).eval(),
        photo(512),
    )
    trained = SimpleNamespace(logits=interpolate(3 * torch.randn(1, 150, 8, 8), 128, mode="bicubic"))
    processor: Any = hf.SegformerImageProcessor()

    def predict() -> Tensor:
        model(pixel_values=image)
        return areas(processor.post_process_semantic_segmentation(trained, [_PHOTO_SIZE])[0])

    return with_and_without(predict, [(processor, "post_process_semantic_segmentation")])


def mask2former_with_swin_tiny(classes: int) -> Any:
    import transformers as hf

    swin = hf.SwinConfig.from_dict({"out_indices": [1, 2, 3, 4]})
    config = hf.Mask2FormerConfig(backbone_config=swin)
    config.num_labels = classes
    return hf.Mask2FormerForUniversalSegmentation(config)


def mask2former(task: str, classes: int) -> Case:
    import transformers as hf

    model, image, processor = mask2former_with_swin_tiny(classes).eval(), photo(384), hf.Mask2FormerImageProcessor()
    logits = torch.randn(1, 100, classes + 1)
    logits[0, torch.arange(100), torch.where(torch.arange(100) < _OBJECTS, 6 * torch.arange(100), classes)] += 10
    trained = SimpleNamespace(class_queries_logits=logits, masks_queries_logits=ellipses(100, 96, 20)[None])
    name = f"post_process_{task}_segmentation"
    options: dict[str, Any] = {"label_ids_to_fuse": set()} if task == "panoptic" else {}

    def predict() -> Tensor:
        model(pixel_values=image)
        result = getattr(processor, name)(trained, target_sizes=[_PHOTO_SIZE], **options)[0]
        return areas(result if task == "semantic" else result["segmentation"])

    return with_and_without(predict, [*attention_of(model), (processor, name)])


def mask2former_training() -> Case:
    model, image = mask2former_with_swin_tiny(80).train(), photo(384)
    labels = {"mask_labels": [(ellipses(_OBJECTS, 384, 1) > 0).float()], "class_labels": [6 * torch.arange(_OBJECTS)]}

    def step() -> Tensor:
        torch.manual_seed(0)  # of the points
        return gradients_of(model(pixel_values=image, **labels).loss, model)

    return with_and_without(step, [*attention_of(model), (model, "get_loss_dict")], train=True)


def sam_prompts() -> Case:
    from PIL import Image
    from skimage.data import astronaut

    pipeline, image = sam_pipeline(16), Image.fromarray(astronaut()).resize(_PHOTO_SIZE[::-1])
    names = "post_process_masks", "filter_masks", "post_process_for_mask_generation"
    return with_and_without(
        lambda: pipeline(image, points_per_crop=4, points_per_batch=16)["scores"],
        [(pipeline.image_processor, name) for name in names],
    )


BENCHMARKS = whole_models(
    {
        "deformable-detr": partial(detection, "DeformableDetr"),
        "rt-detr": partial(detection, "RTDetr"),
        "rt-detr-v2": partial(detection, "RTDetrV2"),
        "d-fine": partial(detection, "DFine"),
        "segformer-b0": segformer,
        "mask2former-semantic": partial(mask2former, "semantic", 150),
        "mask2former-instance": partial(mask2former, "instance", 80),
        "mask2former-panoptic": partial(mask2former, "panoptic", 133),
        "sam-prompts": sam_prompts,
        "train-rt-detr-v2": partial(detection_training, "RTDetrV2"),
        "train-d-fine": partial(detection_training, "DFine"),
        "train-mask2former": mask2former_training,
    }
)
