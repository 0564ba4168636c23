"""Whole predictions, validations and training steps of ultralytics' models, with and without `mylib.accelerate`.

The networks are YOLO11n, YOLO26n and RT-DETR-l with random weights. Thresholds are the defaults.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Benchmark, Case, Stage, Target, difference
from benchmarks.cases._yolo_scene import Scene
from benchmarks.cases.models import gradients_of, with_and_without
from scenes.ultralytics import import_ultralytics

_PIXELS_NEAR_ZERO = 1e-5


@dataclass(frozen=True)
class Setting:
    file: str
    validator: str
    side: int = 640
    objects: int = 14
    classes: int = 80
    object_sides: tuple[float, float] = (0.04, 0.5)
    """As shares of the image's side."""

    def untrained(self) -> Any:
        models = import_ultralytics("models")
        wrapper = (models.YOLO if self.file.startswith("yolo") else models.RTDETR)(self.file)
        wrapper.model = type(wrapper.model)(self.file, nc=self.classes, verbose=False)
        wrapper.model.args, wrapper.model.nc = import_ultralytics("cfg").get_cfg(), self.classes
        wrapper.model.task = wrapper.task
        return wrapper

    def build(self) -> tuple[Any, Scene]:
        wrapper = self.untrained()
        scene = Scene(self.objects, self.classes, self.object_sides, rotated=wrapper.task == "obb")
        _calibrate(wrapper.model)
        if self.file.startswith("yolo11"):  # The others have no NMS, whose work would depend on the scores.
            scene.teach(wrapper.model.model[-1])
        return wrapper, scene


YOLO = Setting("yolo11n.yaml", "yolo.detect.DetectionValidator")
YOLO_SEG = Setting("yolo11n-seg.yaml", "yolo.segment.SegmentationValidator")
YOLO_OBB = Setting("yolo11n-obb.yaml", "yolo.obb.OBBValidator", 1024, 100, 15, (0.014, 0.07))
YOLO26, YOLO26_SEG = replace(YOLO, file="yolo26n.yaml"), replace(YOLO_SEG, file="yolo26n-seg.yaml")
RT_DETR = Setting("rtdetr-l.yaml", "rtdetr.RTDETRValidator")


def _calibrate(model: nn.Module) -> None:
    """Sets the batch norms' statistics, without which random weights give features that vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.rand(2, 3, 160, 160))


def _stages(owner: object, *names: str) -> list[Stage]:
    """With RT-DETR's sampling, which the other models never call."""
    sampling = import_ultralytics("nn.modules.transformer"), "multi_scale_deformable_attn_pytorch"
    return [sampling, *((owner, name) for name in names if hasattr(owner, name))]


def prediction(setting: Setting, photo: tuple[int, int] = (480, 640), **options: Any) -> Case:
    model, image = setting.build()[0], torch.randint(256, (*photo, 3), dtype=torch.uint8).numpy()

    def predict() -> list[Tensor]:
        (found,) = model.predict(image, imgsz=setting.side, device="cpu", verbose=False, **options)
        return [part.data for part in (found.boxes, found.obb, found.masks) if part is not None]

    def same_detections(ours: list[Tensor], expected: list[Tensor]) -> str | None:
        if detail := difference(ours[0], expected[0]):
            return detail
        flipped = sum(int((masks != wanted).sum()) for masks, wanted in zip(ours[1:], expected[1:], strict=True))
        return f"{flipped} pixels differ" if flipped > _PIXELS_NEAR_ZERO * expected[-1].numel() else None

    threads = torch.get_num_threads()
    predict()
    torch.set_num_threads(threads)  # the first prediction chooses a number of its own
    return replace(with_and_without(predict, _stages(model.predictor, "postprocess")), check=same_detections)


def validation(setting: Setting, images: int = 2) -> Case:
    wrapper, scene = setting.build()
    return validation_of(setting, wrapper.model, scene.batch(images, setting.side))


def validation_of(setting: Setting, model: Any, batch: dict[str, Any]) -> Case:
    """One batch, from its pixels to the metrics. Files are not read."""
    model = model.eval().fuse(verbose=False)
    module, _, name = setting.validator.rpartition(".")
    options = {"imgsz": setting.side, "plots": False}
    validator = getattr(import_ultralytics(f"models.{module}"), name)(
        save_dir=Path(tempfile.gettempdir()), args=options
    )
    validator.device, validator.data = torch.device("cpu"), {}

    @torch.inference_mode()
    def validate() -> Tensor:
        validator.init_metrics(model)
        prepared = validator.preprocess(dict(batch))
        validator.update_metrics(validator.postprocess(model(prepared["img"])), prepared)
        return torch.tensor(list(validator.get_stats().values()))

    return with_and_without(validate, _stages(validator, "postprocess", "_process_batch"))


def training_step(setting: Setting, images: int = 2) -> Case:
    """The forward pass, the loss and the backward pass."""
    wrapper, scene = setting.build()
    model, batch = wrapper.model.train().requires_grad_(), scene.batch(images, setting.side)
    batch["img"] = batch["img"] / 255

    def step() -> Tensor:
        torch.manual_seed(0)  # RT-DETR draws noisy queries
        return gradients_of(model(batch)[0].sum(), model)

    loss = model.criterion = model.init_criterion()
    stages = _stages(loss, "loss", "_get_loss_bbox")
    stages += [(getattr(loss, head), "loss") for head in ("one2many", "one2one") if hasattr(loss, head)]
    stages += [(loss.matcher, "forward")] if hasattr(loss, "matcher") else []
    return with_and_without(step, stages, train=True)


_CASES: dict[str, Callable[[], Case]] = {
    "yolo-predict": partial(prediction, YOLO),
    "yolo-validate": partial(validation, YOLO),
    "yolo-train": partial(training_step, YOLO),
    "yolo-seg-predict": partial(prediction, YOLO_SEG),
    "yolo-seg-predict-retina": partial(prediction, YOLO_SEG, (1440, 1920), retina_masks=True),
    "yolo-seg-validate": partial(validation, YOLO_SEG),
    "yolo-seg-train": partial(training_step, YOLO_SEG),
    "yolo-obb-predict": partial(prediction, YOLO_OBB, (1024, 1024)),
    "yolo-obb-validate": partial(validation, YOLO_OBB, 1),
    "yolo-obb-train": partial(training_step, YOLO_OBB, 1),
    "yolo26-predict": partial(prediction, YOLO26),
    "yolo26-train": partial(training_step, YOLO26),
    "yolo26-seg-train": partial(training_step, YOLO26_SEG),
    "rt-detr-predict": partial(prediction, RT_DETR),
    "rt-detr-validate": partial(validation, RT_DETR, 1),
    "rt-detr-train": partial(training_step, replace(RT_DETR, side=320), 1),
}
_TARGETS = {"yolo-seg-predict-retina": Target(1.5), "yolo-obb-validate": Target(2.5)}
BENCHMARKS = [
    Benchmark(f"ultralytics/{name}", build, _TARGETS.get(name, Target()), against="unswitched", cpu_only=True)
    for name, build in _CASES.items()
]
