"""The ways in which a call is cut up: small boxes apart from large ones, waves of taps, and bands of the gradient."""

import pytest
import torch
from records import all_records, assert_identical
from support.memory import peak_bytes

from mylib import ops

NAMES = ["roi_align", "roi_align_rotated", "roi_pool", "ps_roi_align", "ps_roi_pool"]
each_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def sample(name, shape, count, most_side, size, layout=torch.contiguous_format, ratio=-1):
    """Boxes of all sizes up to `most_side`, some of them inverted or off the map."""
    generator = torch.Generator().manual_seed(0)
    images, channels, height, width = shape
    channels *= size[0] * size[1] if name.startswith("ps_") else 1
    input = torch.randn(images, channels, height, width, generator=generator).contiguous(memory_format=layout)
    index, centre, side, angle = torch.rand(count, 6, generator=generator).split([1, 2, 2, 1], 1)
    index, centre = (index * images).floor(), (centre * 1.2 - 0.1) * torch.tensor([width, height])
    side = (side**2 - 0.02) * most_side
    columns = [centre, side, angle * 360] if name == "roi_align_rotated" else [centre - side / 2, centre + side / 2]
    options = {"sampling_ratio": ratio} if "align" in name else {}
    return {"input": input, "boxes": torch.cat([index, *columns], 1), "output_size": size, **options}


def on_threads(threads, name, arguments):
    torch.set_num_threads(threads)
    record = all_records()[name]
    return record.with_gradients(record.function, arguments)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("channels", "size", "ratio"), [(1, [1, 1], -1), (19, [1, 1], 1), (3, [1, 2], 1), (2, [2, 3], -1)]
)
@each_layout
def test_small_boxes_among_large_ones_match_the_reference(name, channels, size, ratio, layout):
    arguments, record = sample(name, (2, channels, 30, 41), 40, 40, size, layout, ratio), all_records()[name]
    record.assert_matches(on_threads(2, name, arguments), record.expected(arguments), arguments)


@pytest.mark.parametrize(("name", "ratio"), [("roi_align", -1), ("roi_align", 2), ("roi_pool", -1)])
@pytest.mark.parametrize(("channels", "size"), [(16, [3, 2]), (70, [9, 8])])
def test_a_map_that_is_read_many_times_over_matches_the_reference(name, ratio, channels, size):
    """It is pooled from a tile, or from several if threads are many."""
    arguments, record = sample(name, (2, channels, 11, 19), 60, 30, size, ratio=ratio), all_records()[name]
    serial = on_threads(1, name, arguments)
    record.assert_matches(serial, record.expected(arguments), arguments)
    assert_identical(on_threads(12, name, arguments), serial)


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
@pytest.mark.parametrize(("channels", "size", "ratio"), [(1, [1, 1], 1), (1, [1, 1], 2), (2, [2, 1], 1)])
def test_boxes_of_a_few_samples_match_the_reference(name, channels, size, ratio):
    arguments, record = sample(name, (2, channels, 9, 14), 80, 20, size, ratio=ratio), all_records()[name]
    record.assert_matches(on_threads(2, name, arguments), record.expected(arguments), arguments)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("channels", "width"), [(3, 50), (19, 50), (19, 5)])
@each_layout
def test_bands_of_the_gradient_keep_its_bits(name, channels, width, layout):
    for size, ratio in [([3, 2], -1), ([11, 3], 2)]:
        arguments = sample(name, (1, channels, 67, width), 150, 60, size, layout, ratio)
        assert_identical(on_threads(12, name, arguments), on_threads(1, name, arguments))


@pytest.mark.parametrize(
    ("name", "width", "count", "ratio"),
    [
        ("roi_align", 40, 300, 256),
        ("roi_align", 5, 300, 256),
        ("ps_roi_align", 40, 300, 256),
        ("roi_align_rotated", 40, 150, 12),
    ],
)
@each_layout
def test_waves_of_boxes_keep_the_bits(name, width, count, ratio, layout):
    """A wave grows with the threads: these are two or more on one thread, and one on four."""
    arguments = sample(name, (3, 17, 11, width), count, 30, [3, 3], layout, ratio)
    assert_identical(on_threads(1, name, arguments), on_threads(4, name, arguments))


def test_the_taps_of_large_rotated_boxes_are_not_all_held_at_once():
    torch.set_num_threads(1)
    input, boxes = torch.randn(1, 17, 256, 256), torch.tensor([[0, 128, 128, 200, 200, 30.0]]).repeat(600, 1)
    assert peak_bytes(lambda: ops.roi_align_rotated(input, boxes, 7), "cpu") < 55e6  # all would take 220 MB


def test_a_rotated_crop_converts_no_image():
    input, box = torch.zeros(4, 3, 1080, 1920, dtype=torch.bfloat16), torch.tensor([[2, 900, 500, 100, 100, 30.0]])
    assert peak_bytes(lambda: ops.roi_align_rotated(input, box, 32), "cpu") < 10e6  # one image would take 25 MB


def test_a_million_small_boxes_take_little_memory():
    arguments = sample("roi_align", (1, 1, 100, 100), 1_000_000, 4, [1, 1], ratio=1)
    assert peak_bytes(lambda: ops.roi_align(**arguments), "cpu") < 30e6


@pytest.mark.parametrize("name", ["ps_roi_align", "ps_roi_pool"])
@pytest.mark.parametrize(("channels", "size"), [(4, [2, 2]), (13, [3, 4]), (21, [1, 9]), (43, [2, 1])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_position_sensitive_maps_under_many_boxes_match_the_reference(name, channels, size, dtype):
    """Each bin's planes are pooled from a tile."""
    arguments, record = sample(name, (2, channels, 13, 21), 45, 30, size), all_records()[name]
    arguments["input"] = arguments["input"].to(dtype)
    serial = on_threads(1, name, arguments)
    record.assert_matches(serial, record.expected(arguments), arguments)
    assert_identical(on_threads(12, name, arguments), serial)


@pytest.mark.parametrize("name", ["roi_align", "roi_align_rotated", "ps_roi_pool"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_shares_of_many_small_boxes_add_up_to_the_reference(name, dtype):
    arguments, record = sample(name, (2, 2, 9, 14), 1300, 3, [1, 1], ratio=2), all_records()[name]
    arguments["input"] = arguments["input"].to(dtype)
    serial = on_threads(1, name, arguments)
    record.assert_matches(serial, record.expected(arguments), arguments)
    assert_identical(on_threads(12, name, arguments), serial)
