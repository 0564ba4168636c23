"""The operators behind polygons in decode_rle, and masks_to_polygons."""

import math
from fractions import Fraction
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from records import BadInput, Draw, Record
from records._binary_masks import bad_mask_inputs, mask_size, random_masks

LONGEST_WALK = 20_000


def spans_of(lengths) -> Tensor:
    return torch.tensor(list(pairwise(accumulate(lengths, initial=0))), dtype=torch.int64).view(-1, 2)


def walked_crossings(start, end, width):
    """COCO's walk along an edge, on its grid of fifths of a pixel: (column, height) at each centre that it passes."""
    along = int(abs(end[1] - start[1]) > abs(end[0] - start[0]))
    start, end = sorted([start, end], key=lambda point: point[along])
    steps = torch.arange(end[along] - start[along] + 1, dtype=torch.float64)
    across = (start[1 - along] + (end[1 - along] - start[1 - along]) / max(len(steps) - 1, 1) * steps + 0.5).trunc()
    xs, ys = (across, start[1] + steps) if along else (start[0] + steps, across)
    left, top = torch.minimum(xs[1:], xs[:-1]), torch.minimum(ys[1:], ys[:-1])
    passes = (xs[1:] != xs[:-1]) & (left % 5 == 2) & (left >= 0) & (left < 5 * width)
    return zip((left[passes] // 5).long().tolist(), top[passes].tolist(), strict=True)


def exact_crossings(start, end, width):
    """What that walk tends to, for an edge that is too long to walk."""
    (x0, y0), (x1, y1) = sorted([start, end])
    for column in range(width):
        if x0 < (x := 5 * column + Fraction(5, 2)) < x1:
            slope = Fraction(y1 - y0) / (x1 - x0)
            yield column, math.floor(y0 + slope * (x - x0) + (1 - min(abs(slope), Fraction(1))) / 2)


def plain_fill(points: list[list[float]], height: int, width: int) -> Tensor:
    fine = [[int(5 * value + 0.5) if abs(value) < 2**31 / 5 else 5 * Fraction(value) for value in p] for p in points]
    flips = [[0] * width for _ in range(height + 1)]
    for start, end in pairwise(fine + fine[:1] if len(fine) >= 3 else []):
        crossings = walked_crossings if max(map(abs, start + end)) < LONGEST_WALK else exact_crossings
        for column, y in crossings(start, end, width):
            flips[min(max(-((2 - int(y)) // 5), 0), height)][column] ^= 1
    return torch.tensor(flips, dtype=torch.int64).cumsum(0)[:height] % 2 == 1


def plain_decode(points: Tensor, polygons: Tensor, spans: Tensor, size: list[int]) -> Tensor:
    masks = torch.zeros(len(spans), *size, dtype=torch.bool)
    for mask, (first, last) in zip(masks, spans.tolist(), strict=True):
        for start, end in polygons[first:last].tolist() if mask.numel() else []:
            mask |= plain_fill(points[start:end].double().tolist(), *size)
    return masks


def plain_rings(pixels: set[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Every corner that each boundary passes, from its first by rows, with the set pixels on the right."""
    sides = [((0, 0), (1, 0)), ((1, 0), (0, 1)), ((1, 1), (-1, 0)), ((0, 1), (0, -1))]
    edges = {
        ((x + ox, y + oy), (dx, dy))
        for x, y in pixels
        for (ox, oy), (dx, dy) in sides
        if (x + dy, y - dx) not in pixels
    }
    rings = []
    for edge in sorted(edges, key=lambda edge: edge[0][::-1]):
        ring = []
        while edge in edges:
            edges.remove(edge)
            (x, y), (dx, dy) = edge
            ring.append((x, y))
            corner = x + dx, y + dy
            turns = [] if corner == ring[0] else [(dy, -dx), (dx, dy), (-dy, dx)]
            edge = next(((corner, turn) for turn in turns if (corner, turn) in edges), None)
        if ring:
            rings.append(ring)
    return rings


def twice_the_area(*points) -> int:
    return sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in pairwise(points + points[:1]))


def squared_distance(point, start, end) -> Fraction:
    (x, y), (dx, dy) = ((p[0] - start[0], p[1] - start[1]) for p in (point, end))
    share = min(max(Fraction(x * dx + y * dy, dx * dx + dy * dy or 1), 0), 1)
    return (x - share * dx) ** 2 + (y - share * dy) ** 2


def plain_corners(ring, pinned, tolerance: float):
    """Douglas and Peucker's method, between the pinned corners and those of a large triangle."""
    turns = zip(ring[-1:] + ring[:-1], ring, ring[1:] + ring[:1], strict=True)
    corners = [at for before, at, after in turns if at in pinned or twice_the_area(before, at, after)]
    if tolerance == 0:
        return corners
    places, closed = range(len(corners)), corners + corners[:1]
    second = max(places, key=lambda i: squared_distance(corners[i], corners[0], corners[0]))
    third = max(places, key=lambda i: abs(twice_the_area(corners[0], corners[second], corners[i])))

    def kept_from(first, last, depth=0):
        distances = {i: float(squared_distance(closed[i], closed[first], closed[last])) for i in range(first + 1, last)}
        if max(distances.values(), default=0) <= tolerance * tolerance:
            return [closed[first]]
        middle = max(distances, key=distances.get) if depth < 32 else (first + last) // 2
        return kept_from(first, middle, depth + 1) + kept_from(middle, last, depth + 1)

    fixed = sorted({0, second, third, len(corners), *(i for i in places if corners[i] in pinned)})
    return [corner for first, last in pairwise(fixed) for corner in kept_from(first, last)]


def plain_outlines(mask: Tensor, tolerance: float):
    pixels = {(x, y) for y, x in mask.bool().nonzero().tolist()}
    rings, hole_below = plain_rings(pixels), {}
    for ring in rings:
        x, y = ring[0]
        if (x, y) not in pixels:
            while {(x - 1, y - 1), (x, y - 1)} <= pixels:
                y -= 1
            hole_below[x, y] = ring
    joined = {}
    for ring in reversed(rings):
        points = joined[ring[0]] = []
        for corner in plain_corners(ring, hole_below, tolerance):
            hole = hole_below.get(corner, ring)
            detour = [] if hole is ring else [*joined.pop(hole[0]), hole[0], corner]
            points += [corner, *detour]
    return [
        [p for p, before in zip(points, [None, *points], strict=False) if p != before]
        for points in reversed(joined.values())
    ]


def plain_polygons(masks: Tensor, tolerance: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    of_masks = [plain_outlines(mask, tolerance) for mask in masks]
    outlines = [outline for some in of_masks for outline in some]
    points = torch.tensor([point for outline in outlines for point in outline], dtype=torch.int64).view(-1, 2)
    return points, spans_of(map(len, outlines)), spans_of(map(len, of_masks))


def decode_sample(draw: Draw) -> dict:
    """Polygons that cross themselves and leave the image. Halves of a pixel meet the ties of COCO's roundings."""
    height, width = mask_size(draw)
    lengths = [draw.integer(0, 7) for _ in range(6)]
    points = draw.uniform(-0.3, 1.3, sum(lengths), 2) * torch.tensor([width, height])
    points = draw.choice(points, (2 * points).round() / 2)
    spans = spans_of([1, 2, 0, 3])[draw.indices(4, draw.count)]
    return {"points": points, "polygons": spans_of(lengths), "spans": spans, "size": [height, width]}


def outline_sample(draw: Draw) -> dict:
    size = draw.extent(5, 8, 120), draw.choice(draw.extent(6, 20, 300), draw.extent(6, 70, 300), 64)
    return {"masks": random_masks(draw, draw.count_up_to(3, 4, 64), size), "tolerance": draw.choice(0.0, 0.0, 0.8, 2.5)}


RECORDS = [
    Record(
        name="_decode_polygons",
        schemas=("mylib::_decode_polygons(Tensor points, Tensor polygons, Tensor spans, SymInt[2] size) -> Tensor",),
        sample=decode_sample,
        reference=plain_decode,
        coordinates=("points",),
        bad_inputs=(
            BadInput("flat points", lambda a: {"points": a["points"].flatten()}, r"points must have shape \[P, 2\]"),
            BadInput("only x", lambda a: {"points": a["points"][:, :1]}, r"points must have shape \[\d+, 2\]"),
            BadInput("int32 polygons", lambda a: {"polygons": a["polygons"].int()}, "polygons must be int64, got Int"),
            BadInput("only starts", lambda a: {"spans": a["spans"][:, :1]}, r"spans must have shape \[5, 2\]"),
            BadInput("negative size", {"size": [-2, -3]}, r"size must not be negative, got \[-2, -3\]"),
            BadInput("huge size", {"size": [2**32, 2**32]}, "size must be at most 2147483648 pixels"),
            BadInput("too few points", lambda a: {"polygons": a["polygons"] + 1}, "polygons must be ranges", True),
            BadInput("too few polygons", lambda a: {"spans": a["spans"] + 7}, "spans must be ranges", True),
            BadInput("NaN", lambda a: {"points": a["points"] * math.nan}, "points must be finite", True),
        ),
    ),
    Record(
        name="_masks_to_polygons",
        schemas=(
            "mylib::_masks_to_polygons(Tensor masks, float tolerance=0.) -> (Tensor points, Tensor polygons, "
            "Tensor spans)",
            "mylib::_check_masks_to_polygons(Tensor masks, float tolerance) -> ()",
        ),
        sample=outline_sample,
        reference=plain_polygons,
        discrete=("masks",),
        bad_inputs=(
            *bad_mask_inputs("masks"),
            BadInput("negative tolerance", {"tolerance": -1.0}, "tolerance must be 0 or more, got -1"),
            BadInput("NaN tolerance", {"tolerance": math.nan}, "tolerance must be 0 or more, got nan"),
        ),
        data_dependent_shape=True,
    ),
]
