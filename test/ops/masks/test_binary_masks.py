"""masks_to_boxes, mask_iou and mask_nms, and how every operator on binary masks reads its input."""

import math

import numpy as np
import pycocotools.mask
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from records import Draw, assert_identical
from records._binary_masks import plain_mask_nms, random_masks
from support.memory import peak_bytes

from mylib import ops
from mylib.ops._definition import definition_of

SEEDS = st.integers(0, 10**6)
SIZES = st.tuples(st.integers(1, 40), st.sampled_from([1, 7, 63, 64, 65, 127, 128, 129, 200]))
MODES = st.sampled_from(["iou", "iof", "ios"])


def filled(boxes, size):
    masks = torch.zeros(len(boxes), *size, dtype=torch.bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = True
    return masks


def every_result(masks):
    return (
        ops.masks_to_boxes(masks),
        ops.mask_iou(masks, masks),
        ops.mask_nms(masks, torch.arange(len(masks)).float(), 0.1),
        *ops.connected_components(masks),
        *torch.ops.mylib._encode_rle(masks),
    )


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.uint8, [255, 254, 128, 1]),
        (torch.int8, [-128, 1]),
        (torch.int16, [-(2**15), 256]),
        (torch.int32, [-(2**31), 2**16]),
        (torch.int64, [-(2**63), 2**32]),
        *((dtype, [math.nan, -math.inf, 0.5, -1e-7]) for dtype in (torch.half, torch.bfloat16, torch.float)),
        (torch.float64, [math.nan, -1e-300]),
        (torch.complex64, [1j, -1]),
        (torch.float8_e4m3fn, [-1, 0.5]),
    ],
    ids=str,
)
def test_whatever_is_not_zero_is_set(dtype, values):
    masks = random_masks(Draw(1), 6, (9, 150)).bool()
    palette = torch.tensor([-0.0, 0.0] if dtype.is_floating_point else [0, 0], dtype=dtype).tolist() + values
    picks = torch.where(masks, torch.randint(2, len(palette), masks.shape), torch.randint(2, masks.shape))
    stored = torch.tensor([[[palette[pick] for pick in row] for row in mask] for mask in picks.tolist()], dtype=dtype)
    assert_identical(every_result(stored), every_result(masks))


@given(SEEDS, SIZES)
def test_a_crop_is_read_without_its_surroundings(seed, size):
    masks = random_masks(Draw(seed), 3, size)
    framed = torch.nn.functional.pad(masks, (3, 70, 1, 1), value=1)
    assert_identical(every_result(framed[:, 1:-1, 3:-70]), every_result(masks))


@given(SEEDS, SIZES)
def test_masks_may_be_stored_by_columns(seed, size):
    by_columns = random_masks(Draw(seed), 4, size).bool().mT
    by_columns[0] = ~by_columns[0]
    by_rows = by_columns.contiguous()
    assert_identical(every_result(by_columns), every_result(by_rows))
    assert_identical(ops.mask_iou(by_columns, by_rows[:2]), ops.mask_iou(by_rows, by_columns[:2]))


@pytest.mark.parametrize("by_columns", [False, True])
def test_large_masks_are_not_copied(by_columns):
    mask = filled([(100, 100, 1100, 900)], (2160, 3840)).half()
    masks = (mask.mT if by_columns else mask).expand(8, -1, -1)

    def read_each_way():
        (
            ops.masks_to_boxes(masks),
            ops.mask_iou(masks, masks),
            ops.mask_nms(masks, torch.ones(8), 0.5),
            ops.encode_rle(masks),
        )

    assert peak_bytes(read_each_way, "cpu") < masks.numel() / 2


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 4, 0), (0, 0, 0), (2, 2**40, 0), (2, 0, 2**40)])
def test_no_masks_or_no_pixels(shape):
    count = shape[0]
    boxes, overlaps, kept, labels, areas, counts, _ = every_result(torch.zeros(shape, dtype=torch.bool))
    assert_identical((boxes, overlaps), (torch.zeros(count, 4), torch.zeros(count, count)))
    assert kept.tolist() == [1, 0][:count] and labels.shape == areas.shape == shape
    assert bytes(counts.tolist()) == b"0" * count


def test_boxes_hold_the_last_pixel_and_not_the_edge_after_it():
    masks = filled([(2, 1, 70, 4), (99, 4, 100, 5), (0, 0, 0, 0), (0, 0, 100, 5)], (5, 100))
    assert ops.masks_to_boxes(masks).tolist() == [[2, 1, 69, 3], [99, 4, 99, 4], [0, 0, 0, 0], [0, 0, 99, 4]]


def test_an_empty_list_of_masks_has_no_boxes():
    assert_identical(ops.masks_to_boxes(torch.tensor([])), torch.zeros(0, 4))


@pytest.mark.skipif(torchvision.__version__.startswith("0.24."), reason="this torchvision refuses a blank mask")
@given(SEEDS, SIZES)
def test_boxes_are_torchvisions(seed, size):
    masks = random_masks(Draw(seed), 5, size)
    assert_identical(ops.masks_to_boxes(masks), torchvision.ops.masks_to_boxes(masks))


def test_boxes_of_masks_that_are_read_in_bands():
    masks = filled([(5, 1500, 6, 1501), (900, 3, 1000, 2200), (0, 0, 0, 0)], (2200, 1000))
    masks[0, 2199, 700] = True
    assert ops.masks_to_boxes(masks).tolist() == [[5, 1500, 700, 2199], [900, 3, 999, 2199], [0, 0, 0, 0]]


def test_more_than_2_to_the_31_pixels():
    row = filled([(2**16 - 3, 0, 2**16, 1)], (1, 2**16))
    masks = row.expand(1, 2**15 + 1, 2**16)
    assert ops.masks_to_boxes(masks).tolist() == [[2**16 - 3, 0, 2**16 - 1, 2**15]]
    assert ops.encode_rle(masks, False)[0]["counts"] == [(2**16 - 3) * (2**15 + 1), 3 * (2**15 + 1)]


def test_what_each_mode_divides_by():
    first, second = filled([(0, 0, 4, 4), (0, 0, 0, 0)], (4, 8)), filled([(3, 0, 5, 4), (0, 0, 0, 0)], (4, 8))
    for mode, whole in [("iou", 20), ("iof", 16), ("ios", 8)]:
        assert_identical(ops.mask_iou(first, second, mode), torch.tensor([[4 / whole, 0], [0, 0]]))


@given(SEEDS, SIZES, st.booleans())
def test_overlaps_are_pycocotools(seed, size, crowd):
    both = [random_masks(Draw(seed + offset), count, size) for offset, count in [(0, 10), (1, 70)]]
    rles = [pycocotools.mask.encode(np.asfortranarray(masks.bool().permute(1, 2, 0), np.uint8)) for masks in both]
    expected = torch.from_numpy(pycocotools.mask.iou(*rles, [crowd] * 70)).float()
    assert_identical(ops.mask_iou(*both, "iof" if crowd else "iou"), expected)


@given(SEEDS, SIZES, MODES)
def test_overlaps_do_not_depend_on_how_pixels_are_arranged(seed, size, mode):
    masks = random_masks(Draw(seed), 6, size)
    for arranged in (masks.flatten(1)[:, None], masks.flatten(1)[..., None], masks.mT):
        assert_identical(ops.mask_iou(arranged, arranged[:4], mode), ops.mask_iou(masks, masks[:4], mode))


def test_counts_are_exact_past_float32():
    masks = torch.ones(2, 4097, 4097, dtype=torch.bool)
    masks[1, 0, 0] = False
    expected = torch.tensor([[1 - 1 / 4097**2]])
    assert expected < 1
    for function in (ops.mask_iou, definition_of("mask_iou")):
        assert_identical(function(masks[:1], masks[1:]), expected)


def test_only_a_kept_mask_suppresses():
    chain = filled([(0, 0, 6, 1), (2, 0, 8, 1), (4, 0, 10, 1)], (1, 10))
    scores = torch.tensor([0.9, 0.8, 0.7])
    assert ops.mask_nms(chain, scores, 0.4).tolist() == [0, 2]
    assert ops.mask_nms(chain, scores, 0.5).tolist() == [0, 1, 2]  # neighbours overlap by exactly that
    assert ops.mask_nms(chain, scores, 0.4, torch.tensor([7, 10**15, 10**15])).tolist() == [0, 1]


def test_the_better_mask_is_the_first_of_iof():
    part_and_whole = filled([(0, 0, 2, 1), (0, 0, 10, 1)], (1, 10))
    assert ops.mask_nms(part_and_whole, torch.tensor([1.0, 0]), 0.5, mode="iof").tolist() == [0]
    assert ops.mask_nms(part_and_whole, torch.tensor([0.0, 1]), 0.5, mode="iof").tolist() == [1, 0]
    assert ops.mask_nms(part_and_whole, torch.tensor([0.0, 1]), 0.5, mode="ios").tolist() == [1]


def test_ties_nan_scores_and_empty_masks():
    masks = filled([(0, 0, 2, 2), (0, 0, 2, 2), (0, 0, 0, 0), (0, 0, 0, 0)], (2, 2))
    assert ops.mask_nms(masks, torch.tensor([-0.0, 0, 0, math.nan]), 0.0).tolist() == [3, 0, 2]
    assert ops.mask_nms(masks, torch.zeros(4), -1).tolist() == [0]
    assert ops.mask_nms(masks, torch.zeros(4), math.nan).tolist() == [0, 1, 2, 3]


@given(SEEDS, st.sampled_from([0.0, 0.25, 0.5, 0.6, 0.9]), st.sampled_from([1, 2, 50]))
def test_on_filled_boxes_it_is_batched_nms(seed, threshold, classes):
    draw = Draw(seed)
    corners, scores, idxs = draw.indices(70, 300, 2), draw.indices(40, 300).float(), draw.indices(classes, 300)
    boxes = torch.cat([corners, corners + 1 + draw.indices(20, 300, 2)], 1)
    kept = ops.mask_nms(filled(boxes.tolist(), (90, 90)), scores, threshold, idxs)
    assert_identical(kept, ops.batched_nms(boxes, scores, idxs, threshold))


@given(SEEDS, SIZES, MODES, st.floats(0, 1))
def test_suppression_is_the_textbooks(seed, size, mode, threshold):
    draw = Draw(seed)
    masks, scores = random_masks(draw, 40, size), draw.normal(40)
    assert_identical(
        ops.mask_nms(masks, scores, threshold, mode=mode), plain_mask_nms(masks, scores, threshold, None, mode)
    )
