import json

import numpy as np
import pycocotools.mask
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw, assert_identical
from records._binary_masks import random_masks
from records.rle import lengths_in, text_of
from support import torchscript

from mylib import ops

SEEDS = st.integers(0, 10**6)
SIZES = st.tuples(st.sampled_from([1, 2, 7, 40, 511]), st.sampled_from([1, 5, 63, 64, 65, 150]))


def by_pycocotools(masks):
    return [pycocotools.mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks.bool().numpy()]


def test_runs_go_down_the_columns_and_start_with_clear_pixels():
    masks = torch.tensor([[[0, 1, 0], [1, 1, 0]], [[1, 1, 1], [1, 1, 1]], [[0, 0, 0], [0, 0, 0]]])
    assert [rle["counts"] for rle in ops.encode_rle(masks, compressed=False)] == [[1, 3, 2], [0, 6], [6]]
    assert ops.encode_rle(masks)[0] == {"size": [2, 3], "counts": b"132"}


def test_values_that_differ_are_one_run():
    masks = torch.zeros(1, 4, 4, dtype=torch.uint8)
    masks[0, 1:3, 1] = torch.tensor([255, 254])
    assert pycocotools.mask.area(ops.encode_rle(masks)).tolist() == [2]


@given(SEEDS, SIZES)
def test_encodes_as_pycocotools_does(seed, size):
    masks = random_masks(Draw(seed), 4, size).bool()
    masks[0] = ~masks[0]
    expected = by_pycocotools(masks)
    assert ops.encode_rle(masks) == expected
    assert pycocotools.mask.frPyObjects(ops.encode_rle(masks, compressed=False), *size) == expected


@given(SEEDS, SIZES)
def test_decodes_each_form_and_a_mixture(seed, size):
    masks = random_masks(Draw(seed), 4, size).bool()
    masks[0] = ~masks[0]
    as_bytes, as_lists = by_pycocotools(masks), ops.encode_rle(masks, compressed=False)
    as_json = json.loads(json.dumps(as_bytes, default=bytes.decode))
    as_arrays = [{key: np.array(value, np.uint32) for key, value in rle.items()} for rle in as_lists]
    for rles in (as_bytes, as_lists, as_json, as_arrays, [as_lists[0], as_json[1], as_bytes[2], as_arrays[3]]):
        assert_identical(ops.decode_rle(rles), masks)


def test_runs_of_no_pixels_are_read():
    assert ops.decode_rle([{"size": (2, 2), "counts": (0, 1, 0, 1, 0, 0, 2, 0)}]).tolist() == [[[1, 0], [1, 0]]]


def test_whole_numbers_may_have_a_point():
    assert ops.decode_rle(json.loads('[{"size": [1.0, 3.0], "counts": [1.0, 2e0]}]')).tolist() == [[[0, 1, 1]]]


def test_nothing_to_encode_or_decode():
    assert ops.encode_rle(torch.zeros(0, 3, 4)) == []
    assert ops.decode_rle([]).shape == (0, 0, 0) and ops.decode_rle([], size=(3, 4)).shape == (0, 3, 4)
    for compressed in (True, False):
        assert ops.decode_rle(ops.encode_rle(torch.zeros(2, 0, 4), compressed)).shape == (2, 0, 4)


def rle(counts, size=(2, 3)):
    return {"size": size, "counts": counts}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (rle([7, -1]), "mask 1 must add up to 2 x 3 = 6, got at least 7"),
        (rle([-1, 7]), "mask 1 must not be negative, got -1"),
        (rle("O7"), "mask 1 must not be negative, got -1"),
        (rle([1, 4]), "mask 1 must add up to 2 x 3 = 6, got 5"),
        (rle(""), "must add up to 2 x 3 = 6, got 0"),
        (rle([1, 2**63 - 1, 2**63 - 1, 7]), "must add up|more than 12 characters"),
        (rle([2**64 + 6]), r"counts of rles\[1\] must be bytes, str or a list of 64-bit integers"),
        (rle([2.5, 3.5]), r"counts of rles\[1\] must be .* got \[2.5, 3.5\]"),
        (rle(None), "got None"),
        (rle("6P"), "end in the middle of a number"),
        (rle("P" * 1000 + "0"), "more than 12 characters"),
        (rle("b'6'"), "must be characters from '0' to 'o' .* got code 39"),
        (rle("3 3"), "got code 32"),
        (rle("é\ud800"), "got code 195"),
        (rle([6], (3, 2)), r"all masks must have size \[2, 3\], got \[3, 2\] in rles\[1\]"),
        (rle([6], (1, 2, 3)), r"size of rles\[1\] must be two"),
        (rle([6], "23"), r"size of rles\[1\] must be two"),
        ({"counts": [6]}, r"rles\[1\] must be a dict of size and counts"),
        ([[0, 0, 2, 0, 2, 2]], r"rles\[1\] holds polygons, which need the image's size"),
    ],
)
@pytest.mark.parametrize("good", [rle("6"), rle([6])], ids=["text", "list"])
def test_says_what_is_wrong_and_where(good, bad, message):
    with pytest.raises(ValueError, match=f"decode_rle: .*({message})"):
        ops.decode_rle([good, bad])


def test_one_bare_dict_is_refused():
    with pytest.raises(TypeError, match=r"for one, pass \[rle\]"):
        ops.decode_rle(rle([6]))


@pytest.mark.parametrize(
    ("size", "count", "message"),
    [
        ((2**16, 2**15 + 1), 1, "size must be at most 2147483648 pixels"),
        ((2**62, 4), 1, "size must be at most"),
        ((0, 2**62), 1, "size must be at most"),
        ((-2, -3), 1, "size must not be negative"),
        ((2**15, 2**15), 10**4, "one call decodes at most 17179869184 pixels"),
    ],
)
def test_refuses_sizes_past_its_limits(size, count, message):
    with pytest.raises(ValueError, match=message):
        ops.decode_rle([rle([size[0] * size[1] % 2**63], size)] * count)


@settings(max_examples=500)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=9),
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 2), st.binary(max_size=2) | st.sampled_from([b"0", b"P"]))),
)
def test_damaged_text_gives_its_own_mask_or_a_value_error(lengths, edits):
    lengths = [*lengths, -sum(lengths) % 4]
    size, text = [4, sum(lengths) // 4], bytearray(text_of(lengths))
    for position, removed, inserted in edits[:2]:
        text[position : position + removed] = inserted
    try:
        lengths = lengths_in(list(text))
    except AssertionError:
        lengths = [-1]
    if min(lengths, default=0) < 0 or sum(lengths) != 4 * size[1]:
        with pytest.raises(ValueError, match="decode_rle: the counts of mask 0"):
            ops.decode_rle([rle(text, size)])
    else:
        pixels = [run % 2 for run, length in enumerate(lengths) for _ in range(length)]
        assert ops.decode_rle([rle(text, size)])[0].T.flatten().tolist() == pixels


@pytest.mark.parametrize("size", [(1, 300), (300, 1), (2, 150), (90, 3), (3, 70), (30, 15)])
def test_many_thin_masks_are_shared_among_threads(size):
    masks = torch.rand(400, *size) < torch.rand(400, 1, 1) ** 3
    rles = ops.encode_rle(masks)
    assert rles == by_pycocotools(masks) == ops.encode_rle(masks.float())
    assert_identical(ops.decode_rle(rles), masks)


@pytest.mark.parametrize("counts", ["6\n6", b"6\n6"])
def test_a_line_break_in_the_counts_makes_no_second_mask(counts):
    with pytest.raises(ValueError, match=r"mask 1 must be characters .* got code 10"):
        ops.decode_rle([rle(counts[:1], [2, 3]), rle(counts, [2, 3])])


def test_an_array_of_lengths_among_bytes_is_not_read_as_text():
    masks = ops.decode_rle([rle(b"U2", [1, 69]), rle(np.array([0, 69], np.uint8), [1, 69])])
    assert masks.sum((1, 2)).tolist() == [0, 69]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "capture",
    [lambda f, masks: torchscript.trace(f, masks), lambda f, _: torch.compile(f, backend="eager")],
    ids=["trace", "compile"],
)
def test_a_round_trip_runs_inside_a_captured_function(capture):
    masks = torch.rand(3, 5, 6) > 0.5
    assert_identical(capture(lambda given: ops.decode_rle(ops.encode_rle(given)) & given, masks)(masks), masks)
