"""RoIAlignRotated, as a function and as a module."""

import torch
from torch import Tensor

from mylib.ops._argument_errors import fixed_float
from mylib.ops._roi import Boxes, BroadcastingList2, RoIModule, as_int, box_table, register_vmap_rules, size_pair

__all__ = ["RoIAlignRotated", "roi_align_rotated"]

torch.fx.wrap("box_table")
torch.fx.wrap("size_pair")
register_vmap_rules("roi_align_rotated")


def roi_align_rotated(
    input: Tensor,
    boxes: Boxes,
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Tensor:
    """`roi_align` for rotated boxes: each comes out upright.

    Args:
        input: [N, C, H, W] features.
        boxes: [K, 6] as (image index, cx, cy, w, h, degrees counter-clockwise), or a list with an [L, 5] tensor for
            each image. They get no gradient.
        output_size: the bins of each box, as an int or (height, width).
        spatial_scale: takes box coordinates to pixels of `input`, such as 0.25 for a map of stride 4.
        sampling_ratio: samples along each side of a bin. If it is not positive, about one for each pixel.
        aligned: put the centre of pixel i at i + 0.5, which is exact. False puts it at i, and makes a box at least
            one pixel wide and high.

    Returns:
        A contiguous [K, C, height, width] tensor.
    """
    table = box_table("roi_align_rotated", boxes, input, 5)
    return torch.ops.mylib.roi_align_rotated(
        input, table, size_pair(output_size), spatial_scale, as_int(sampling_ratio), aligned
    )


class RoIAlignRotated(RoIModule):
    """`roi_align_rotated` with its options fixed."""

    def __init__(
        self,
        output_size: BroadcastingList2[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = fixed_float(self, "spatial_scale", spatial_scale)
        self.sampling_ratio = as_int(sampling_ratio)
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align_rotated(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
