"""The results: a picture, and the masks as a COCO file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from examples.similar.outlining import Outline
from examples.similar.reading import Box, InputError
from examples.similar.searching import Search
from mylib import ops

OUTLINE_COLOUR = "magenta"
FILL_OPACITY = 40  # of 255


def draw(photo: Image.Image, marked: Box, found: Search, outlines: list[Outline]) -> Image.Image:
    zoom = max(1, 900 // max(photo.size))
    picture = photo.resize((photo.width * zoom, photo.height * zoom), Image.Resampling.BICUBIC)
    object_side = zoom * min(marked[2] - marked[0], marked[3] - marked[1])
    pen, line = ImageDraw.Draw(picture), max(2, min(max(picture.size) // 400, int(object_side) // 40))
    for outline in outlines:
        mask = outline.mask(zoom)
        inner = functional.pad(mask, [line] * 4).unfold(0, 2 * line + 1, 1).all(2).unfold(1, 2 * line + 1, 1).all(2)
        opacity = (255 * mask.byte()).masked_fill_(inner, FILL_OPACITY)
        picture.paste(OUTLINE_COLOUR, (outline.left * zoom, outline.top * zoom), Image.fromarray(opacity.numpy()))
    for box, score in zip((found.boxes * zoom).tolist(), found.scores.tolist(), strict=True):
        pen.rectangle(box, outline="lime", width=line // 2)
        corner = (max(box[0], 0) + 2 * line, max(box[1], 0) + line)
        pen.text(corner, f"{score:.2f}", "white", font_size=7 * line, stroke_width=line // 2, stroke_fill="black")
    pen.rectangle([zoom * value for value in marked], outline="orange", width=line)
    return picture


def as_coco(photo: Image.Image, name: str, found: Search, outlines: list[Outline]) -> dict[str, Any]:
    annotations: list[dict[str, Any]] = []
    canvas = torch.zeros(1, photo.height, photo.width, dtype=torch.bool)  # one for all: a photo may hold thousands
    for outline, score in zip(outlines, found.scores.tolist(), strict=True):
        part = canvas[:, outline.top : outline.top + outline.height, outline.left : outline.left + outline.width]
        part.copy_(outline.mask())
        (rle,), (x1, y1, x2, y2), area = ops.encode_rle(canvas), ops.masks_to_boxes(part)[0].tolist(), int(part.sum())
        part.zero_()
        annotations.append(
            {
                "id": len(annotations) + 1,
                "image_id": 1,
                "category_id": 1,
                "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
                "area": area,
                "bbox": [outline.left + x1, outline.top + y1, x2 - x1 + 1, y2 - y1 + 1] if area else [0, 0, 0, 0],
                "iscrowd": 0,
                "score": round(score, 4),
            }
        )
    return {
        "info": {"description": "Objects found and outlined by mylib's find_similar.py"},
        "images": [{"id": 1, "file_name": name, "width": photo.width, "height": photo.height}],
        "categories": [{"id": 1, "name": "like the marked object"}],
        "annotations": annotations,
    }


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def save_picture(picture: Image.Image, path: Path) -> None:
    with writing(path):
        picture.save(path)


def save_coco(dataset: dict[str, Any], path: Path) -> None:
    with writing(path):
        path.write_text(json.dumps(dataset) + "\n")
