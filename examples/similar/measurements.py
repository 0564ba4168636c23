"""From a picture of 16-bit, 32-bit or floating measurements, some of which may be missing, to 256 greys."""

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.segmentation import clear_border

# What programs write for "no data". A true measurement that equals one is only replaced by its neighbour.
USUAL_MARKERS = (-999, -9999, -99999, -999999, -32767, -32768, 9999, 99999)
LEAST_HUGE_MARKER = 1e19
RARE_LEVELS = 0.01  # the share of the distinct values at either end that may be strays


def is_missing(values: np.ndarray, declared_marker: float) -> np.ndarray:
    with np.errstate(over="ignore"):  # the file holds the marker as it was rounded
        marker = values.dtype.type(declared_marker) if values.dtype.kind == "f" else declared_marker
    return ~(abs(values) < LEAST_HUGE_MARKER) | np.isin(values, USUAL_MARKERS) | (values == marker)


def is_stray(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Far from all usual values: a hot pixel, a marker that nobody declared, or a saturated object."""
    levels = np.unique(values[known]).astype(np.float64)
    rare = int(np.ceil(RARE_LEVELS * len(levels)))
    common = levels[rare:-rare]
    wide_gaps = np.diff(levels) > (common[-1] - common[0] if len(common) > 1 else np.inf)
    usual = max(np.split(levels, np.flatnonzero(wide_gaps) + 1), key=len)
    return known & ((values < usual[0]) | (values > usual[-1]))


def are_objects(strays: np.ndarray) -> bool:
    """Data go missing in specks, in lines, and in patches at the picture's edge. A patch inside is an object."""
    return bool(clear_border(ndimage.binary_opening(strays, np.ones((3, 3)))).any())


def spread_over_greys(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64) - values.min()
    return np.rint(values * (255 / (values.max() or 1))).astype(np.uint8)


def as_greys(photo: Image.Image, declared_marker: float) -> Image.Image:
    """A missing pixel takes the grey of the nearest one, so that it draws no edge.

    Where most are missing, the rest are shapes that were cut out, and the missing ones become transparent.
    """
    values = np.asarray(photo)
    missing, hidden = is_missing(values, declared_marker), values == photo.info.get("transparency", np.nan)
    if (missing | hidden).all():
        raise ValueError("every pixel is marked as missing")
    strays = is_stray(values, ~(missing | hidden))
    if strays.any() and not are_objects(strays):
        missing |= strays
    known = ~(missing | hidden)
    greys = np.zeros(values.shape, np.uint8)
    greys[known] = spread_over_greys(values[known])
    if missing.mean() > 0.5:
        hidden |= missing
    elif missing.any():
        greys = greys[tuple(ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True))]
    return Image.fromarray(np.dstack([greys, np.uint8(255) * ~hidden]) if hidden.any() else greys)
