"""mmcv's deformable RoI pooling: an aligned RoIAlign in which each bin is moved by an offset of its own."""

from functools import partial

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.extensions._mmcv.weighted_pixels import gradients_of, weighted_sums

_MOST_SAMPLES = 2**26  # Each takes about 150 bytes. A thousand boxes of a detector have under a million.


def _pool(input: Tensor, offset: Tensor, rois: Tensor, scale: float, sampling_ratio: int, gamma: float) -> Tensor:
    """`offset` is [K, 2, height, width] as (x, y), in units of `gamma` times the box's size."""
    channels, map_height, map_width = input.shape[1:]
    height, width = offset.shape[2:]
    corners = rois[:, 1:].to(torch.promote_types(input.dtype, torch.float32)) * scale - 0.5
    sides = corners[:, 2:] - corners[:, :2]
    bin_sides = sides / sides.new_tensor([width, height])
    grids = torch.full_like(sides, sampling_ratio) if sampling_ratio > 0 else bin_sides.ceil().clamp(min=0)
    _check_boxes(rois, len(input), grids.prod(1).sum() * height * width)

    # Each bin, and then each sample, gets a row.
    bins = torch.cartesian_prod(*(torch.arange(side, device=input.device) for side in (height, width))).flip(1)
    moves = gamma * sides[:, None] * offset.flatten(2).mT
    bin_starts = (corners[:, None, :2] + moves + bins * bin_sides[:, None]).flatten(0, 1)
    counts = grids.prod(1).long().repeat_interleave(len(bins))
    bin_of = torch.repeat_interleave(counts)
    box_of = bin_of // len(bins)
    number, across = (
        torch.arange(len(bin_of), device=input.device) - (counts.cumsum(0) - counts)[bin_of],
        grids[box_of, 0].long(),
    )
    steps = torch.stack([number % across, number // across], 1) + 0.5
    points = bin_starts[bin_of] + steps * bin_sides[box_of] / grids[box_of]

    # As in RoIAlign, a sample up to one pixel off the map takes the border's value, and one beyond that counts as 0.
    ends = points.new_tensor([map_width, map_height])
    (on_map,) = (~((points < -1) | (points > ends)).any(1)).nonzero(as_tuple=True)
    points, bin_of, box_of = points[on_map], bin_of[on_map], box_of[on_map]
    points = torch.where(points < 0, 0, torch.where(points >= ends - 1, ends - 1, points))
    low = points.detach().nan_to_num().long()
    xs, ys = torch.stack([low, torch.minimum(low + 1, ends.long() - 1)], 2).unbind(1)
    x_shares, y_shares = torch.stack([1 - (points - low), points - low], 2).unbind(1)
    rows = (rois[box_of, :1, None].long() * map_height + ys[:, :, None]) * map_width + xs[:, None]
    weights = y_shares[:, :, None] * x_shares[:, None] / counts[bin_of, None, None]
    starts = 4 * torch.searchsorted(bin_of, torch.arange(len(counts), device=input.device))
    sums = weighted_sums(
        input.permute(0, 2, 3, 1).flatten(0, 2).contiguous(), rows.flatten(), weights.flatten(), starts
    )
    return sums.view(len(rois), height, width, channels).permute(0, 3, 1, 2)


def _check_boxes(rois: Tensor, images: int, samples: Tensor) -> None:
    valid = rois.isfinite().all() & ((rois[:, 0] >= 0) & (rois[:, 0] < images)).all()
    if not valid & (samples <= _MOST_SAMPLES):
        if not valid:
            raise ValueError(f"deform_roi_pool: rois must be finite, with image indices from 0 to {images - 1}")
        raise ValueError(f"deform_roi_pool: rois must take at most {_MOST_SAMPLES} samples, got {float(samples):.0f}")


def _by_bin(offset: Tensor, rois: Tensor, height: int, width: int) -> Tensor:
    if offset.numel() != len(rois) * 2 * height * width:
        expected = [len(rois), 2, height, width]
        raise ValueError(f"deform_roi_pool: offset must have shape {expected}, got {list(offset.shape)}")
    return offset.reshape(len(rois), 2, height, width)


@torch.no_grad()
def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    size = pooled_height, pooled_width
    if offset.numel():
        output.copy_(_pool(input, _by_bin(offset, rois, *size), rois, spatial_scale, sampling_ratio, gamma))
    else:
        output.copy_(ops.roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned=True))


@torch.no_grad()
def deform_roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, grad_input: Tensor, grad_offset: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    if offset.numel():
        pool = partial(_pool, rois=rois.detach(), scale=spatial_scale, sampling_ratio=sampling_ratio, gamma=gamma)
        of_input, of_offset = gradients_of(
            pool, (input, _by_bin(offset, rois, pooled_height, pooled_width)), grad_output
        )
        grad_offset.add_(of_offset.reshape(offset.shape))
    else:
        options = spatial_scale, sampling_ratio, True
        of_input = torch.ops.mylib._roi_align_backward(grad_output, rois, input.shape, False, *options)
    grad_input.add_(of_input)
