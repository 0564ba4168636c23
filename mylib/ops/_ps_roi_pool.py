"""PSRoIPool, as a function and as a module."""

import torch
from torch import Tensor

from mylib.ops._argument_errors import fixed_float
from mylib.ops._roi import Boxes, BroadcastingList2, RoIModule, box_table, register_vmap_rules, size_pair

__all__ = ["PSRoIPool", "ps_roi_pool"]

torch.fx.wrap("box_table")
torch.fx.wrap("size_pair")
register_vmap_rules("ps_roi_pool")


def ps_roi_pool(input: Tensor, boxes: Boxes, output_size: BroadcastingList2[int], spatial_scale: float = 1.0) -> Tensor:
    """Averages the whole pixels in each bin, which reads channels of its own (R-FCN).

    Args:
        input: [N, C * height * width, H, W] score maps. Bin b of output channel c reads map c * height * width + b.
        boxes: [K, 5] as (image index, x1, y1, x2, y2), or a list with an [L, 4] tensor for each image. They get no
            gradient.
        output_size: the bins of each box, as an int or (height, width).
        spatial_scale: takes box coordinates to pixels of `input`, such as 0.25 for a map of stride 4.

    Returns:
        A contiguous [K, C, height, width] tensor.
    """
    table = box_table("ps_roi_pool", boxes, input)
    return torch.ops.mylib.ps_roi_pool(input, table, size_pair(output_size), spatial_scale)


class PSRoIPool(RoIModule):
    """`ps_roi_pool` with its options fixed."""

    def __init__(self, output_size: BroadcastingList2[int], spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = fixed_float(self, "spatial_scale", spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)
