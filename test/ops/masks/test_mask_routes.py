import io
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records import FLOAT_DTYPES
from records._route_reach import reach_in_doubt
from support import torchscript
from support.memory import peak_bytes
from torch.nn.functional import interpolate

from mylib import ops
from mylib.ops import assemble_masks, mask_stability, paste_masks, resize_argmax, resize_masks
from mylib.ops._definition import definition_of
from mylib.ops._mask_routes import tamed

sides = st.tuples(st.integers(1, 40), st.integers(1, 150))


@st.composite
def routes(draw):
    """A map's size, and the keywords of a route from it."""
    source, via, crop = draw(sides), draw(st.none() | sides), None
    if draw(st.booleans()):
        starts = [draw(st.integers(0, side - 1)) for side in via or source]
        crop = starts + [draw(st.integers(1, side - start)) for side, start in zip(via or source, starts, strict=True)]
    return source, {"size": draw(sides), "via": via, "crop": crop}


def tent_matrix(source, size):
    """A resize of one axis as a matrix: each pixel weighs 1 less its distance from the sample."""
    position = ((torch.arange(size, dtype=torch.float64) + 0.5) * source / size - 0.5).clamp(0, source - 1)
    return (1 - (position[:, None] - torch.arange(source)).abs()).clamp(min=0)


def by_matrices(maps, size, via=None, crop=None):
    def axis(i):
        first = tent_matrix(maps.shape[i - 2], (via or maps.shape[-2:])[i])
        first = first[crop[i] : crop[i] + crop[i + 2]] if crop else first
        return tent_matrix(len(first), size[i]) @ first

    return axis(0) @ maps.double() @ axis(1).T


@given(routes(), st.sampled_from([torch.float32, torch.float64]))
def test_values_and_gradients_are_a_product_of_matrices(route, dtype):
    source, way = route
    logits = torch.randn(2, *source, dtype=dtype, requires_grad=True)
    actual, expected = resize_masks(logits, threshold=None, **way), by_matrices(logits, **way)
    slack = 3e-4 if dtype == torch.float32 else 1e-11  # a position rounds at the scale of the map's width
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=slack)
    upstream = torch.randn_like(actual)
    ours, theirs = (torch.autograd.grad(result, logits, upstream.to(result))[0] for result in (actual, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=slack * max(1, theirs.abs().max()))


@given(routes(), st.floats(-1, 1), st.floats(0, 2))
def test_masks_stability_and_labels_follow_the_values_exactly(route, threshold, offset):
    source, way = route
    logits = torch.randn(5, *source).mul(2).round() / 2  # with ties
    values = resize_masks(logits, threshold=None, **way)
    assert torch.equal(resize_masks(logits, threshold=threshold, **way), values > threshold)
    ratio = (values > threshold + offset).sum((1, 2)) / (values > threshold - offset).sum((1, 2))
    assert torch.equal(mask_stability(logits, threshold=threshold, offset=offset, **way), ratio.nan_to_num(0))
    best = values.gather(0, resize_argmax(logits, **way)[None])[0]
    torch.testing.assert_close(best, values.amax(0), rtol=0, atol=1e-6)


@given(routes(), st.sampled_from([-20, -0.3, 0, 0.7]), st.sampled_from([torch.float32, torch.float64, torch.float16]))
def test_specks_in_a_background_are_all_found(route, threshold, dtype):
    source, way = route
    backgrounds = torch.tensor([-30, -math.inf, math.nan, threshold, threshold - 1e-3], dtype=torch.float64)
    logits = torch.where(torch.rand(5, *source) < 2 / math.prod(source), 500, backgrounds[:, None, None]).to(dtype)
    values = resize_masks(tamed(logits), threshold=None, **way)
    assert torch.equal(resize_masks(logits, threshold=threshold, **way), values > threshold)
    for offset in (1, -1):
        ratio = (values > threshold + offset).sum((1, 2)) / (values > threshold - offset).sum((1, 2))
        assert torch.equal(mask_stability(logits, threshold=threshold, offset=offset, **way), ratio.nan_to_num(0, 0))


@given(routes(), st.integers(0, 40))
def test_assembles_inside_each_box(route, depth):
    source, way = route
    height, width = way["size"]
    prototypes, coefficients = torch.randn(depth, *source).double(), torch.randn(6, depth).double()
    boxes = ((torch.rand(6, 2, 2) * 1.4 - 0.2) * torch.tensor([width, height])).sort(1).values.flatten(1)
    boxes[:3] = boxes[:3].round()
    whole = by_matrices(torch.einsum("nc,chw->nhw", coefficients, prototypes), **way)
    expected = torch.zeros_like(whole)
    for i, (x1, y1, x2, y2) in enumerate(boxes.ceil().clamp(min=0).long().tolist()):
        expected[i, y1:y2, x1:x2] = whole[i, y1:y2, x1:x2]
    torch.testing.assert_close(assemble_masks(prototypes, coefficients, boxes, threshold=None, **way), expected)


def test_segment_anythings_route_differs_from_torch_only_at_the_threshold():
    logits = 10 * torch.randn(2, 256, 256)
    square = interpolate(logits[None], (1024, 1024), mode="bilinear")
    expected = interpolate(square[..., :683, :], (427, 640), mode="bilinear")[0]
    actual = resize_masks(logits, (427, 640), via=(1024, 1024), crop=(0, 0, 683, 1024))
    assert (expected[actual != (expected > 0)].abs() < 1e-5).all()


def test_the_threshold_itself_is_not_set(device):
    logits = torch.tensor([[[-1.0, 0.0, 1.0]]], device=device)
    assert resize_masks(logits, (1, 3)).tolist() == [[[False, False, True]]]
    assert mask_stability(logits, (1, 3), offset=0.5).tolist() == [0.5]
    assert mask_stability(logits, (1, 3), threshold=5).tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.int64], ids=str)
def test_a_box_holds_its_first_edge_and_not_its_last(dtype, device):
    ones, box = torch.ones(1, 2, 2, device=device), torch.tensor([[1, 0, 3, 1]], device=device).to(dtype)
    mask = assemble_masks(ones, ones[0, :1, :1], box, (2, 4), threshold=-1)
    assert mask.int().tolist() == [[[0, 1, 1, 0], [0, 0, 0, 0]]]


def test_odd_boxes(device):
    boxes = [[3, 0, 1, 4], [math.nan, 0, 4, 4], [9, 9, 12, 12], [-math.inf, -1e30, math.inf, 1e30]]
    ones = torch.ones(1, 4, 1, device=device)
    masks = assemble_masks(ones, ones[0], torch.tensor(boxes, device=device), (4, 4))
    assert masks.sum((1, 2)).tolist() == [0, 0, 0, 16]


def test_half_prototypes_with_float_coefficients_give_float_values():
    prototypes, coefficients, boxes = torch.randn(4, 5, 6).half(), torch.randn(1, 4), torch.tensor([[0, 0, 9, 9]])
    actual, expected = (assemble_masks(p, coefficients, boxes, (9, 9), None) for p in (prototypes, prototypes.float()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_lowest_of_tied_classes_wins(device):
    scores = torch.randn(1, 5, 7, device=device).repeat(4, 1, 1)
    scores[0] -= 1
    assert (resize_argmax(scores, (20, 50)) == 1).all()


for_kernel_and_definition = pytest.mark.parametrize(
    "named", [partial(getattr, ops), definition_of], ids=["kernel", "definition"]
)


@for_kernel_and_definition
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("way", [{"size": (16, 16)}, {"size": (12, 100), "via": (8, 8)}, {"size": (4, 7)}], ids=str)
def test_a_banned_class_never_wins(named, dtype, way, device):
    argmax, scores = named("resize_argmax"), torch.randn(5, 4, 4, device=device).to(dtype)
    allowed = torch.tensor([1, 2, 4], device=device)
    scores[[0, 3]] = -math.inf
    assert torch.equal(argmax(scores, **way), allowed[argmax(scores[allowed], **way)])
    scores[allowed] = torch.finfo(dtype).min
    assert torch.isin(argmax(scores, **way), allowed).all()


@for_kernel_and_definition
def test_infinite_logits_decide_as_large_ones_do(named, device):
    signs = torch.randint(2, (3, 5, 21), device=device) * 2.0 - 1
    infinite, size = signs * math.inf, (20, 84)
    expected = interpolate(signs[None], size, mode="bilinear")[0]  # in 64ths, so it is exact
    clear_cut = expected != 0
    assert torch.equal(named("resize_masks")(infinite, size)[clear_cut], (expected > 0)[clear_cut])
    best = expected.gather(0, named("resize_argmax")(infinite, size)[None])[0]
    assert torch.equal(best, expected.amax(0))

    certain, box = infinite[:1].abs(), torch.tensor([[0.0, 0, 84, 20]], device=device)
    assert named("mask_stability")(certain.where(signs[:1] > 0, 0), (10, 42)).item() == pytest.approx(
        (interpolate(signs[None, :1].clamp(min=0), (10, 42), mode="bilinear") > 0).float().mean().item()
    )
    assert named("assemble_masks")(certain, torch.ones(1, 1, device=device), box, size).all()
    assert named("paste_masks")(certain[:, :, :5], box[:, [0, 0, 3, 3]] / 4, (5, 5)).all()


def test_nan_reaches_the_pixels_that_it_does_in_torch():
    scores = torch.randn(6, 9, 11)
    scores[2, 1, 1] = scores[4, 1, 2] = scores[0, 8, 10] = math.nan
    expected = interpolate(scores[None], (36, 44), mode="bilinear")[0]
    assert torch.equal(resize_masks(scores, (36, 44), None).isnan(), expected.isnan())
    assert torch.equal(resize_argmax(scores, (36, 44)), expected.argmax(0))


def test_only_a_position_on_a_pixels_centre_leaves_a_nans_reach_to_rounding():
    maps = torch.tensor([[[math.nan, 1, 2, 3, 4, 5]]], dtype=torch.float64)
    doubt = reach_in_doubt(maps, (1, 22), None, None).flatten()
    assert doubt.nonzero().tolist() == [[5]]  # (5 + 0.5) * 6 / 22 - 0.5 is 1
    assert resize_masks(maps, (1, 22), None).flatten()[~doubt].isnan().tolist() == [True] * 5 + [False] * 16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_labels_of_many_classes_in_a_batch(layout):
    scores = torch.randn(2, 700, 5, 40).contiguous(memory_format=layout)
    expected = torch.stack([resize_masks(image, (12, 170), None).argmax(0) for image in scores])
    assert torch.equal(resize_argmax(scores, (12, 170)), expected)


def test_memory_is_the_result_and_little_more():
    maps, size = torch.randn(8, 64, 64), (2160, 3840)
    boxes, route = torch.tensor([[0.0, 0, 3840, 2160]] * 8), {"via": (4096, 4096), "crop": (0, 0, 2304, 4096)}
    result, spare = 8 * 2160 * 3840, 8 << 20
    assert peak_bytes(lambda: resize_masks(maps, size, **route), "cpu") < result + spare
    assert peak_bytes(lambda: assemble_masks(maps, torch.eye(8), boxes, size, **route), "cpu") < result + spare
    assert peak_bytes(lambda: paste_masks(maps, boxes, size), "cpu") < result + spare
    assert peak_bytes(lambda: resize_argmax(maps, size, **route), "cpu") < result + spare
    assert peak_bytes(lambda: mask_stability(maps, size, **route), "cpu") < spare


class SizedByImage(torch.nn.Module):
    def forward(self, maps, boxes, image):
        size, (height, width) = image.shape, image.shape
        route = {"via": (2 * width, 64), "crop": (1, 0, height, 50)}
        return (
            resize_masks(maps, size, None, **route),
            assemble_masks(maps, maps[:, 0, :3], boxes, size, **route),
            mask_stability(maps, size, **route),
            resize_argmax(maps, size, **route),
            paste_masks(maps, boxes, size),
        )


def by_compile(module, inputs):
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs)
    return torch.compiler.set_stance("fail_on_recompile")(lambda *others: compiled(*others))


def by_export(module, inputs):
    image = {0: torch.export.Dim("height", min=2), 1: torch.export.Dim("width", min=2)}
    return torch.export.export(module, inputs, dynamic_shapes=(None, None, image)).module()


def by_trace_and_save(module, inputs):
    saved = io.BytesIO(torchscript.trace(module, inputs).save_to_buffer())
    return torchscript.load(saved)


@pytest.mark.parametrize("capture", [by_compile, by_export, by_trace_and_save])
def test_sizes_stay_values(capture):
    maps, boxes = torch.randn(3, 7, 7), torch.tensor([[1.0, 2, 15, 12]] * 3)
    captured = capture(SizedByImage(), (maps, boxes, torch.empty(13, 17)))
    inputs = (maps, boxes, torch.empty(21, 30))
    torch.testing.assert_close(captured(*inputs), SizedByImage()(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("width", [1, 5])
def test_a_tall_thin_result_follows_its_route(width):
    maps, size, route = torch.randn(3, 9, 14).double(), (50, width), {"via": (20, 31), "crop": (2, 5, 17, 11)}
    between = torch.nn.functional.interpolate(maps[None], (20, 31), mode="bilinear")[..., 2:19, 5:16]
    expected = torch.nn.functional.interpolate(between, size, mode="bilinear")[0]
    torch.testing.assert_close(resize_masks(maps, size, None, **route), expected)
    stability = (expected > 0.5).sum((1, 2)) / (expected > -0.5).sum((1, 2))
    torch.testing.assert_close(mask_stability(maps, size, 0.0, 0.5, **route), stability)


@given(routes(), st.integers(6, 35), st.sampled_from(FLOAT_DTYPES), st.booleans(), st.integers(1, 30))
def test_a_stack_of_maps_gives_the_bits_of_each_alone(route, count, dtype, channels_last, width):
    """Many small results are resized together, with a map in each lane."""
    source, way = route
    way["size"] = way["size"][0], width
    logits = torch.randn(count, *source).to(dtype)
    logits[0, 0, 0], logits[1, -1, -1], logits[-1, 0, -1] = math.inf, math.nan, -math.inf
    stack = logits.permute(1, 2, 0).contiguous().permute(2, 0, 1) if channels_last else logits
    for resize in (resize_masks, partial(resize_masks, threshold=None), mask_stability):
        alone = torch.cat([resize(one[None], **way) for one in logits])
        torch.testing.assert_close(resize(stack, **way), alone, rtol=0, atol=0, equal_nan=True)
    values = torch.cat([resize_masks(tamed(one[None]), threshold=None, **way) for one in logits])
    best = values.gather(0, resize_argmax(stack, **way)[None])[0]
    torch.testing.assert_close(best, values.amax(0), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_channels_last_prototypes_give_the_same_masks(dtype):
    prototypes, coefficients = torch.randn(37, 45, 51, dtype=dtype), torch.randn(3, 37, dtype=dtype)
    rest = coefficients, torch.tensor([[0.0, 0, 70, 60]]).expand(3, 4), (60, 70), None
    last = prototypes.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    assert torch.equal(assemble_masks(last, *rest), assemble_masks(prototypes, *rest))
