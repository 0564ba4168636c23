"""mmcv's own Python operators on the provided extension, against plain statements of mmcv's rules."""

import itertools
import math
import sys

import pytest
import torch
import torchvision
from records import ms_deform_attn
from support.extensions import restoring_imports
from torch.nn import functional as F
from torch.testing import assert_close

import mylib


@pytest.fixture(scope="module")
def mm():
    with restoring_imports("mmcv"):
        mylib.compat.provide("mmcv")
        yield pytest.importorskip("mmcv.ops")


def with_gradients(function, *tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*tensors)
    return result, *torch.autograd.grad(result, tensors, torch.arange(result.numel()).view_as(result).cos().to(result))


def whole_boxes(count):
    """Many of their IoUs are exactly 0.25 or 0.5."""
    corners = torch.randint(6, (count, 2)).float()
    return torch.cat([corners, corners + torch.randint(1, 5, (count, 2))], 1)


def overlaps(first, second, offset=0, mode="iou"):
    sides = (
        torch.minimum(first[:, None, 2:], second[:, 2:]) - torch.maximum(first[:, None, :2], second[:, :2])
    ) + offset
    shared = sides.clamp(min=0).prod(-1)
    of_first, of_second = ((boxes[:, 2:] - boxes[:, :2] + offset).prod(1) for boxes in (first, second))
    return shared / (of_first[:, None] + of_second - shared if mode == "iou" else of_first[:, None])


def greedy(scores, factors, min_score):
    """Takes the best box, and multiplies the others' scores by its row of factors."""
    scores, left, kept = scores.clone(), list(range(len(scores))), []
    while left:
        kept.append(max(left, key=scores.__getitem__))
        left.remove(kept[-1])
        scores[left] *= factors[kept[-1], left]
        left = [index for index in left if scores[index] >= min_score]
    return torch.tensor(kept), scores[kept]


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.6])
def test_nms_keeps_an_iou_that_equals_the_threshold_in_float32(mm, threshold, offset):
    boxes, scores = whole_boxes(80), torch.rand(80) + 0.1
    kept, _ = greedy(scores, overlaps(boxes, boxes, offset) <= threshold, 0.01)
    assert_close(mm.nms(boxes, scores, threshold, offset), (torch.cat([boxes, scores[:, None]], 1)[kept], kept))


@pytest.mark.parametrize("min_score", [0.05, 2.0, 0.0])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
def test_soft_nms(mm, method, offset, min_score):
    boxes, scores = whole_boxes(40), torch.rand(40)
    iou = overlaps(boxes, boxes, offset)
    factors = {"naive": iou < 0.25, "linear": 1 - iou * (iou >= 0.25), "gaussian": (-iou * iou / 0.4).exp()}[method]
    kept, new_scores = greedy(scores, factors, min_score)
    dets, indices = mm.soft_nms(boxes, scores, 0.25, 0.4, min_score, method, offset)
    assert_close((indices, dets), (kept, torch.cat([boxes[kept], new_scores[:, None]], 1)))


@pytest.mark.parametrize("threshold", [0.25, 0.6])
def test_nms_match_groups_at_an_iou_that_equals_the_threshold(mm, threshold):
    boxes, scores = whole_boxes(60), torch.rand(60)
    close, left, groups = overlaps(boxes, boxes) >= threshold, scores.argsort(descending=True).tolist(), []
    while left:
        groups.append([index for index in left if close[left[0], index]])
        left = [index for index in left if index not in groups[-1]]
    dets = torch.cat([boxes, scores[:, None]], 1)
    for given in (dets, dets.numpy()):
        assert [group.tolist() for group in mm.nms_match(given, threshold)] == groups


def test_no_boxes(mm):
    boxes, scores, x = torch.empty(0, 4), torch.empty(0), torch.randn(1, 2, 4, 4, requires_grad=True)
    assert mm.nms(boxes, scores, 0.5)[0].shape == mm.soft_nms(boxes, scores)[0].shape == (0, 5)
    assert mm.box_iou_rotated(torch.empty(0, 5), torch.ones(3, 5)).shape == (0, 3)
    for mode in ("avg", "max"):
        assert not with_gradients(lambda x, mode=mode: mm.roi_align(x, torch.empty(0, 5), 2, 1.0, 0, mode), x)[1].any()


@pytest.mark.parametrize(("offset", "mode"), list(itertools.product([0, 1], ["iou", "iof"])))
def test_bbox_overlaps(mm, offset, mode):
    first, second = whole_boxes(9), whole_boxes(9)
    expected = overlaps(first, second, offset, mode)
    assert_close(mm.bbox_overlaps(first, second[:5], mode, offset=offset), expected[:, :5])
    assert_close(mm.bbox_overlaps(first, second, mode, True, offset), expected.diag())


def rotated_boxes(count):
    return torch.rand(count, 5) * torch.tensor([6, 6, 6, 3, 6]) + torch.tensor([0, 0, 2, 1, -3])


def outline(box):
    """A positive angle turns x towards y, which is clockwise on an image."""
    shapely = pytest.importorskip("shapely")
    x, y, w, h, angle = box.tolist()
    return shapely.affinity.rotate(shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), angle, use_radians=True)


def shared_areas(first, second):
    return torch.tensor([[a.intersection(outline(b)).area for b in second] for a in map(outline, first)])


def rotated_iou(first, second):
    shared = shared_areas(first, second)
    return shared / (first[:, 2:4].prod(1, keepdim=True) + second[:, 2:4].prod(1) - shared)


def test_box_iou_rotated(mm):
    first, second, mirror = rotated_boxes(7), rotated_boxes(7), torch.tensor([1, 1, 1, 1, -1])
    expected = rotated_iou(first, second)
    assert_close(mm.box_iou_rotated(first, second[:4]), expected[:, :4])
    assert_close(mm.box_iou_rotated(first * mirror, second * mirror, aligned=True, clockwise=False), expected.diag())
    of_first = shared_areas(first, second) / first[:, 2:4].prod(1, keepdim=True)
    assert_close(mm.box_iou_rotated(first, second, "iof"), of_first)


def test_rotated_boxes_may_end_with_a_score_and_have_two_negative_sides(mm):
    first, second, scores = rotated_boxes(9), rotated_boxes(9), torch.rand(9)
    signs = torch.tensor([1, 1, -1, -1, 1]) ** (torch.arange(9)[:, None] % 2)
    scored, expected = torch.cat([first * signs, scores[:, None]], 1), rotated_iou(first, second)
    assert_close(mm.box_iou_rotated(scored, second), expected)
    assert_close(mm.box_iou_rotated(second * signs, scored, aligned=True), expected.diag())
    assert_close(mm.nms_rotated(scored, scores, 0.2)[1], greedy(scores, rotated_iou(first, first) < 0.2, 1e-9)[0])
    actual = with_gradients(lambda a, b: mm.diff_iou_rotated_2d(a * signs, b * signs), first[None], second[None])
    assert_close(actual, with_gradients(mm.diff_iou_rotated_2d, first[None], second[None]))
    assert_close(actual[0][0], expected.diag())


def test_integer_boxes_are_refused_since_their_ious_would_be_rounded(mm):
    for function, columns in ((mm.box_iou_rotated, 5), (mm.bbox_overlaps, 4)):
        with pytest.raises(TypeError, match="bboxes1 must be floating"):
            function(torch.arange(columns)[None], torch.arange(columns)[None] + 1)


def test_nms_rotated_ignores_labels_and_suppresses_at_the_threshold(mm):
    boxes, scores = rotated_boxes(20), torch.rand(20) + 0.1
    kept, _ = greedy(scores, rotated_iou(boxes, boxes) < 0.2, 0.01)
    assert_close(mm.nms_rotated(boxes, scores, 0.2, torch.arange(20))[1], kept)
    halves = torch.tensor([[2.0, 2, 4, 4, 0], [2, 1, 4, 2, 0]])
    assert [len(mm.nms_rotated(halves, torch.tensor([2.0, 1]), t)[1]) for t in (0.5, 0.5001)] == [1, 2]


def test_differentiable_rotated_iou(mm):
    """The 3-D function goes through mmcv's own geometry and the sorting of vertices; the 2-D one is replaced."""

    def through_3d(*boxes):
        raised = [torch.cat([b[..., :2], b[..., :1] * 0, b[..., 2:4], b[..., :1] ** 0, b[..., 4:]], -1) for b in boxes]
        return mm.diff_iou_rotated_3d(*raised)

    first, second = rotated_boxes(30), rotated_boxes(30)
    pairs = first.double().view(2, 15, 5), second.double().view(2, 15, 5)
    results = with_gradients(mm.diff_iou_rotated_2d, *pairs)
    assert_close(results[0].flatten().float(), rotated_iou(first, second).diag())
    assert_close(with_gradients(through_3d, *pairs), results, atol=1e-6, rtol=1e-6)
    for function in (mm.diff_iou_rotated_2d, through_3d):
        assert_close(function(pairs[0], pairs[0]), torch.ones(2, 15).double())


ROIS = torch.tensor([[0, 1.0, 2, 14, 11], [1, -5, -3, 6.6, 30], [1, 3, 3, 3.5, 4], [0, 2, 1, 15, 10]])


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align(mm, ratio, aligned):
    x = torch.randn(2, 3, 8, 9)
    expected = with_gradients(lambda x: torchvision.ops.roi_align(x, ROIS, (2, 3), 0.5, ratio, aligned), x)
    assert_close(with_gradients(lambda x: mm.roi_align(x, ROIS, (2, 3), 0.5, ratio, "avg", aligned), x), expected)


def sampled(image, x, y):
    """RoIAlign's samples: the border's value up to one pixel outside the map, and zero beyond."""
    height, width = image.shape[1:]
    grid = torch.stack([x / (width - 1), y / (height - 1)], -1) * 2 - 1
    values = F.grid_sample(image[None], grid[None], padding_mode="border", align_corners=True)[0]
    return values * ((x >= -1) & (x <= width) & (y >= -1) & (y <= height))


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align_takes_the_largest_sample(mm, ratio, aligned):
    def pool(x, roi):
        x1, y1, x2, y2 = (roi[1:] * 0.5 - 0.5 * aligned).tolist()
        width, height = (max(side, 1 - aligned) for side in (x2 - x1, y2 - y1))
        across, down = ratio or math.ceil(width / 3), ratio or math.ceil(height / 2)
        columns = x1 + (torch.arange(3 * across) + 0.5) * width / (3 * across)
        rows = y1 + (torch.arange(2 * down) + 0.5) * height / (2 * down)
        return F.max_pool2d(sampled(x[int(roi[0])], *torch.meshgrid(columns, rows, indexing="xy")), (down, across))

    x = torch.randn(2, 3, 8, 9)
    expected = with_gradients(lambda x: torch.stack([pool(x, roi) for roi in ROIS]), x)
    assert_close(with_gradients(lambda x: mm.roi_align(x, ROIS, (2, 3), 0.5, ratio, "max", aligned), x), expected)


@pytest.mark.parametrize("clockwise", [False, True])
def test_roi_align_rotated(mm, clockwise):
    def pool(x):
        u, v = torch.meshgrid(torch.tensor([-2.0, 0, 2]), torch.tensor([-1.0, 1]), indexing="xy")
        cos, sin = math.cos(0.7), math.sin(0.7 if clockwise else -0.7)
        return sampled(x[1], 3.5 + u * cos - v * sin, 4.5 + u * sin + v * cos)[None]

    x, rois = torch.randn(2, 3, 9, 9), torch.tensor([[1, 8, 10, 12, 8, 0.7]])
    actual = with_gradients(lambda x: mm.roi_align_rotated(x, rois, (2, 3), 0.5, 1, True, clockwise), x)
    assert_close(actual, with_gradients(pool, x))


GEOMETRY = (2, 1), (1, 2), (1, 2)  # stride, padding and dilation


def convolution(offset_scale):
    x, weight, bias = torch.randn(2, 4, 7, 6), torch.randn(6, 2, 3, 2), torch.randn(6)
    return [t.double() for t in (x, offset_scale * torch.randn(2, 24, 4, 8), torch.rand(2, 12, 4, 8), weight, bias)]


@pytest.mark.parametrize("offset_scale", [2, 0])
def test_deformable_convolutions(mm, offset_scale):
    def reference(x, offset, mask, weight, bias=None):
        """A tap at exactly -1 gets no slope, like one a little further out."""
        rows = (torch.arange(3) - 1).view(3, 1, 1, 1) + 2 * torch.arange(4).view(4, 1)
        columns = (2 * torch.arange(2) - 2).view(2, 1, 1) + torch.arange(8)
        start = torch.stack(torch.broadcast_tensors(rows, columns), 2).flatten(0, 2).repeat(2, 1, 1)
        return torchvision.ops.deform_conv2d(x, offset - 0.5 * (offset + start == -1), weight, bias, *GEOMETRY, mask)

    x, offset, mask, weight, bias = convolution(offset_scale)
    first = with_gradients(lambda *tensors: mm.deform_conv2d(*tensors, *GEOMETRY, 2, 2), x, offset, weight)
    assert_close(first, with_gradients(lambda x, offset, weight: reference(x, offset, None, weight), x, offset, weight))
    for tensors in ([x, offset, mask, weight, bias], [x, offset, mask, weight]):
        second = with_gradients(lambda *t: mm.modulated_deform_conv2d(*(*t, None)[:5], *GEOMETRY, 2, 2), *tensors)
        assert_close(second, with_gradients(reference, *tensors))


def test_larger_offset_maps_are_read_as_flat_memory(mm):
    x, offset, mask, weight, bias = convolution(2)

    def convolve(offset, mask):
        return mm.modulated_deform_conv2d(x, offset, mask, weight, bias, *GEOMETRY, 2, 2)

    def start_of(maps):
        return maps.flatten(1)[:, : maps.shape[1] * 32].view(2, -1, 4, 8)

    larger = torch.randn(2, 24, 7, 9).double(), torch.rand(2, 12, 7, 9).double()
    assert_close(with_gradients(convolve, *larger), with_gradients(lambda *t: convolve(*map(start_of, t)), *larger))
    with pytest.raises(ValueError, match="offset must hold"):
        convolve(offset[:, :, :3], mask)


def test_autocast_leaves_the_convolution_in_the_offsets_dtype(mm):
    x, offset, _, weight, _ = (tensor.float() for tensor in convolution(2))
    expected = mm.deform_conv2d(x, offset, weight, *GEOMETRY, 2, 2)
    with torch.autocast("cpu"):
        assert_close(mm.deform_conv2d(x, offset, weight, *GEOMETRY, 2, 2), expected)


def test_deformable_attention_both_ways(mm):
    value, shapes, locations, weights = ms_deform_attn.problem([(3, 5), (2, 2)]).values()
    tensors, module = (value, locations.double(), weights), sys.modules["mmcv.ops.multi_scale_deform_attn"]
    expected = with_gradients(lambda v, *rest: ms_deform_attn.reference(v, shapes, *rest), *tensors)
    on_a_gpu = module.MultiScaleDeformableAttnFunction.apply
    assert_close(
        with_gradients(lambda v, *rest: on_a_gpu(v, shapes, torch.tensor([0, 15]), *rest, 64), *tensors), expected
    )
    with torch.profiler.profile() as profile:
        layer = mm.MultiScaleDeformableAttention(8, 2, 2, batch_first=True)
        layer(torch.randn(1, 19, 8), reference_points=torch.rand(1, 19, 2, 2), spatial_shapes=shapes)
    assert "mylib::ms_deform_attn" in {event.name for event in profile.events()}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_sigmoid_focal_loss(mm, weighted, reduction):
    logits, target = 3 * torch.randn(12, 4), torch.arange(12) % (4 if weighted else 5)
    weight = torch.rand(4) if weighted else None

    def reference(logits):
        losses = torchvision.ops.sigmoid_focal_loss(logits, F.one_hot(target, 5)[:, :4].float(), 0.3, 1.5)
        losses = losses * weight[target, None] if weighted else losses
        return {"none": losses, "mean": losses.sum() / 12, "sum": losses.sum()}[reduction]

    actual = with_gradients(lambda x: mm.sigmoid_focal_loss(x, target, 1.5, 0.3, weight, reduction), logits)
    assert_close(actual, with_gradients(reference, logits))


POOLED_ROIS = torch.tensor(
    [[0, 1.3, 2, 14, 11], [1, -5, -3, 6.6, 30], [1, 3, 3, 3.5, 4], [0, 2, 1, 14, 9], [1, 9, 9, 4, 4], [0, 40, 2, 50, 9]]
).double()


@pytest.mark.parametrize("name", ["carafe", "carafe_naive"])
@pytest.mark.parametrize(("kernel", "groups", "scale"), [(5, 1, 2), (3, 2, 3), (1, 4, 1)])
def test_carafe(mm, name, kernel, groups, scale):
    def loop(x, masks):
        result = x.new_zeros(2, 4, 3 * scale, 2 * scale)
        for y, u, dy, dx in itertools.product(range(3 * scale), range(2 * scale), range(kernel), range(kernel)):
            row, column = y // scale + dy - kernel // 2, u // scale + dx - kernel // 2
            if 0 <= row < 3 and 0 <= column < 2:
                weights = masks[:, dy * kernel + dx :: kernel**2, y, u].repeat_interleave(4 // groups, 1)
                result[:, :, y, u] += weights * x[:, :, row, column]
        return result

    x, masks = torch.randn(2, 4, 3, 2), torch.randn(2, groups * kernel**2, 3 * scale, 2 * scale)
    actual = with_gradients(lambda *tensors: getattr(mm, name)(*tensors, kernel, groups, scale), x, masks)
    assert_close(actual, with_gradients(loop, x, masks))
    empty = with_gradients(lambda *tensors: getattr(mm, name)(*tensors, kernel, groups, scale), x[:0], masks[:0])
    assert empty[0].shape == (0, 4, 3 * scale, 2 * scale)


@pytest.mark.parametrize(("kernel", "padding"), [((3, 3), 1), ((1, 5), (0, 2)), ((1, 1), 0)])
@pytest.mark.parametrize("share", [0.4, 0])
def test_masked_convolution(mm, kernel, padding, share):
    """mmcv's own Function goes through the extension, and has no gradients."""
    tensors, mask = (torch.randn(1, 3, 5, 6), torch.randn(4, 3, *kernel), torch.randn(4)), torch.rand(1, 5, 6) < share
    expected = with_gradients(lambda *t: F.conv2d(*t, padding=padding) * mask, *tensors)
    assert_close(with_gradients(lambda x, *t: mm.masked_conv2d(x, mask, *t, padding), *tensors), expected)
    through_the_extension = mm.masked_conv.MaskedConv2dFunction.apply
    assert_close(through_the_extension(tensors[0], mask, *tensors[1:], padding), expected[0])


def bilinear(image, x, y):
    height, width = image.shape[1:]
    if not (-1 <= x <= width and -1 <= y <= height):
        return 0
    x, y = x.clamp(0, width - 1), y.clamp(0, height - 1)
    left, top = int(x.detach()), int(y.detach())
    right, bottom = min(left + 1, width - 1), min(top + 1, height - 1)
    upper, lower = (image[:, row, left].lerp(image[:, row, right], x - left) for row in (top, bottom))
    return upper.lerp(lower, y - top)


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_roi_pooling(mm, ratio):
    def loop(x, offset):
        result = x.new_zeros(len(POOLED_ROIS), 3, 2, 3)
        for k, row, column in itertools.product(range(len(POOLED_ROIS)), range(2), range(3)):
            x1, y1, x2, y2 = (POOLED_ROIS[k, 1:] * 0.5 - 0.5).tolist()
            width, height = x2 - x1, y2 - y1
            across, down = ratio or math.ceil(width / 3), ratio or math.ceil(height / 2)
            for i, j in itertools.product(range(down), range(across)):
                u = x1 + width * (0.2 * offset[k, 0, row, column] + (column + (j + 0.5) / across) / 3)
                v = y1 + height * (0.2 * offset[k, 1, row, column] + (row + (i + 0.5) / down) / 2)
                result[k, :, row, column] += bilinear(x[int(POOLED_ROIS[k, 0])], u, v) / (across * down)
        return result

    def pool(x, offset=None, rois=POOLED_ROIS):
        return mm.deform_roi_pool(x, rois, offset, (2, 3), 0.5, ratio, 0.2)

    x, offset = torch.randn(2, 3, 8, 9).double(), torch.randn(len(POOLED_ROIS), 2, 2, 3).double()
    assert_close(with_gradients(pool, x, offset), with_gradients(loop, x, offset))
    assert_close(with_gradients(pool, x), with_gradients(lambda x: loop(x, 0 * offset), x))
    assert_close(pool(x.bfloat16(), offset.bfloat16(), POOLED_ROIS.float()).double(), pool(x, offset), atol=0.1, rtol=0)
    assert not with_gradients(lambda x, offset: pool(x, offset + 100), x, 0 * offset)[1][0].any()
    assert pool(x, offset[:0], POOLED_ROIS[:0]).shape == (0, 3, 2, 3)


@pytest.mark.parametrize(
    ("roi", "message"),
    [([2, 0, 0, 4, 4], "indices from 0 to 1"), ([0, 0, 0, math.nan, 4], "finite"), ([0, 0, 0, 1e9, 1e9], "samples")],
)
def test_deformable_roi_pooling_refuses_a_bad_box(mm, roi, message):
    with pytest.raises(ValueError, match=f"deform_roi_pool: rois must .*{message}"):
        mm.deform_roi_pool(torch.ones(2, 1, 4, 4), torch.tensor([roi]).float(), torch.zeros(1, 2, 2, 2), 2)


@pytest.mark.parametrize("scale", [0.5, 0.3])
def test_roi_pool_does_not_round_its_boxes(mm, scale):
    def loop(x):
        result = x.new_zeros(len(POOLED_ROIS), 3, 2, 3)
        for k, row, column in itertools.product(range(len(POOLED_ROIS)), range(2), range(3)):
            x1, y1, x2, y2 = ((POOLED_ROIS[k, 1:] + torch.tensor([0, 0, 1, 1])) * scale).tolist()
            rows, columns = (
                slice(max(math.floor(start + i * side), 0), max(math.ceil(start + (i + 1) * side), 0))
                for start, i, side in ((y1, row, (y2 - y1) / 2), (x1, column, (x2 - x1) / 3))
            )
            pixels = x[int(POOLED_ROIS[k, 0]), :, rows, columns]
            if x2 > x1 and y2 > y1 and pixels.numel():
                result[k, :, row, column] = pixels.amax((1, 2))
        return result

    x = torch.randn(2, 3, 8, 9).double()
    assert_close(with_gradients(lambda x: mm.roi_pool(x, POOLED_ROIS, (2, 3), scale), x), with_gradients(loop, x))
    assert not with_gradients(lambda x: mm.roi_pool(x, POOLED_ROIS[:0], 2), x)[1].any()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("weighted", "gamma"), [(False, 2.0), (True, 0.5), (False, 0.0)])
def test_softmax_focal_loss(mm, weighted, gamma, reduction):
    """A negative target is ignored. The first row is certain, where the slope of a power under 1 is infinite."""
    logits, target = 2 * torch.randn(12, 4).double(), torch.arange(1, 13) % 5 - 1
    logits[0, 0], weight = 100, torch.rand(4).double() if weighted else None

    def loop(logits):
        total = 0
        for row, label in zip(logits[1:].softmax(1), target[1:].tolist(), strict=True):
            if label >= 0:
                total -= 0.3 * (1 - row[label]) ** gamma * row[label].log() * (weight[label] if weighted else 1)
        return total / 12 if reduction == "mean" else total

    actual = with_gradients(lambda x: mm.softmax_focal_loss(x, target, gamma, 0.3, weight, reduction), logits)
    assert_close(actual, with_gradients(loop, logits))


def test_another_function_is_named_when_it_is_called(mm):
    with pytest.raises(NotImplementedError, match="has no box_iou_quadri"):
        mm.box_iou_quadri(torch.rand(2, 8), torch.rand(3, 8))
    assert "mylib" in mm.get_compiler_version()
