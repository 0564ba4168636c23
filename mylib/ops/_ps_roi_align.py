"""PSRoIAlign, as a function and as a module."""

import torch
from torch import Tensor

from mylib.ops._argument_errors import fixed_float
from mylib.ops._roi import Boxes, BroadcastingList2, RoIModule, as_int, box_table, register_vmap_rules, size_pair

__all__ = ["PSRoIAlign", "ps_roi_align"]

torch.fx.wrap("box_table")
torch.fx.wrap("size_pair")
register_vmap_rules("ps_roi_align")


def ps_roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Aligned `roi_align` in which each bin reads channels of its own (Light-Head R-CNN).

    Args:
        input: [N, C * height * width, H, W] score maps. Bin b of output channel c reads map c * height * width + b.
        boxes: [K, 5] as (image index, x1, y1, x2, y2), or a list with an [L, 4] tensor for each image. They get no
            gradient.
        output_size: the bins of each box, as an int or (height, width).
        spatial_scale: takes box coordinates to pixels of `input`, such as 0.25 for a map of stride 4.
        sampling_ratio: samples along each side of a bin. If it is not positive, about one for each pixel.

    Returns:
        A contiguous [K, C, height, width] tensor.
    """
    table = box_table("ps_roi_align", boxes, input)
    return torch.ops.mylib.ps_roi_align(input, table, size_pair(output_size), spatial_scale, as_int(sampling_ratio))


class PSRoIAlign(RoIModule):
    """`ps_roi_align` with its options fixed."""

    def __init__(
        self, output_size: BroadcastingList2[int], spatial_scale: float = 1.0, sampling_ratio: int = -1
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = fixed_float(self, "spatial_scale", spatial_scale)
        self.sampling_ratio = as_int(sampling_ratio)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)
