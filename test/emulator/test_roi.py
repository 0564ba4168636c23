"""The paths of the RoI kernels that the records' small samples miss, against the CPU kernels."""

import pytest
import torch
from records import Draw, all_records, assert_identical, map_tensors

from emulator import ASCENDING, DESCENDING, SHUFFLED, cuda_kernels
from mylib import ops

OPERATORS = ["roi_align", "roi_align_rotated", "multiscale_roi_align", "ps_roi_align", "roi_pool", "ps_roi_pool"]

# Channels of the result, map size, boxes, output size, sampling ratio.
SHAPES = {
    "several channel tiles, transposed": (132, (5, 14), 3, [3, 3], 1),
    "odd channels, transposed": (67, (9, 8), 5, [2, 3], 1),
    "several bin tiles": (5, (9, 11), 2, [9, 15], 2),
    "several rounds of samples": (5, (19, 21), 2, [3, 4], 7),
    "one bin of many samples": (5, (30, 41), 3, [1, 1], -1),
    "few channels, more bins than threads": (3, (19, 21), 9, [16, 15], -1),
    "more boxes than a warp": (1, (9, 9), 70, [2, 1], 2),
}


def arguments_for(name, shape, dtype=torch.float32):
    channels, (height, width), count, output_size, sampling_ratio = shape
    draw = Draw(0)
    channels *= output_size[0] * output_size[1] if name.startswith("ps_") else 1
    features = draw.normal(2, channels, height, width).to(dtype)
    boxes = draw.boxes(count, height, width)
    if name == "roi_align_rotated":
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        boxes = torch.cat([centres, sizes, draw.uniform(-180, 180, count, 1)], 1)
    boxes = torch.cat([draw.indices(2, count, 1), boxes], 1).to(torch.promote_types(dtype, torch.float32))
    arguments = {"input": features, "boxes": boxes, "output_size": output_size}
    if name == "multiscale_roi_align":
        del arguments["input"]
        pyramid = [features, features[:, :, ::2, ::2].contiguous()]
        arguments |= {"features": pyramid, "scales": [1.0, 0.5], "canonical_scale": 4.0, "canonical_level": 1}
    return arguments | ({"sampling_ratio": sampling_ratio} if "align" in name else {})


def check(name, arguments, order, deterministic):
    record = all_records()[name]
    with cuda_kernels(order, deterministic=deterministic):
        actual = record.with_gradients(record.function, arguments)
    record.assert_matches(actual, record.with_gradients(record.function, arguments), arguments)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_tiles(name, shape):
    check(name, arguments_for(name, SHAPES[shape]), SHUFFLED, deterministic=False)
    check(name, arguments_for(name, SHAPES[shape], torch.bfloat16), DESCENDING, deterministic=False)
    check(name, arguments_for(name, SHAPES[shape], torch.float64), ASCENDING, deterministic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((72, (18, 35), 3, [7, 7], 2), id="whole packs, several tiles"),
        pytest.param((67, (17, 5), 2, [9, 17], -1), id="odd channels, several pieces"),
        pytest.param((8, (19, 21), 2, [2, 1], 35), id="several rounds along both axes"),
    ],
)
def test_upright_boxes_in_each_layout(shape, layout, dtype):
    arguments = arguments_for("multiscale_roi_align", shape, dtype) | {"aligned": True}
    arguments = map_tensors(lambda tensor: tensor.contiguous(memory_format=layout), arguments, ["features"])
    check("multiscale_roi_align", arguments, SHUFFLED, deterministic=False)


def test_an_inverted_box_is_sampled_backwards():
    arguments = arguments_for("roi_align", (5, (20, 37), 3, [3, 9], 3)) | {"aligned": True}
    arguments["boxes"] = arguments["boxes"][:, [0, 3, 4, 1, 2]]
    check("roi_align", arguments, SHUFFLED, deterministic=False)


@pytest.mark.parametrize(
    ("size", "boxes"),
    [
        pytest.param((1026, 1, 1, 2), [[1, 0, 0, 1, 1], [1025, 0, 0, 2, 1]], id="images"),
        pytest.param((1, 1, 2, 560), [[0, 3, 0, 9, 1], [0, 515, 0, 521, 1], [0, 1, 0, 558, 2]], id="tiles"),
    ],
)
def test_boxes_that_share_their_sets_stay_apart(size, boxes):
    arguments = {"input": Draw(0).normal(*size).float(), "boxes": torch.tensor(boxes).float(), "output_size": [1, 2]}
    check("roi_align", arguments, ASCENDING, deterministic=False)


def test_more_boxes_than_a_block_looks_through_at_once():
    boxes = torch.full((256 * 32 + 40, 5), torch.nan)
    boxes[:, 0], boxes[::137, 1:] = 0, Draw(0).boxes(61, 9, 9).float()
    check("roi_align", {"input": torch.randn(1, 1, 9, 9), "boxes": boxes, "output_size": [1, 1]}, SHUFFLED, False)


@pytest.mark.parametrize("channels", [1, 9])
@pytest.mark.parametrize("name", ["roi_align", "multiscale_roi_align"])
def test_upright_boxes_give_the_same_bits_in_any_order_unasked(name, channels):
    record, arguments, results = all_records()[name], arguments_for(name, (channels, (9, 20), 12, [3, 3], 2)), []
    for order in (ASCENDING, DESCENDING, SHUFFLED):
        with cuda_kernels(order):
            results.append(record.with_gradients(record.function, arguments))
        assert_identical(results[-1], results[0])


def test_an_infinite_gradient_reaches_only_the_pixels_of_its_bin():
    features, upstream = torch.ones(1, 1, 12, 12, requires_grad=True), torch.ones(1, 1, 2, 2)
    upstream[0, 0, 0, 1] = torch.inf
    with cuda_kernels():
        ops.roi_align(features, torch.tensor([[0, 0.5, 0.5, 8.5, 8.5]]), 2, sampling_ratio=1).backward(upstream)
    assert (~features.grad[0, 0].isfinite()).nonzero().tolist() == [[2, 6], [2, 7], [3, 6], [3, 7]]


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_a_block_takes_one_task_after_another(name):
    for order in (ASCENDING, DESCENDING):
        check(name, arguments_for(name, (36, (24, 30), 40, [3, 4], 1)), order, deterministic=False)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("channels", [2, 5])
@pytest.mark.parametrize("name", ["roi_align", "roi_align_rotated"])
def test_a_huge_box_costs_no_more_than_the_map(name, channels, deterministic):
    box = [0, 0, 0, 1e5, 1e5] if name == "roi_align" else [0, 40, -30, 1e5, 1e5, 25]
    record = all_records()[name]
    arguments = {
        "input": Draw(0).normal(1, channels, 9, 11),
        "boxes": torch.tensor([box]).double(),
        "output_size": [2, 2],
    }
    with cuda_kernels(deterministic=deterministic):
        actual = record.with_gradients(record.function, arguments)
    assert actual[0].count_nonzero() > 0
    torch.testing.assert_close(actual, record.expected(arguments), rtol=1e-9, atol=0)


@pytest.mark.parametrize("channels", [1, 5])
def test_a_sample_off_the_map_reads_no_pixel(channels):
    features = torch.ones(1, channels, 8, 8)
    features[0, 0, 0, 0] = torch.nan
    with cuda_kernels():
        pooled = ops.roi_align(features, torch.tensor([[0.0, 4, 4, 20, 20]]), 2, sampling_ratio=2)
    assert pooled.flatten().tolist() == [0.25, 0, 0, 0] * channels


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_argmax_outside_the_map_asserts(deterministic):
    grad, boxes, argmax = torch.ones(1, 1, 1, 1), torch.zeros(1, 5), torch.full((1, 1, 1, 1), 16, dtype=torch.int32)
    with cuda_kernels(deterministic=deterministic), pytest.raises(RuntimeError, match="argmax must hold pixels"):
        torch.ops.mylib._roi_pool_backward(grad, boxes, [1, 1, 4, 4], False, argmax)
