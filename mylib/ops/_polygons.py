"""COCO's polygons. csrc/include/mylib/polygons.h says how the operators behind these functions hold them."""

from array import array
from collections.abc import Sequence
from reprlib import repr as short_repr
from typing import Any

import torch
from torch import Tensor

from mylib.ops._definition import through_the_cpu

__all__ = ["masks_to_polygons"]


def masks_to_polygons(masks: Tensor, tolerance: float = 0.0) -> list[list[list[int]]]:
    """Each mask as COCO's list of polygons, ready for JSON. A polygon is a flat list of x and y.

    Each 8-connected component gives one polygon, along the pixels' edges, with its holes joined by cuts of no width.

    Args:
        masks: [N, H, W], bool or of any other dtype with non-zero as set.
        tolerance: corners are dropped while the outline moves by no more than this many pixels. At 0, `decode_rle` and
            pycocotools give the masks back exactly.
    """
    points, polygons, spans = torch.ops.mylib._masks_to_polygons(masks, tolerance)
    numbers = points.flatten().tolist()
    outlines = [numbers[2 * start : 2 * end] for start, end in polygons.tolist()]
    return [outlines[start:end] for start, end in spans.tolist()]


class PolygonReader:
    """Gathers the polygons of `decode_rle`'s entries, and draws them."""

    def __init__(self) -> None:
        self._numbers, self._polygon_bounds, self._mask_bounds = array("d"), array("q", [0]), array("q", [0])

    def add(self, polygons: Sequence[Any]) -> None:
        """Takes the next entry."""
        start = len(self._numbers)
        for number, polygon in enumerate(polygons):
            values = as_list(polygon)
            try:
                self._numbers.fromlist(values)
            except (TypeError, ValueError, OverflowError):
                raise self._error(number, f"be a flat list of finite numbers{_hint(values)}", values) from None
            if len(values) % 2:
                raise self._error(number, "have an even count of numbers", len(values))
            self._polygon_bounds.append(len(self._numbers) // 2)
        # Each would be an empty polygon, which is surely not what was meant.
        if len(self._numbers) - start == 2 * len(polygons) >= 6 and all(len(polygon) == 2 for polygon in polygons):
            raise self._error(0, "be a flat list of all its x and y, not one point of an outline", polygons[0])
        self._mask_bounds.append(len(self._polygon_bounds) - 1)

    def draw(self, size: list[int]) -> Tensor:
        points = as_tensor(self._numbers, torch.float64).view(-1, 2)
        polygons, spans = spans_between(self._polygon_bounds), spans_between(self._mask_bounds)
        return torch.ops.mylib._decode_polygons(points, polygons, spans, size)

    def _error(self, number: int, rule: str, got: Any) -> ValueError:
        index = len(self._mask_bounds) - 1
        return ValueError(f"decode_rle: polygon {number} of rles[{index}] must {rule}, got {short_repr(got)}")


def as_list(values: Any) -> Any:
    """Arrays, tensors and tuples as lists, and anything else as it is."""
    if isinstance(values, list):
        return values
    return values.tolist() if hasattr(values, "tolist") else list(values) if isinstance(values, tuple) else values


def as_tensor(buffer: Any, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(buffer, dtype=dtype) if buffer else torch.empty(0, dtype=dtype, device="cpu")


def spans_between(bounds: "array[int]") -> Tensor:
    return as_tensor(bounds, torch.int64).as_strided((len(bounds) - 1, 2), (1, 1))


def _hint(polygon: Any) -> str:
    if isinstance(polygon, (int, float)):
        return " (an entry is a list of polygons, so one polygon is [[x, y, ...]])"
    if isinstance(polygon, dict):
        return " (run lengths are an entry of their own, in no list)"
    return ""


through_the_cpu("_decode_polygons")
through_the_cpu("_masks_to_polygons", vmap=None)


@torch.library.register_fake("mylib::_masks_to_polygons")
def _masks_to_polygons_fake(masks: Tensor, tolerance: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    torch.ops.mylib._check_masks_to_polygons(masks, tolerance)

    def pairs(most: int) -> Tensor:
        """A meta tensor never gets data, so it has the upper bound."""
        rows = most if masks.is_meta else torch.library.get_ctx().new_dynamic_size()
        return masks.new_empty(rows, 2, dtype=torch.int64)

    # A pixel has four corners, and a cut adds three points.
    return pairs(7 * masks.numel()), pairs(masks.numel()), masks.new_empty(masks.shape[0], 2, dtype=torch.int64)
