import json
import math
import re

import numpy as np
import pycocotools.mask
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw, assert_identical
from records._binary_masks import plain_components, random_masks, tangled_masks
from records.polygons import plain_fill

from mylib import ops

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own

SEEDS = st.integers(0, 10**6)
SIZES = st.tuples(st.sampled_from([1, 2, 7, 40]), st.sampled_from([1, 5, 63, 64, 65, 130]))
SQUARE = [1, 1, 3, 1, 3, 3, 1, 3]


def by_pycocotools(entries, size):
    masks = torch.zeros(len(entries), *size, dtype=torch.bool)
    for mask, polygons in zip(masks, entries, strict=True):
        if polygons:
            rle = pycocotools.mask.merge(pycocotools.mask.frPyObjects(polygons, *size))
            mask.copy_(torch.from_numpy(pycocotools.mask.decode(rle)))
    return masks


def points_of(polygon):
    return np.reshape(polygon, (-1, 2))


@given(SEEDS, SIZES, st.sampled_from([0.2, 3, 200]), st.sampled_from([1, 2, 10, 100, 2**30]))
@settings(max_examples=150)
def test_decodes_to_pycocotools_pixels(seed, size, overhang, steps):
    """The polygons cross themselves and each other. Coarse coordinates meet every tie of the roundings."""
    draw = Draw(seed)

    def polygon():
        points = draw.uniform(-overhang, 1 + overhang, draw.integer(3, 9), 2) * torch.tensor(size[::-1])
        return ((points * steps).round() / steps).flatten().tolist()

    entries = [[polygon() for _ in range(count)] for count in (1, 1, 2, 0, 3)]
    assert_identical(ops.decode_rle(entries, size), by_pycocotools(entries, size))


@given(SEEDS)
@settings(max_examples=10)
def test_thin_polygons_with_large_boxes_overlap_others(seed):
    draw, size = Draw(seed), (3000, 90)
    ends = draw.uniform(-0.05, 1.05, 60, 2, 2) * torch.tensor(size[::-1])
    slivers = torch.cat([ends, ends.flip(1) + torch.tensor([4, 0])], 1).flatten(1).tolist()
    entries = [slivers, slivers[:2], [*slivers[:5], [10, 900, 80, 900, 40, 1100], *slivers[:9]]]
    assert_identical(ops.decode_rle(entries, size), by_pycocotools(entries, size))


@given(SEEDS)
def test_pixels_away_from_the_edges_are_those_inside_by_shapely(seed):
    shape = shapely.MultiPoint(Draw(seed).uniform(-5, 45, 8, 2).numpy()).convex_hull
    centres = shapely.points(*np.meshgrid(np.arange(40) + 0.5, np.arange(30) + 0.5))
    (mask,) = ops.decode_rle([[shapely.get_coordinates(shape).ravel()]], (30, 40)).numpy()
    assert (mask == shapely.contains(shape, centres))[shapely.distance(shape.boundary, centres) > 0.3].all()


@pytest.mark.parametrize("far", [1e4, 4e8, 5e8, 1e12, 1e30, 1.7e308])
def test_a_vertex_may_lie_anywhere(far):
    y, x = torch.meshgrid(torch.arange(6), torch.arange(7), indexing="ij")
    shapes = [
        ([-far, -far, far, -far, far, far, -far, far], x >= 0),
        ([2, 1, far, 1, 2, far], (x >= 2) & (y >= 1)),
        ([-far, -far, far, far, -far, far], y >= x),
        ([0, 0, far, far, 0, far], y >= x),
        ([-far, 2, far, 4, 0, far], y >= 3),
        ([2, -far, 4, far, far, 0], x >= 3),
        ([far, far, far, -far, far / 2, 0], x < 0),
    ]
    assert_identical(ops.decode_rle([[p] for p, _ in shapes], (6, 7)), torch.stack([mask for _, mask in shapes]))


def test_the_farthest_vertices_survive_the_flushing_of_denormals():
    far = 1.7e308
    y, x = torch.meshgrid(torch.arange(7), torch.arange(9), indexing="ij")
    torch.set_flush_denormal(True)
    try:
        masks = ops.decode_rle([[[-far, -far, far, far, -far, far]], [[2, 1, far, far, 2, far]]], (7, 9))
    finally:
        torch.set_flush_denormal(False)
    assert_identical(masks, torch.stack([y >= x, (x >= 2) & (y >= x - 1)]))


def test_a_polygon_of_under_three_points_is_empty():
    masks = ops.decode_rle([[], [[]], [[1, 1]], [[0, 0, 4, 4]], [[0, 0, 4, 4], [], SQUARE]], (4, 4))
    assert masks.sum((1, 2)).tolist() == [0, 0, 0, 0, 4]
    assert ops.decode_rle([[SQUARE]], (0, 4)).shape == (1, 0, 4)


def test_polygons_in_any_container_mix_with_run_lengths():
    expected = by_pycocotools([[SQUARE]], (4, 5))
    forms = [[SQUARE], (tuple(SQUARE),), [np.float32(SQUARE)], np.array([SQUARE]), [torch.tensor(SQUARE)]]
    forms += [[list(np.int16(SQUARE))], [SQUARE + SQUARE[:2]], [SQUARE, SQUARE]]
    entries = [*ops.encode_rle(~expected), *forms, *ops.encode_rle(~expected, compressed=False)]
    assert_identical(ops.decode_rle(iter(entries), (4, 5)), torch.cat([~expected, *[expected] * len(forms), ~expected]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([SQUARE, SQUARE[:-1]], r"polygon 1 of rles\[2\] must have an even count of numbers, got 7"),
        ([[1]], r"polygon 0 of rles\[2\] must have an even count"),
        ([SQUARE, [*SQUARE, 0, math.nan]], r"must be finite, got \(0, nan\) in polygon 1 of rles\[2\]"),
        ([[-math.inf, 0]], r"must be finite, got \(-inf, 0\) in polygon 0 of rles\[2\]"),
        ([[*SQUARE, 0, 10**400]], r"rles\[2\] must be a flat list of finite numbers"),
        ([[*SQUARE, None, None]], r"rles\[2\] must be a flat list of finite numbers"),
        ([list(map(str, SQUARE))], r"rles\[2\] must be a flat list of finite numbers, got \['1'"),
        ([b"12345678" * 6], r"rles\[2\] must be a flat list"),
        ([points_of(SQUARE)], r"rles\[2\] must be a flat list of finite numbers, got \[\[1, 1\]"),
        (points_of(SQUARE).tolist(), r"rles\[2\] must be a flat list of all its x and y, not one point"),
        (SQUARE, r"rles\[2\] .* one polygon is \[\[x, y, ...\]\]"),
        ([{"size": [4, 4], "counts": [16]}], r"rles\[2\] .*run lengths are an entry of their own"),
        ({"segmentation": [SQUARE]}, r"rles\[2\] must be .* an annotation's segmentation"),
        (None, r"rles\[2\] must be a dict of size and counts or a list of polygons.* got None"),
        ({"size": [4, 4], "counts": [15]}, "mask 2 must add up to 4 x 4"),
    ],
)
def test_says_what_is_wrong_and_where(bad, message):
    with pytest.raises(ValueError, match=f"decode_rle: .*{message}"):
        ops.decode_rle([[SQUARE], {"size": [4, 4], "counts": [16]}, bad], (4, 4))


def test_refuses_work_past_its_limits():
    with pytest.raises(ValueError, match="must cross at most 34359738368 columns"):
        ops.decode_rle([[[0, 0, 2**24, 1] * 1025]], (1, 2**24))
    with pytest.raises(ValueError, match="size must have sides of at most 16777216"):
        ops.decode_rle([[SQUARE]], (2**24 + 1, 1))
    with pytest.raises(ValueError, match="one call decodes at most"):
        ops.decode_rle([[SQUARE]] * 17, (2**15, 2**15))


NUMBERS = st.integers(-3, 12) | st.floats(-3, 12) | st.floats(allow_nan=False, allow_infinity=False)
JUNK = st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=2), lambda x: st.lists(x, max_size=3))


@settings(max_examples=200)
@given(
    st.lists(st.lists(st.tuples(NUMBERS, NUMBERS), max_size=5), min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1), st.lists(JUNK, max_size=2)), max_size=1),
)
def test_a_damaged_polygon_gives_its_own_mask_or_a_value_error(outlines, edits):
    polygons = [[value for point in outline for value in point] for outline in outlines]
    for position, removed, inserted in edits:
        polygons[0][position : position + removed] = inserted
    if len(polygons[0]) % 2 or not all(isinstance(v, (int, float)) and math.isfinite(v) for v in polygons[0]):
        with pytest.raises(ValueError, match=re.escape("polygon 0 of rles[0]")):
            ops.decode_rle([polygons], (8, 9))
    else:
        expected = [plain_fill(points_of(np.float64(polygon)).tolist(), 8, 9) for polygon in polygons]
        assert_identical(ops.decode_rle([polygons], (8, 9))[0], torch.stack(expected).any(0))


def test_outlines_follow_the_pixels_edges_and_a_cut_leads_to_a_hole():
    masks = torch.zeros(3, 3, 6)
    masks[0, 1:3, 1:3], masks[1, :, :3], masks[1, 1, 1], masks[1, 2, 5] = 1, 1, 0, 1
    ring = [0, 0, 1, 0, 1, 1, 1, 2, 2, 2, 2, 1, 1, 1, 1, 0, 3, 0, 3, 3, 0, 3]
    assert ops.masks_to_polygons(masks) == [[SQUARE], [ring, [5, 2, 6, 2, 6, 3, 5, 3]], []]
    assert ops.masks_to_polygons(masks[:0]) == [] and ops.masks_to_polygons(masks[:, :0]) == [[], [], []]


@given(SEEDS, SIZES)
def test_masks_survive_a_round_trip(seed, size):
    masks = torch.cat([random_masks(Draw(seed), 4, size).bool(), tangled_masks(*size)])
    masks = ~masks if seed % 2 else masks
    entries = json.loads(json.dumps(ops.masks_to_polygons(masks)))
    assert_identical(ops.decode_rle(entries, size), masks)
    for mask, labels, polygons in zip(masks, plain_components(masks)[0], entries, strict=True):
        areas = [shapely.Polygon(points_of(polygon)).area for polygon in polygons]
        assert areas == labels.flatten().bincount()[1:].tolist()
        assert_identical(by_pycocotools([polygons], size)[0], mask)


def test_holes_may_hang_from_one_another_to_any_depth():
    masks = torch.ones(1, 400_001, 3, dtype=torch.bool)
    masks[0, 1::2, 1] = False
    entries = ops.masks_to_polygons(masks)
    assert len(entries[0]) == 1
    assert_identical(ops.decode_rle(entries, masks.shape[1:]), masks)


def outline_without_cuts(polygon):
    """A cut is the only edge that is passed both ways."""
    points = [tuple(point) for point in points_of(polygon).tolist()]
    edges = set(zip(points, points[1:] + points[:1], strict=True))
    return shapely.MultiLineString([edge for edge in edges if edge[::-1] not in edges])


@given(SEEDS, st.sampled_from([0.3, 0.75, 1.0, 2.5, math.inf]))
def test_the_outline_moves_by_no_more_than_the_tolerance(seed, tolerance):
    field = torch.nn.functional.interpolate(Draw(seed).normal(1, 1, 7, 7), (60, 70), mode="bicubic")[0]
    (exact,), (simple,) = (ops.masks_to_polygons(field > -0.5, value) for value in (0, tolerance))
    for before, after in zip(exact, simple, strict=True):
        assert len(after) >= 6 and set(map(tuple, points_of(after))) <= set(map(tuple, points_of(before)))
        outlines = outline_without_cuts(before), outline_without_cuts(after)
        assert shapely.hausdorff_distance(*outlines, densify=0.25) <= tolerance + 1e-9
    assert tolerance < 1 or sum(map(len, simple)) < sum(map(len, exact)) / 2


def test_a_comb_is_simplified_within_the_tolerance():
    """Its teeth are equally far from any chord, so it reaches the depth at which stretches are halved."""
    masks = torch.ones(1, 5, 401, dtype=torch.bool)
    masks[0, :4, 1::2] = False
    ((exact,),), ((simple,),) = ops.masks_to_polygons(masks), ops.masks_to_polygons(masks, 1.5)
    assert len(simple) < len(exact)
    assert shapely.hausdorff_distance(outline_without_cuts(exact), outline_without_cuts(simple)) <= 1.5
