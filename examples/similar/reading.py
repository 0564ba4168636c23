"""The user's photo and box, or a message that says what is wrong with them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from examples.similar.measurements import as_greys

Box = tuple[float, float, float, float]

SMALLEST_SIDE = 8
GDAL_NODATA_TAG = 42113
SIMILAR_GREYS = 24  # levels this far apart still look alike


class InputError(Exception):
    """Something that the user can mend."""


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
    if start[:2] in (b"II", b"MM") and start[2:4] in (b"*\0", b"\0*", b"+\0", b"\0+"):
        return "it is a damaged TIFF, or one with bands that Pillow cannot decode; export one band, or 8-bit RGB"
    return "it is not in a known image format, such as PNG or JPEG" if start else "it is empty"


def on_a_backdrop(photo: Image.Image) -> Image.Image:
    """RGB. What is transparent becomes the grey that is least like the visible pixels, so that shapes stand out."""
    if not photo.has_transparency_data:
        return photo.convert("RGB")
    photo = photo.convert("RGBA")
    levels, visible = np.arange(256), photo.convert("L").histogram(mask=photo.getchannel("A"))
    likeness = np.exp(-abs(levels[:, None] - levels) / SIMILAR_GREYS) @ visible
    backdrop = Image.new("RGB", photo.size, (int(likeness.argmin()),) * 3)
    backdrop.paste(photo, mask=photo)
    return backdrop


def read_photo(path: Path) -> Image.Image:
    """The photo in RGB, as a viewer shows it: turned upright, and without what its transparency hides."""
    try:
        # Given a path, Pillow maps a raw TIFF into memory and scrambles one that is stored on its side.
        with path.open("rb") as file, Image.open(file) as stored:
            photo = upright(stored)
            if photo.mode.startswith(("I", "F")):  # Pillow would clip these deep greys at 255
                photo = as_greys(photo, float(getattr(stored, "tag_v2", {}).get(GDAL_NODATA_TAG, "nan")))
    except UnidentifiedImageError:
        raise InputError(f"cannot read {path}: {why_unknown(path)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return on_a_backdrop(photo)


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
