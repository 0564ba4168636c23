"""mmcv's RoIPool. Unlike mylib's, it cuts a box into bins without rounding it. So each bin is pooled as a box."""

import torch
from torch import Tensor

_OFF_THE_MAP = -2


def _bins(start: Tensor, end: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """The first and the last pixel of each of the [K, count] bins along one axis."""
    edges = torch.arange(count + 1, device=start.device) * ((end - start) / count)[:, None] + start[:, None]
    first, last = edges[:, :-1].floor().clamp(0, size), edges[:, 1:].ceil().clamp(0, size) - 1
    empty = (last < first) | (end <= start)[:, None]
    return first.masked_fill(empty, _OFF_THE_MAP), last.masked_fill(empty, _OFF_THE_MAP)


@torch.no_grad()
def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    image, x1, y1, x2, y2 = rois.to(torch.promote_types(input.dtype, torch.float32)).T
    left, right = _bins(x1 * spatial_scale, (x2 + 1) * spatial_scale, pooled_width, input.shape[3])
    top, bottom = _bins(y1 * spatial_scale, (y2 + 1) * spatial_scale, pooled_height, input.shape[2])
    sides = image[:, None, None], left[:, None], top[..., None], right[:, None], bottom[..., None]
    boxes = torch.stack(torch.broadcast_tensors(*sides), 3)
    results = torch.ops.mylib._roi_pool_with_argmax(input, boxes.flatten(0, 2), (1, 1), 1.0)
    for place, result in zip((output, argmax), results, strict=True):
        place.copy_(result.view(*boxes.shape[:3], input.shape[1]).permute(0, 3, 1, 2))


@torch.no_grad()
def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float,
) -> None:  # fmt: skip
    grad_input.add_(torch.ops.mylib._roi_pool_backward(grad_output, rois, grad_input.shape, False, argmax))
