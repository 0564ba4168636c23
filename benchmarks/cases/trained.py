"""Models with trained weights, with and without `mylib.accelerate`.

The two SAMs are downloaded from the Hugging Face Hub. The YOLOs are trained here, on the tutorial's shapes, the first
time that they are needed.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mylib
from benchmarks.case import Benchmark, Case
from benchmarks.cases import yolo
from benchmarks.cases.models import with_and_without
from examples.detector.scenes import CLASSES, SIDE, draw_batch

WEIGHTS = Path("out/bench/weights")
_STEPS, _IMAGES_PER_STEP, _LEARNING_RATE = 400, 8, 4e-3
_PIXELS_NEAR_ZERO = 1e-4


def automatic_masks(name: str) -> Case:
    """From a grid of 64 points on a photo of 768 by 1024 pixels."""
    import transformers as hf
    from PIL import Image
    from skimage.data import astronaut

    pipeline = hf.pipeline("mask-generation", model=name, device="cpu")
    image = Image.fromarray(astronaut()).resize((1024, 768))

    def generate() -> Tensor:
        masks = pipeline(image, points_per_crop=8, points_per_batch=16)["masks"]
        return torch.stack([torch.as_tensor(mask) for mask in masks])

    def same_masks(ours: Tensor, expected: Tensor) -> str | None:
        if ours.shape != expected.shape:
            return f"{len(ours)} masks, expected {len(expected)}"
        flipped = int((ours != expected).sum())
        return f"{flipped} pixels differ" if flipped > _PIXELS_NEAR_ZERO * int(expected.sum()) else None

    steps = "post_process_masks", "filter_masks", "post_process_for_mask_generation"
    case = with_and_without(generate, [(pipeline.image_processor, step) for step in steps])
    return replace(case, check=same_masks, quality=lambda masks: f"{len(masks)} masks, {int(masks.sum()):,} pixels")


def mosaics(images: int, tiles: int, generator: torch.Generator) -> dict[str, Any]:
    """A batch as ultralytics' data loaders give it. Each image is a square of `tiles` by `tiles` pictures."""
    pictures, side = draw_batch(images * tiles**2, generator), tiles * SIDE

    def joined(parts: Tensor) -> Tensor:
        return (
            parts.view(images, tiles, tiles, -1, SIDE, SIDE).permute(0, 3, 1, 4, 2, 5).reshape(images, -1, side, side)
        )

    valid, place = pictures.valid.view(images, -1), torch.arange(images * tiles**2)
    corners = pictures.boxes + SIDE * torch.stack([place % tiles, place // tiles % tiles], 1).repeat(1, 2)[:, None]
    corners = corners[pictures.valid] / side
    numbers = valid.cumsum(1).view_as(pictures.valid)[..., None, None]
    return {
        "img": (255 * joined(pictures.images)).byte(),
        "batch_idx": valid.nonzero()[:, 0].float(),
        "cls": pictures.labels[pictures.valid][:, None].float(),
        "bboxes": torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1),
        "masks": joined((pictures.masks * numbers).amax(1))[:, 0, 2::4, 2::4],
        "ori_shape": [(side, side)] * images,
        "ratio_pad": [((1.0, 1.0), (0, 0))] * images,
        "im_file": [f"{image}.jpg" for image in range(images)],
    }


def train(model: Any) -> None:
    generator, optimiser = torch.Generator().manual_seed(0), torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, total_steps=_STEPS, pct_start=0.15)
    model.train().requires_grad_()
    with mylib.accelerate():
        for step in range(_STEPS):
            batch = mosaics(_IMAGES_PER_STEP, 2, generator)
            optimiser.zero_grad()
            model(batch | {"img": batch["img"] / 255})[0].sum().backward()
            optimiser.step()
            schedule.step()
            if step % (_STEPS // 10) == 0:
                print(".", end="", file=sys.stderr, flush=True)


def validation(file: str, validator: str) -> Case:
    """Of eight new images of 320 pixels, with about 45 objects each."""
    setting = yolo.Setting(file, validator, side=5 * SIDE, classes=len(CLASSES))
    model, weights = setting.untrained().model, WEIGHTS / Path(file).with_suffix(".pt")
    if not weights.exists():
        train(model)
        weights.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    case = yolo.validation_of(setting, model, mosaics(8, 5, torch.Generator().manual_seed(1)))

    def mean_precision(metrics: Tensor) -> str:
        """Boxes and then masks each have a precision, a recall, an mAP at an IoU of 0.5, and that from 0.5 to 0.95."""
        return ", ".join(f"{kind} mAP {value:.4f}" for kind, value in zip(("box", "mask"), metrics[3::4], strict=False))

    return replace(case, quality=mean_precision)


_BUILDERS = {
    "sam2.1-hiera-tiny": partial(automatic_masks, "facebook/sam2.1-hiera-tiny"),
    "sam-vit-base": partial(automatic_masks, "facebook/sam-vit-base"),
    "yolo11n-seg-validate": partial(validation, "yolo11n-seg.yaml", yolo.YOLO_SEG.validator),
    "yolo26n-validate": partial(validation, "yolo26n.yaml", yolo.YOLO.validator),
}
BENCHMARKS = [
    Benchmark(f"trained/{name}", build, against="unswitched", cpu_only=True) for name, build in _BUILDERS.items()
]
