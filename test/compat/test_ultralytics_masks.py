"""ultralytics' masks under the switch. These hold for every release from 8.4.0 on, whose forms differ."""

import itertools

import pytest
import torch
from support.switched import assert_left_alone, assert_served_exactly, assert_switched
from support.yolo import ultralytics_module

import mylib
from mylib.compat.clients import Sample
from mylib.compat.clients.ultralytics import _assembly

FLIPS = 1e-5
SHAPES = [(96, 128), (24, 32), (100, 301), (201, 130), (150, 217), (17, 500), (90, 128)]


@pytest.fixture
def functions():
    if ultralytics_module("cfg").__version__.startswith("8.3."):
        pytest.skip("its masks are floats")
    return ultralytics_module("utils.ops")


def instances(count, height, width):
    """Some boxes cross each edge."""
    corners = (torch.rand(count, 2, 2) * 1.2 - 0.1).sort(1).values * torch.tensor([width, height])
    return torch.randn(8, 24, 32), torch.randn(count, 8), corners.flatten(1), (height, width)


def test_the_first_use_may_be_in_a_full_graph(functions):
    def both(*arguments):
        return functions.process_mask(*arguments, True), functions.process_mask_native(*arguments)

    arguments = instances(3, 96, 128)
    with mylib.accelerate(strict=True):
        compiled = torch.compile(both, backend="eager", fullgraph=True)(*arguments)
        assert all(map(torch.equal, compiled, both(*arguments)))


@pytest.mark.parametrize("count", [9, 50])
@pytest.mark.parametrize("shape", SHAPES)
def test_masks(functions, shape, count):
    protos, *rest = instances(count, *shape)
    for upsample in (False, True):
        assert_switched("process_mask", lambda u=upsample: functions.process_mask(protos, *rest, u), FLIPS)
    assert_switched("process_mask_native", lambda: functions.process_mask_native(protos.half(), *rest), FLIPS)


def test_the_probe_tells_apart_the_forms_of_all_releases():
    def masks(form):
        calls = list(_assembly._prototypes(Sample(), None))
        in_the_input = [_assembly._in_the_input(form, **call) for call in calls]
        in_the_image = [_assembly._in_the_image(form, *list(call.values())[:4]) for call in calls]
        return torch.cat([part.flatten() for part in in_the_input + in_the_image])

    assert all(
        (first != second).sum() > 20 for first, second in itertools.combinations(map(masks, _assembly._FORMS), 2)
    )


def test_no_masks(functions):
    with mylib.accelerate():
        masks = functions.process_mask_native(*instances(0, 50, 70))
    assert (masks.shape, masks.dtype) == ((0, 50, 70), torch.uint8)


def test_masks_under_autocast(functions):
    protos, coefficients, boxes, shape = instances(9, 96, 128)
    arguments = protos.bfloat16(), coefficients.bfloat16(), boxes, shape
    assert_served_exactly("process_mask", functions.process_mask, *arguments, True, flips=FLIPS)
    assert_served_exactly("process_mask_native", functions.process_mask_native, *arguments, flips=FLIPS)


def test_16_bit_boxes_crop_their_own_columns(functions):
    box = torch.tensor([[480, 0, 576, 64]], dtype=torch.bfloat16)
    arguments = torch.ones(1, 16, 160), torch.ones(1, 1), box, (64, 640)
    masks = assert_served_exactly("process_mask_native", functions.process_mask_native, *arguments, autocast=False)
    assert masks[0, 0].nonzero().flatten().tolist() == list(range(480, 576))
    assert_served_exactly("process_mask", functions.process_mask, *arguments, True, autocast=False)


def test_mask_iou_of_floats():
    mask_iou, masks = ultralytics_module("utils.metrics").mask_iou, torch.rand(9, 3000).round()
    assert_switched("mask_iou", lambda: mask_iou(masks[:4], masks[3:]))
    for some in (masks, masks.bfloat16()):
        assert_served_exactly("mask_iou", mask_iou, some[:4], some[3:])
    assert_left_alone("values other than 0 and 1", lambda: mask_iou(masks, masks / 2))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64, torch.bool])
@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_mask_iou_of_integers_does_not_wrap(dtype, eps):
    mask_iou, whole = ultralytics_module("utils.metrics").mask_iou, torch.ones(1, 1200, dtype=dtype)
    half = whole * (torch.arange(1200) < 600)
    with mylib.accelerate(check=True) as handle:
        assert mask_iou(whole, half, eps).tolist() == [[0.5]]
    assert not handle.differences and bool(handle.corrections) == (dtype in (torch.uint8, torch.int8))
