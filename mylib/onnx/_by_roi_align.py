"""The position-sensitive and rotated RoI operators, in torch, as `roi_align` of many small boxes with one bin each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.ops._definition import compute_dtype

# Where each bin of each box starts and ends along one axis, as [K, bins].
Bins = tuple[Tensor, Tensor]


def ps_roi_align(
    input: Tensor, boxes: Tensor, output_size: Sequence[int], spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    image, x1, y1, x2, y2 = _columns(boxes, input)

    def bins(low: Tensor, high: Tensor, count: int) -> Bins:
        size = _length(low * spatial_scale, high * spatial_scale) / count
        starts = low * spatial_scale + _steps(count, size) * size
        ends = starts + size
        if sampling_ratio > 0:
            return starts, ends
        # Rounding must not change a bin's number of samples, which is its size rounded up.
        surplus = _length(starts, ends).ceil() - size.ceil()
        return starts, ends - surplus * (starts.abs() + ends.abs() + 1) * torch.finfo(ends.dtype).eps

    return _pool_own_bins(input, image, bins(y1, y2, output_size[0]), bins(x1, x2, output_size[1]), sampling_ratio)


def ps_roi_pool(input: Tensor, boxes: Tensor, output_size: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    """In a bin of whole pixels, `roi_align` samples the centre of each."""
    image, x1, y1, x2, y2 = _columns(boxes, input)

    def bins(low: Tensor, high: Tensor, count: int, pixels: int) -> Bins:
        start, end = (edge.sign() * (edge.abs() + 0.5).floor() for edge in (low * spatial_scale, high * spatial_scale))
        edges = _steps(count + 1, start) * ((end - start).clamp(min=1) / count)
        last = _steps(pixels, start)[-1]
        return (
            (start + edges[:, :-1].floor()).clamp(min=0).minimum(last),
            (start + edges[:, 1:].ceil()).clamp(min=0).minimum(last),
        )

    rows, columns = bins(y1, y2, output_size[0], input.shape[2]), bins(x1, x2, output_size[1], input.shape[3])
    return _pool_own_bins(input, image, rows, columns, -1)


def roi_align_rotated(
    input: Tensor,
    boxes: Tensor,
    output_size: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Tensor:
    """A box of no size is one sample. Each row of the tables below holds one sample of every bin of its box."""
    image, x, y, width, height, degrees = _columns(boxes, input)
    x, y, width, height = (value * spatial_scale for value in (x, y, width, height))
    if not aligned:
        x, y, width, height = x + 0.5, y + 0.5, width.clamp(min=1), height.clamp(min=1)
    sides = height, width
    if sampling_ratio > 0:
        grids = [torch.full_like(side, sampling_ratio) for side in sides]
        index = torch.arange(boxes.shape[0] * sampling_ratio**2, device=boxes.device)
        box, *samples = index // sampling_ratio**2, index // sampling_ratio % sampling_ratio, index % sampling_ratio
    else:
        grids = [(side / count).ceil().clamp(min=0) for side, count in zip(sides, output_size, strict=True)]
        down, across = (_first_of_each(grid) for grid in grids)
        box, *samples = (down[:, :, None] & across[:, None]).nonzero().unbind(1)

    def offsets(axis: int) -> Tensor:
        side, count, sample = sides[axis][box], output_size[axis], samples[axis][:, None].to(x.dtype)
        return -side / 2 + _steps(count, side) * (side / count) + (sample + 0.5) * (side / count) / grids[axis][box]

    v, u = offsets(0)[:, :, None], offsets(1)[:, None]
    radians = (degrees - 360 * (degrees / 360).round()) * (math.pi / 180)
    image, x, y, cos, sin = (value[box][:, :, None] for value in (image, x, y, radians.cos(), radians.sin()))
    x, y = v * sin + u * cos + x, v * cos - u * sin + y
    values = _pool(input.to(x.dtype), [image, x, y, x, y], 1)
    bins_and_channels = output_size[0] * output_size[1] * input.shape[1]
    if sampling_ratio > 0:
        sums = values.reshape(boxes.shape[0], sampling_ratio**2, bins_and_channels).sum(1)
    else:
        values = values.reshape(box.shape[0], bins_and_channels)
        sums = values.new_zeros(boxes.shape[0], bins_and_channels)
        sums = sums.scatter_add(0, box[:, None].expand_as(values), values)
    means = sums / (grids[0] * grids[1]).clamp(min=1)
    return _channels_first(means, boxes.shape[0], output_size[0], output_size[1], input.shape[1]).to(input.dtype)


def _columns(boxes: Tensor, input: Tensor) -> tuple[Tensor, ...]:
    return boxes.to(compute_dtype(input, boxes))[:, None].unbind(2)


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).to(like.dtype)


def _length(start: Tensor, end: Tensor) -> Tensor:
    """Rounded as in `roi_align`."""
    return (end - 0.5) - (start - 0.5)


def _first_of_each(counts: Tensor) -> Tensor:
    """For [K, 1] counts, rows in which that many flags are set."""
    most = torch.cat([counts, counts.new_ones(1, 1)]).max().long()
    return _steps(most if torch.jit.is_tracing() else most.item(), counts) < counts  # type: ignore[arg-type]


def _pool(input: Tensor, columns: list[Tensor], sampling_ratio: int) -> Tensor:
    """[boxes, C, 1, 1], for columns of (image, x1, y1, x2, y2) that broadcast."""
    table = torch.stack(torch.broadcast_tensors(*columns), -1).reshape(-1, 5)
    return torch.ops.mylib.roi_align(input, table, [1, 1], 1.0, sampling_ratio, True)


def _pool_own_bins(input: Tensor, image: Tensor, rows: Bins, columns: Bins, sampling_ratio: int) -> Tensor:
    """The channels of each bin become an image of their own."""
    height, width = rows[0].shape[1], columns[0].shape[1]
    bins = height * width
    channels = input.shape[1] // bins
    # The sizes are spelled out, as torch 2.9 would find `bins` by dividing by `channels`, which may be 0.
    maps = (
        input.unflatten(1, (channels, bins)).transpose(1, 2).reshape(input.shape[0] * bins, channels, *input.shape[2:])
    )
    own_image = (image.floor() * bins + _steps(bins, image)).reshape(-1, height, width)
    (y1, y2), (x1, x2) = (edges[:, :, None] for edges in rows), (edges[:, None] for edges in columns)
    pooled = _pool(maps, [own_image, x1, y1, x2, y2], sampling_ratio)
    pooled = _channels_first(pooled, image.shape[0], height, width, channels)
    if sampling_ratio > 0:
        return pooled
    return torch.where(((y2 > y1) & (x2 > x1))[:, None], pooled, 0)  # OpenVINO's mean of no samples is NaN


def _channels_first(values: Tensor, count: int, height: int, width: int, channels: int) -> Tensor:
    return values.reshape(count, height, width, channels).permute(0, 3, 1, 2).contiguous()
