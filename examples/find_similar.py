"""Finds every object in a photo that looks like a marked one.

Windows of several sizes slide over the photo. roi_align pools each one's oriented gradients to 7×7, their correlation
with the marked object's is its score, and nms keeps the best window of each object. With no arguments it finds the
coins in scikit-image's `coins` photo.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

import mylib

Box = tuple[float, float, float, float]

COIN: Box = (190, 25, 242, 77)
ORIENTATIONS, BINS = 16, 7
WINDOW_SCALES = [1.12**step for step in range(-3, 5)]
STEPS_PER_SIDE = 14  # a window moves by half a bin
WORKING_SIDE = 64  # a photo is shrunk until the marked object is about this large
SMALLEST_SIDE = 8
WINDOWS_PER_CALL = 4096
MOST_WINDOWS_TO_COMPARE = 300_000  # beyond this, waiting for torchvision takes minutes


class InputError(Exception):
    """Something that the user can mend."""


@dataclass
class Search:
    boxes: Tensor
    scores: Tensor
    windows: int
    operator_seconds: float


def upright(stored: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(stored)
    except SyntaxError:  # a viewer ignores damaged EXIF data; damaged pixels raise again
        return stored.copy()


def why_unknown(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(12)
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "it is a HEIC photo, which Pillow cannot decode; export it as JPEG"
    return "it is not in a known image format, such as PNG or JPEG" if start else "it is empty"


def read_photo(path: Path) -> Image.Image:
    """The photo in RGB, as a viewer shows it: turned upright, and on white where it is transparent."""
    try:
        # Given a path, Pillow maps a raw TIFF into memory and scrambles one that is stored on its side.
        with path.open("rb") as file, Image.open(file) as stored:
            photo = upright(stored)
    except UnidentifiedImageError:
        raise InputError(f"cannot read {path}: {why_unknown(path)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if photo.mode.startswith(("I", "F")):  # Pillow would clip these deep greys at 255
        values = np.nan_to_num(np.asarray(photo, dtype=np.float64), posinf=0, neginf=0)
        photo = Image.fromarray(np.rint(255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")


def read_box(words: list[str], photo: Image.Image) -> Box:
    text = " ".join(words)
    try:
        x1, y1, x2, y2 = map(float, text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise InputError(f"--box must be four numbers, left top right bottom, got {text!r}") from None
    if not (x1 < x2 and y1 < y2):
        raise InputError(f"--box is left top right bottom, with left < right and top < bottom, got {text!r}")
    if x1 < 0 or y1 < 0 or x2 > photo.width or y2 > photo.height:
        raise InputError(f"--box {text} leaves the photo, which is {photo.width} wide and {photo.height} high")
    if min(x2 - x1, y2 - y1) < SMALLEST_SIDE:
        raise InputError(f"--box is in pixels and must be at least {SMALLEST_SIDE} wide and high, got {text!r}")
    return x1, y1, x2, y2


def blur(maps: Tensor, sigma: float) -> Tensor:
    radius, channels = math.ceil(2.5 * sigma), maps.shape[1]
    taps = torch.arange(-radius, radius + 1).div(sigma).square().mul(-0.5).softmax(0).expand(channels, 1, 1, -1)
    padded = functional.pad(maps, [radius] * 4, mode="replicate")
    return torch.conv2d(torch.conv2d(padded, taps, groups=channels), taps.mT, groups=channels)


def oriented_gradients(photo: Image.Image, bin_side: float) -> Tensor:
    """[1, 16, H, W]: the strength of the edges that face each direction."""
    grey = blur(torch.from_numpy(np.array(photo.convert("L"))).float()[None, None], bin_side / 6)
    down, right = torch.gradient(grey, dim=(2, 3))
    directions = torch.arange(ORIENTATIONS).view(1, -1, 1, 1) * (2 * math.pi / ORIENTATIONS)
    facing = (torch.atan2(down, right) - directions).cos().clamp(min=0) ** 8
    return blur(torch.hypot(down, right) * facing, bin_side / 4).contiguous(memory_format=torch.channels_last)


def sliding_windows(marked: Tensor, height: int, width: int) -> Iterator[Tensor]:
    """Batches of boxes shaped like the marked one. They may overhang the photo by one bin."""
    for scale in WINDOW_SCALES:
        size = (marked[2:] - marked[:2]) * scale
        starts = []
        for side, extent in zip(size.tolist(), (width, height), strict=True):
            step, margin = max(side / STEPS_PER_SIDE, 1), side / BINS
            starts.append(step * torch.arange(max(0, int((extent - side + 2 * margin) / step) + 1)) - margin)
        for corners in torch.cartesian_prod(*starts).split(WINDOWS_PER_CALL):
            yield torch.cat([corners, corners + size], 1)


def search(ops: ModuleType, features: Tensor, marked: Tensor, threshold: float) -> Search:
    """`ops` is `mylib.ops` or `torchvision.ops`: the calls are the same."""
    seconds = 0.0

    def describe(boxes: Tensor) -> Tensor:
        nonlocal seconds
        start = time.perf_counter()
        pooled = ops.roi_align(features, [boxes], BINS, sampling_ratio=2, aligned=True).flatten(1)
        seconds += time.perf_counter() - start
        return pooled.sub_(pooled.mean(1, keepdim=True))

    template = describe(marked[None])[0]
    if template.norm() < 1e-3:
        raise InputError("the marked box is blank: it has no edges to look for")
    template /= template.norm()
    boxes, scores, windows = [marked[None]], [torch.ones(1)], 0
    for batch in sliding_windows(marked, *features.shape[2:]):
        described = describe(batch)
        correlation = described @ template / described.norm(dim=1).clamp(min=1e-3)
        boxes.append(batch[correlation > threshold])
        scores.append(correlation[correlation > threshold])
        windows += len(batch)
    candidates, candidate_scores = torch.cat(boxes), torch.cat(scores)
    start = time.perf_counter()
    best = ops.nms(candidates, candidate_scores, 0.2)
    return Search(candidates[best], candidate_scores[best], windows, seconds + time.perf_counter() - start)


def draw(photo: Image.Image, marked: Box, boxes: Tensor, scores: Tensor) -> Image.Image:
    zoom = max(1, 900 // max(photo.size))
    picture = photo.resize((photo.width * zoom, photo.height * zoom), Image.Resampling.BICUBIC)
    pen, line = ImageDraw.Draw(picture), max(2, max(picture.size) // 400)
    for box, score in zip((boxes * zoom).tolist(), scores.tolist(), strict=True):
        pen.rectangle(box, outline="lime", width=line)
        corner = (max(box[0], 0) + 2 * line, max(box[1], 0) + line)
        pen.text(corner, f"{score:.2f}", "white", font_size=7 * line, stroke_width=line // 2, stroke_fill="black")
    pen.rectangle([zoom * value for value in marked], outline="orange", width=2 * line)
    return picture


def save(picture: Image.Image, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def compare_with_torchvision(ours: Search, features: Tensor, marked: Tensor, threshold: float) -> str:
    if find_spec("torchvision") is None:
        return "not installed"
    if ours.windows > MOST_WINDOWS_TO_COMPARE:
        return f"not timed on more than {MOST_WINDOWS_TO_COMPARE:,} windows"
    import torchvision

    theirs = search(torchvision.ops, features.contiguous(), marked, threshold)
    outcome = "the same boxes" if sorted(theirs.boxes.tolist()) == sorted(ours.boxes.tolist()) else "other boxes"
    ratio = theirs.operator_seconds / ours.operator_seconds
    return f"{theirs.operator_seconds * 1e3:6.0f} ms, {outcome}: mylib is {ratio:.1f}× as fast"


def read_input(options: argparse.Namespace) -> tuple[Image.Image, Box]:
    if not 0 < options.threshold < 1:
        raise InputError(f"--threshold must be between 0 and 1, got {options.threshold}")
    if options.image is None and options.box and Path(options.box[-1]).suffix[1:2].isalpha():
        options.image = Path(options.box.pop())  # --box takes all the words after it
    if options.image is None:
        from skimage import data

        photo = Image.fromarray(data.coins()).convert("RGB")
        return photo, read_box(options.box, photo) if options.box else COIN
    photo = read_photo(options.image)
    if not options.box:
        raise InputError(f"mark one object of {options.image} with --box LEFT TOP RIGHT BOTTOM")
    if options.out.exists() and options.out.samefile(options.image):
        raise InputError(f"--out {options.out} would overwrite the photo")
    return photo, read_box(options.box, photo)


def run(options: argparse.Namespace) -> None:
    photo, box = read_input(options)
    width, height = box[2] - box[0], box[3] - box[1]
    shrink = max(1, min(math.sqrt(width * height) / WORKING_SIDE, min(width, height) / SMALLEST_SIDE))
    small = photo.resize((round(photo.width / shrink), round(photo.height / shrink)), Image.Resampling.BOX)
    to_photo = torch.tensor([photo.width / small.width, photo.height / small.height] * 2)
    features = oriented_gradients(small, math.sqrt(width * height) / shrink / BINS)
    marked = torch.tensor(box) / to_photo

    found = search(mylib.ops, features, marked, options.threshold)
    boxes = found.boxes * to_photo
    save(draw(photo, box, boxes, found.scores), options.out)
    print(f"Found {len(boxes)} object{'s' * (len(boxes) != 1)} like the marked one in {found.windows:,} windows.")
    if options.list:
        for corners, score in zip(boxes.tolist(), found.scores.tolist(), strict=True):
            print(*(f"{value:6.0f}" for value in corners), f"  score {score:.2f}")
    print(f"Picture: {options.out}")
    print(f"Instruction set: {mylib.instruction_set()}, threads: {torch.get_num_threads()}")
    print(f"Time in roi_align and nms\n  mylib       {found.operator_seconds * 1e3:6.0f} ms", flush=True)
    if not options.no_compare:
        print(f"  torchvision {compare_with_torchvision(found, features, marked, options.threshold)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="your own photo")
    parser.add_argument("--box", nargs="+", metavar="N", help="the marked object in pixels: left top right bottom")
    parser.add_argument("--threshold", type=float, default=0.6, help="the least correlation (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("out/find_similar.png"), help="default: %(default)s")
    parser.add_argument("--list", action="store_true", help="print each box and its score")
    parser.add_argument("--no-compare", action="store_true", help="do not time torchvision")
    try:
        run(parser.parse_args(argv))
    except InputError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
