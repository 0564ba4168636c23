"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mylib._imports import when_imported
from mylib.ops._argument_errors import fixed_float
from mylib.ops._jit_trace import size_table
from mylib.ops._roi import Boxes, BroadcastingList2, RoIModule, as_int, box_table, register_vmap_rules, size_pair

__all__ = ["MultiScaleRoIAlign", "multiscale_roi_align"]

torch.fx.wrap("_pyramid_table")
torch.fx.wrap("_select_maps")
torch.fx.wrap("_infer_scales")
torch.fx.wrap("size_pair")
register_vmap_rules("multiscale_roi_align")


def multiscale_roi_align(
    features: list[Tensor],
    boxes: Boxes,
    output_size: BroadcastingList2[int],
    scales: list[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:
    """`roi_align` of each box from the map that suits its size (Feature Pyramid Networks, equation 1).

    Args:
        features: [N, C, H, W] maps from the finest to the coarsest, each half as fine as the one before.
        boxes: [K, 5] as (image index, x1, y1, x2, y2), or a list with an [L, 4] tensor for each image. They get no
            gradient.
        output_size: the bins of each box, as an int or (height, width).
        scales: the `spatial_scale` of each map, such as [1 / 4, 1 / 8, 1 / 16, 1 / 32].
        sampling_ratio: as for `roi_align`.
        aligned: as for `roi_align`.
        canonical_scale: a square box of this side is pooled from the canonical level.
        canonical_level: level l is the map of scale 2 ** -l.

    Returns:
        A contiguous [K, C, height, width] tensor, in the order of the boxes.
    """
    table = _pyramid_table(features, boxes)
    return torch.ops.mylib.multiscale_roi_align(
        features,
        table,
        size_pair(output_size),
        scales,
        as_int(sampling_ratio),
        aligned,
        canonical_scale,
        canonical_level,
    )


def _pyramid_table(features: list[Tensor], boxes: Boxes) -> Tensor:
    if len(features) == 0:
        raise ValueError("multiscale_roi_align: features must hold 1 to 16 maps, got 0")
    return box_table("multiscale_roi_align", boxes, features[0])


def _is_among(name: str, names: str | list[str]) -> bool:
    """TorchScript cannot load a loop that tests the type of `names` itself."""
    if isinstance(names, str):
        return names.find(name) >= 0
    return name in names


def _select_maps(maps: dict[str, Tensor], names: str | list[str]) -> list[Tensor]:
    chosen: list[Tensor] = []
    for name, value in maps.items():  # TorchScript has no filtered comprehension
        if _is_among(name, names):
            chosen.append(value)
    if len(chosen) == 0:
        raise ValueError(f"MultiScaleRoIAlign: x must hold one of the maps {names}, got {list(maps.keys())}")
    return chosen


def _infer_scales(maps: list[Tensor], image_shapes: list[tuple[int, int]]) -> list[float]:
    """The power of two nearest to each map's share of the largest image. Padding inflates it: the smaller axis wins."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a branch on this test alone)
        if torch.jit.is_tracing():
            return _traced_scales(maps, image_shapes)
    height, width = 0, 0
    for shape in image_shapes:
        height, width = max(height, _unbounded(shape[0])), max(width, _unbounded(shape[1]))
    if height <= 0 or width <= 0:
        raise ValueError(f"MultiScaleRoIAlign: image_shapes must hold a positive (height, width), got {image_shapes}")
    return [min(_nearest_power_of_two(m.shape[-2], height), _nearest_power_of_two(m.shape[-1], width)) for m in maps]


def _traced_scales(maps: list[Tensor], image_shapes: Any) -> Any:
    """The same in tensors, which is what sizes are under torch.jit.trace."""
    largest = size_table(image_shapes).amax(0).double()
    return [(size_table([m.shape[-2:]]) / largest).min().log2().round().exp2() for m in maps]


def _unbounded(size: int) -> int:
    """A numpy or tensor integer could overflow."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a branch on this test alone)
        if isinstance(size, torch.SymInt):
            return size
    return int(size)


def _nearest_power_of_two(numerator: int, denominator: int) -> float:
    """Only compares whole numbers, so that symbolic sizes stay symbolic. 19601 / 13860 is the root of two."""
    power = 1.0
    while numerator > 0 and 19601 * numerator < 13860 * denominator:
        power, numerator = power / 2, numerator * 2
    while 13860 * numerator > 19601 * denominator:
        power, denominator = power * 2, denominator * 2
    return power


class MultiScaleRoIAlign(RoIModule):
    """`multiscale_roi_align` on the maps named in `featmap_names`, taken in the order in which `x` has them.

    Without `scales`, each call infers them from the sizes of the maps and of the images.
    """

    scales: list[float] | None
    __repr__ = nn.Module.__repr__

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: int | Sequence[int],
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        scales: Sequence[float] | None = None,
    ) -> None:
        nn.Module.__init__(self)  # not torchvision's, which may be a base
        self.featmap_names = featmap_names if isinstance(featmap_names, str) else list(featmap_names)
        self.output_size = tuple(size_pair(output_size))
        self.sampling_ratio = as_int(sampling_ratio)
        self.canonical_scale = fixed_float(self, "canonical_scale", canonical_scale)
        self.canonical_level = canonical_level
        self.scales = None if scales is None else [fixed_float(self, "scales", scale) for scale in scales]

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]) -> Tensor:
        """Pools `boxes`, an [L, 4] tensor for each image. `image_shapes` are (height, width) before padding."""
        maps = _select_maps(x, self.featmap_names)
        scales = self.scales
        if scales is None:
            scales = _infer_scales(maps, image_shapes)
        return multiscale_roi_align(
            maps,
            boxes,
            self.output_size,
            scales,
            self.sampling_ratio,
            False,
            float(self.canonical_scale),
            int(self.canonical_level),
        )


def _pass_for_torchvisions(poolers: ModuleType) -> None:
    """Its R-CNN constructors take only an instance of its own class. Every method of that class is overridden."""
    if hasattr(poolers, "MultiScaleRoIAlign"):
        MultiScaleRoIAlign.__bases__ = (RoIModule, poolers.MultiScaleRoIAlign)


when_imported("torchvision.ops.poolers", _pass_for_torchvisions)
