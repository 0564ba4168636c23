"""From a picture of 16-bit, 32-bit or floating measurements, some of which may be missing, to 256 greys."""

import numpy as np
from PIL import Image
from scipy import ndimage

# What programs write for "no data". A true measurement that equals one is only replaced by its neighbour.
USUAL_MARKERS = (-999, -9999, -99999, -999999, -32767, -32768, 9999, 99999)
LEAST_HUGE_MARKER = 1e19
RARE_LEVELS = 0.01  # the share of the distinct values at either end that may be strays
WIDEST_GAP = 8  # in ranges of the other values: these keep 28 greys, and a saturated object still stands out


def is_missing(values: np.ndarray, declared_marker: float) -> np.ndarray:
    with np.errstate(over="ignore"):  # the file holds the marker as it was rounded
        marker = values.dtype.type(declared_marker) if values.dtype.kind == "f" else declared_marker
    return ~(abs(values) < LEAST_HUGE_MARKER) | np.isin(values, USUAL_MARKERS) | (values == marker)


def usual_range(levels: np.ndarray) -> float:
    """Of sorted, distinct values, without the rare ones at either end."""
    rare = int(np.ceil(RARE_LEVELS * len(levels)))
    usual = levels[rare:-rare]
    return usual[-1] - usual[0] if len(usual) > 1 else np.inf


def is_thin_stray(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Specks and lines far from all other values, such as hot pixels. A patch of them may be a saturated object."""
    levels = np.unique(values[known]).astype(np.float64)
    groups = np.split(levels, np.flatnonzero(np.diff(levels) > usual_range(levels)) + 1)
    usual = max(groups, key=len)
    strays = known & ((values < usual[0]) | (values > usual[-1]))
    return strays & ~ndimage.binary_opening(strays, np.ones((3, 3))) if strays.any() else strays


def spread_over_greys(values: np.ndarray) -> np.ndarray:
    """The least is 0 and the greatest 255. A wide gap between values is narrowed, to keep the others' contrast."""
    levels, places = np.unique(values, return_inverse=True)
    levels = levels.astype(np.float64)
    greys = np.diff(levels, prepend=levels[0]).clip(max=WIDEST_GAP * usual_range(levels)).cumsum()
    return np.rint(greys * (255 / (greys[-1] or 1))).astype(np.uint8)[places]


def as_greys(photo: Image.Image, declared_marker: float) -> Image.Image:
    """A missing pixel takes the grey of the nearest one, so that it draws no edge.

    Where most are missing, the rest are shapes that were cut out, and the missing ones become transparent.
    """
    values = np.asarray(photo)
    missing, hidden = is_missing(values, declared_marker), values == photo.info.get("transparency", np.nan)
    if (missing | hidden).all():
        raise ValueError("every pixel is marked as missing")
    missing |= is_thin_stray(values, ~(missing | hidden))
    known = ~(missing | hidden)
    greys = np.zeros(values.shape, np.uint8)
    greys[known] = spread_over_greys(values[known])
    if missing.mean() > 0.5:
        hidden |= missing
    elif missing.any():
        greys = greys[tuple(ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True))]
    return Image.fromarray(np.dstack([greys, np.uint8(255) * ~hidden]) if hidden.any() else greys)
