"""COCO's files for the truth and the detections, their mAP by pycocotools, and a picture."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from examples.detector.scenes import CLASSES, SIDE, Batch
from mylib import ops

Found = tuple[Tensor, Tensor, Tensor, Tensor]  # one image's boxes, scores, labels and masks
COLOURS = ((255, 80, 80), (80, 255, 80), (90, 160, 255))
ZOOM, LEAST_SCORE_SHOWN = 4, 0.4


def _objects(image: int, boxes: Tensor, labels: Tensor, masks: Tensor) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image,
            "category_id": label,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
        }
        for (x1, y1, x2, y2), label, rle in zip(boxes.tolist(), labels.tolist(), ops.encode_rle(masks), strict=True)
    ]


def write_truth(batch: Batch, path: Path) -> None:
    annotations: list[dict[str, Any]] = []
    for image, (_, boxes, labels, valid, masks) in enumerate(zip(*batch, strict=True)):
        for row, mask in zip(_objects(image, boxes[valid], labels[valid], masks[valid]), masks[valid], strict=True):
            annotations.append(row | {"id": len(annotations) + 1, "area": int(mask.sum()), "iscrowd": 0})
    images = [{"id": image, "width": SIDE, "height": SIDE} for image in range(len(batch.images))]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    path.write_text(json.dumps({"info": {}, "images": images, "categories": categories, "annotations": annotations}))


def write_detections(found: list[Found], path: Path) -> None:
    rows = [
        row | {"score": score}
        for image, (boxes, scores, labels, masks) in enumerate(found)
        for row, score in zip(_objects(image, boxes, labels, masks), scores.tolist(), strict=True)
        if row["category_id"] >= 0
    ]
    path.write_text(json.dumps(rows))


def mean_average_precision(truth: Path, detections: Path, kind: str) -> float:
    """`kind` is "bbox" or "segm". It is averaged over IoU thresholds from 0.5 to 0.95."""
    if not (rows := json.loads(detections.read_text())):
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates each step
        dataset = COCO(truth)
        evaluation = COCOeval(dataset, dataset.loadRes(rows), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def draw(images: Tensor, found: list[Found]) -> Image.Image:
    """Four pictures to a row."""
    side = ZOOM * SIDE
    sheet = Image.new("RGB", (4 * side, (len(images) + 3) // 4 * side))
    for index, (image, (boxes, scores, labels, masks)) in enumerate(zip(images, found, strict=False)):
        pixels = (255 * image).to(torch.uint8).permute(1, 2, 0).numpy()
        picture = Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)
        pen, shown = ImageDraw.Draw(picture), scores > LEAST_SCORE_SHOWN
        outlines = ops.masks_to_polygons(masks[shown])
        for box, score, label, polygons in zip(ZOOM * boxes[shown], scores, labels, outlines, strict=False):
            for polygon in polygons:
                pen.polygon([ZOOM * value for value in polygon], outline="white")
            pen.rectangle(box.tolist(), outline=COLOURS[label], width=2)
            pen.text((float(box[0]), max(float(box[1]) - 13, 0)), f"{CLASSES[label]} {score:.2f}", COLOURS[label])
        sheet.paste(picture, (index % 4 * side, index // 4 * side))
    return sheet
