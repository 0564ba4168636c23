"""The RoI operators in plain torch. Coordinates are rounded as the boxes' type rounds them; sums are float64."""

import math

import torch
import torch.nn.functional as F

FAR = {torch.float32: 1e37, torch.float64: 1e300}


def _scaled(values, scale):
    return (values * torch.tensor(scale, dtype=values.dtype)).clamp(-FAR[values.dtype], FAR[values.dtype])


def _pool_each(input, boxes, output_size, channels, pool_one):
    """Stacks `pool_one(image, coordinates)`. A box that is not finite gives NaN."""
    boxes = boxes.detach().to(torch.float64 if torch.float64 in (input.dtype, boxes.dtype) else torch.float32)
    input, shape = input.double(), (channels, *output_size)
    pooled = [
        pool_one(input[int(box[0])], box[1:]) if box.isfinite().all() else input.new_full(shape, math.nan)
        for box in boxes
    ]
    return torch.stack(pooled) if pooled else input.new_zeros(0, *shape)


def _samples(start, length, bins, sampling_ratio, low, high):
    """The positions of the samples along an axis, the bin of each, and the samples in a bin.

    Only those near [low, high] are made, so that a huge box costs no more than one of the map's size.
    """
    size = length / bins
    grid = float(sampling_ratio if sampling_ratio > 0 else max(size.ceil(), 0))
    origins = start + torch.arange(bins, dtype=start.dtype) * size
    steps = torch.arange(min(grid, max(sampling_ratio, 2 * (high - low) + 8)), dtype=torch.float64).expand(bins, -1)
    if steps.shape[1] < grid:
        steps = steps + ((low - origins.double()) * (grid / size.item()) - 3).floor().clamp(min=0)[:, None]
    positions = origins[:, None] + (steps.to(start.dtype) + 0.5) * size / grid
    rounding = 1e-5 * max(abs(low), abs(high))
    used = (steps < grid) & (positions.double() >= low - rounding) & (positions.double() <= high + rounding)
    return positions[used], used.nonzero()[:, 0], grid


def _mean_of_bins(image, y, x, row_bins, column_bins, output_size, count):
    """Positions broadcast to [row of samples, column of samples]. A sample off the map reads no pixel."""
    channels, height, width = image.shape
    y, x, bins = torch.broadcast_tensors(y, x, row_bins[:, None] * output_size[1] + column_bins)
    inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    y, x = y[inside].clamp(0, height - 1).double(), x[inside].clamp(0, width - 1).double()
    values = 0
    for row, row_weight in ((y.long(), 1 - y.frac()), ((y.long() + 1).clamp(max=height - 1), y.frac())):
        for column, weight in ((x.long(), 1 - x.frac()), ((x.long() + 1).clamp(max=width - 1), x.frac())):
            values = values + image.flatten(1).index_select(1, row * width + column) * (row_weight * weight)
    sums = image.new_zeros(channels, math.prod(output_size)).index_add(1, bins[inside], values)
    return sums.view(channels, *output_size) / max(count, 1)


def _align_one(image, box, output_size, scale, sampling_ratio, aligned):
    x1, y1, x2, y2 = _scaled(box, scale) - (0.5 if aligned else 0)
    least = -math.inf if aligned else 1
    y, y_bins, rows = _samples(y1, (y2 - y1).clamp(min=least), output_size[0], sampling_ratio, -1, image.shape[1])
    x, x_bins, columns = _samples(x1, (x2 - x1).clamp(min=least), output_size[1], sampling_ratio, -1, image.shape[2])
    return _mean_of_bins(image, y[:, None], x, y_bins, x_bins, output_size, rows * columns)


def roi_align(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    def pool_one(image, box):
        return _align_one(image, box, output_size, spatial_scale, sampling_ratio, aligned)

    return _pool_each(input, boxes, output_size, input.shape[1], pool_one)


def roi_align_rotated(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=True):
    def pool_one(image, box):
        cx, cy = _scaled(box[:2], spatial_scale) - (0.5 if aligned else 0)
        w, h = _scaled(box[2:4], spatial_scale).clamp(min=-math.inf if aligned else 1)
        degrees = math.fmod(box[4].item(), 360)
        sin, cos = (f(math.radians(degrees)) for f in (math.sin, math.cos))
        sin, cos = (round(sin), round(cos)) if degrees % 90 == 0 else (sin, cos)
        reach = sum(image.shape[1:]) + 2  # around the map's corner, seen along the box's axes
        v0, u0 = -cy.item() * cos - cx.item() * sin, cy.item() * sin - cx.item() * cos
        v, v_bins, rows = _samples(-h / 2, h, output_size[0], sampling_ratio, v0 - reach, v0 + reach)
        u, u_bins, columns = _samples(-w / 2, w, output_size[1], sampling_ratio, u0 - reach, u0 + reach)
        y, x = v[:, None] * cos - u * sin + cy, v[:, None] * sin + u * cos + cx
        return _mean_of_bins(image, y, x, v_bins, u_bins, output_size, rows * columns)

    return _pool_each(input, boxes, output_size, input.shape[1], pool_one)


def _own_bins(pooled):
    """From [K, C * bins, height, width], what each bin found in its own channels."""
    count, channels, height, width = pooled.shape
    groups = pooled.reshape(count, channels // (height * width), height * width, height * width)
    return groups.diagonal(dim1=2, dim2=3).unflatten(2, (height, width))


def ps_roi_align(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1):
    return _own_bins(roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned=True))


def _pixel_ranges(low, high, bins, limit, extra):
    start, end = (math.copysign(math.floor(abs(value.item()) + 0.5), value) for value in (low, high))
    edges = torch.arange(bins + 1, dtype=low.dtype) * (
        torch.tensor(max(end - start + extra, 1), dtype=low.dtype) / bins
    )
    begins, ends = ((edge.double() + start).clamp(0, limit).long() for edge in (edges[:-1].floor(), edges[1:].ceil()))
    return list(map(slice, begins.tolist(), ends.tolist()))


def _pool_pixels(input, boxes, output_size, scale, reduce, extra):
    """`extra` is 1 if the last pixel of the box and of the map count, else 0."""

    def pool_one(image, box):
        x1, y1, x2, y2 = _scaled(box, scale)
        rows = _pixel_ranges(y1, y2, output_size[0], image.shape[1] - 1 + extra, extra)
        columns = _pixel_ranges(x1, x2, output_size[1], image.shape[2] - 1 + extra, extra)
        bins = [image[:, row, column].flatten(1) for row in rows for column in columns]
        values = [reduce(pixels) if pixels.shape[1] else pixels.sum(1) for pixels in bins]
        return (torch.stack(values, 1) if values else image[:, 0, :0]).unflatten(1, output_size)

    return _pool_each(input, boxes, output_size, input.shape[1], pool_one)


def _first_maximum(pixels):
    candidates = F.pad(pixels, (1, 0), value=torch.finfo(torch.float32).min)
    return candidates.gather(1, candidates.where(~candidates.isnan(), -math.inf).argmax(1, keepdim=True))[:, 0]


def roi_pool(input, boxes, output_size, spatial_scale=1.0):
    return _pool_pixels(input, boxes, output_size, spatial_scale, _first_maximum, 1)


def ps_roi_pool(input, boxes, output_size, spatial_scale=1.0):
    return _own_bins(_pool_pixels(input, boxes, output_size, spatial_scale, lambda pixels: pixels.mean(1), 0))


def multiscale_roi_align(
    features, boxes, output_size, scales, sampling_ratio=-1, aligned=False, canonical_scale=224.0, canonical_level=4
):
    _, x1, y1, x2, y2 = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32)).unbind(1)
    lowest, highest = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
    levels = (canonical_level + (((x2 - x1) * (y2 - y1)).sqrt() / canonical_scale).log2() + 1e-6).floor()
    maps = levels.clamp(lowest, highest) - lowest if len(features) > 1 else torch.zeros_like(levels)
    pooled = features[0].new_zeros(len(boxes), features[0].shape[1], *output_size, dtype=torch.float64)
    for index, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        pooled[maps == index] = roi_align(feature, boxes[maps == index], output_size, scale, sampling_ratio, aligned)
    return pooled.masked_fill(~boxes.isfinite().all(1)[:, None, None, None], math.nan)
