"""mmcv's RoIAlign with `pool_mode="max"`. Each sample is pooled as a bin of its own, and the largest are taken."""

import torch
from torch import Tensor

from mylib import ops

_LEAST = -10000  # where mmcv's search for the maximum starts on a CPU
_NOWHERE = -1


def pool_max(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> None:
    """Fills `output`, and the two `argmax` with the position of each result in the map."""
    if not rois.isfinite().all():
        raise ValueError('roi_align: with pool_mode="max" the boxes must be finite')
    height, width = output.shape[2:]
    corners = rois[:, 1:] * scale - (0.5 if aligned else 0)
    bin_sizes = (corners[:, 2:] - corners[:, :2]).clamp(min=0 if aligned else 1) / rois.new_tensor([width, height])
    grids = torch.full_like(bin_sizes, sampling_ratio) if sampling_ratio > 0 else bin_sizes.ceil()
    output.fill_(_LEAST)
    argmax_y.fill_(_NOWHERE)
    argmax_x.fill_(_NOWHERE)
    for grid in grids[(grids > 0).all(1)].unique(dim=0):
        chosen, (across, down) = (grids == grid).all(1), map(int, grid)
        samples = ops.roi_align(input, rois[chosen], (height * down, width * across), scale, 1, aligned)
        output[chosen], places = torch.nn.functional.max_pool2d(samples, (down, across), return_indices=True)
        starts, steps = corners[chosen, :2, None, None, None], (bin_sizes[chosen] / grid)[:, :, None, None, None]
        argmax_x[chosen] = (starts[:, 0] + (places % (width * across) + 0.5) * steps[:, 0]).to(argmax_x.dtype)
        argmax_y[chosen] = (starts[:, 1] + (places // (width * across) + 0.5) * steps[:, 1]).to(argmax_y.dtype)


def add_max_gradient(grad: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor) -> None:
    channels, height, width = grad_input.shape[1:]
    image, channel = rois[:, 0].long().view(-1, 1, 1, 1), torch.arange(channels, device=grad.device).view(-1, 1, 1)
    for row, row_share in _neighbours(argmax_y, height):
        for column, column_share in _neighbours(argmax_x, width):
            grad_input.index_put_((image, channel, row, column), grad * row_share * column_share, accumulate=True)


def _neighbours(position: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels that a sample reads along one axis, each with its share."""
    reaches = (position > _NOWHERE) & (position <= size)
    position = position.clamp(0, size - 1)
    low, share = position.long(), position.frac()
    return [(low, (1 - share) * reaches), ((low + 1).clamp(max=size - 1), share * reaches)]
