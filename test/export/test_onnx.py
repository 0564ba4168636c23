"""ONNX beyond the contract: ties, other dtypes, argument forms, old opsets, OpenVINO and the errors."""

import math
import subprocess
import sys

import pytest
import torch
from records import as_tuple
from support import torchscript
from support.exporting import Model, assert_runs_alike, export, for_exporters, in_onnx_runtime, in_openvino, onnx

import mylib
from mylib import ops
from mylib.onnx._portable import portable


def boxes(*shape, side=40):
    corners = side * (torch.rand(*shape, 2) - 0.2)
    return torch.cat([corners, corners + 1 + side * torch.rand(*shape, 2) ** 2], -1)


def rois(count, side=40):
    return torch.cat([torch.randint(2, (count, 1)), boxes(count, side=side)], 1)


def tied_scores(*shape):
    return torch.randint(-3, 20, shape) / 20


def distinct_scores(*shape):
    count = math.prod(shape)
    return torch.randperm(count).view(shape) / count


def nms_family(boxes, scores, classes):
    return [
        ops.nms(boxes, scores, 0.3),
        ops.nms(boxes.double(), scores.half(), 1.5, max_output=5),
        torch.ops.mylib.nms(boxes, scores, 0.0),
        ops.batched_nms(boxes, scores, classes.int(), 0.3, max_output=7),
    ]


def multiclass(boxes, scores):
    return [
        ops.multiclass_nms(boxes, scores, 0.3, 0.1, 12),
        ops.multiclass_nms(boxes[:, :, 0], scores, 0.2, -1.0, 30),
    ]


def pooling(x, rois):
    return [
        ops.RoIAlign((2, 3), 0.25, 2, aligned=True)(x, rois),
        ops.roi_align(x, [rois[:, 1:], rois[:, 1:] + 1], 2, 0.25, aligned=True),
        ops.roi_align(x.double(), rois, 2, 0.25),
    ]


def pyramid(x, rois):
    maps = {"a": x, "b": x[:, :, ::2, ::2] + 1, "c": x[:, :, ::4, ::4] + 2}
    pooler = ops.MultiScaleRoIAlign(list(maps), 2, 2, canonical_scale=64)
    return [
        pooler(maps, [rois[:, 1:], rois[:, 1:] / 2], [(64, 64)] * 2),
        ops.multiscale_roi_align(
            list(maps.values()), rois, 3, [1 / 4, 1 / 8, 1 / 16], aligned=True, canonical_scale=32
        ),
    ]


def reductions(x):
    return [
        ops.reduce_max(x),
        ops.reduce_min(x, (0, -1), keepdim=True),
        ops.ReduceMax(1)(x.half()),
        ops.reduce_max(x > 1, 0),
        ops.reduce_min((9 * x).short(), -1),
        ops.reduce_max(x.sum()),
        ops.new_empty_tensor(x, [x.shape[0], 0]),
    ]


def on_level_boundaries(count):
    fixed = torch.tensor([[0, 0, 0, side, side] for side in (16.0, 32, 64, 31.99)])
    return torch.cat([fixed, rois(count, 64)])[:count]


def by_bins(x, rois):
    """Whole numbers put the sizes of bins where rounding decides their number of samples."""
    rois = rois.round()
    turned = torch.cat([rois[:, :3], rois[:, 3:] - rois[:, 1:3], 90 * rois[:, :1]], 1)
    return [
        ops.ps_roi_align(x, rois + torch.tensor([0, 0.3, 0.3, 0.3, 0.3]), 3),
        torch.ops.mylib.ps_roi_pool(x, rois, [3, 3], 0.5),
        ops.roi_align_rotated(x, turned, 2, 1.0, 2, aligned=False),
    ]


def sized_by_inputs(x, weight):
    offset = x[:, :1].repeat(1, 18, 1, 1)
    return [
        ops.deform_conv2d(x, offset, weight, padding=weight.shape[-1] // 2),
        ops.nms(x[0, 0, :, :4].cumsum(1), x[0, 1, :, 0], 1.0, max_output=x.shape[2] // 2),
        ops.resize_masks(x[0], (2 * x.shape[2], x.shape[3]), None, via=(40, 40), crop=(1, 2, x.shape[2], x.shape[3])),
        ops.paste_masks(x[0, :, :4, :4], x[0, :, 0, :4].cumsum(1) * 4, x.shape[2:], None),
    ]


def nms_inputs(count):
    return boxes(count), tied_scores(count), torch.randint(-1, 3, (count,)) * 10**8


# The function, its inputs for a count, and the counts to try.
CASES = {
    "nms": (nms_family, nms_inputs, (0, 1, 300)),
    "multiclass_nms": (multiclass, lambda n: (boxes(2, n, 3), tied_scores(2, n, 3)), (0, 1, 90)),
    "pooling": (pooling, lambda n: (torch.randn(2, 3, 9, 11), rois(n)), (0, 1, 40)),
    "pyramid": (pyramid, lambda n: (torch.randn(2, 3, 16, 16), on_level_boundaries(n)), (0, 1, 40)),
    "by_bins": (by_bins, lambda n: (torch.randn(2, 18, 30, 30), rois(n, 20)), (1, 300)),
    "sizes": (sized_by_inputs, lambda n: (torch.rand(1, 2, n, n + 3), torch.randn(4, 2, 3, 3)), (6, 30)),
    "reductions": (reductions, lambda n: (torch.randn(n, 4, 5),), (1, 9)),
}


def check_case(case, exporter, runtime=in_onnx_runtime, **options):
    function, make_inputs, counts = CASES[case]
    samples = [make_inputs(count) for count in counts]
    assert_runs_alike(runtime(export(function, exporter, make_inputs(17), *samples, **options)), function, *samples)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@for_exporters
@pytest.mark.parametrize("case", CASES)
def test_onnx_runtime_agrees_at_any_count(case, exporter):
    check_case(case, exporter)


@pytest.mark.parametrize(
    ("case", "exporter"),
    [("nms", "tracing"), ("multiclass_nms", "tracing"), ("multiclass_nms", "dynamo"), ("by_bins", "tracing")],
)
def test_openvino_agrees(case, exporter, monkeypatch):
    monkeypatch.setitem(globals(), "tied_scores", distinct_scores)
    check_case(case, exporter, in_openvino)


@pytest.mark.parametrize("opset", [11, 13, 17])
@pytest.mark.parametrize("case", ["nms", "multiclass_nms"])
def test_the_tracing_exporter_writes_old_opsets(case, opset):
    check_case(case, "tracing", opset_version=opset)


def test_pooling_that_is_not_aligned_exports_at_opset_11():
    def pool(x, rois):
        pooled = ops.multiscale_roi_align([x, x + 1], rois, 2, [1 / 4, 1 / 8], canonical_scale=32)
        return ops.reduce_max(pooled + ops.roi_pool(x, rois, 2, 0.25), 1)

    example, other = ((torch.randn(2, 3, 9, 11), rois(count)) for count in (5, 30))
    assert_runs_alike(in_onnx_runtime(export(pool, "tracing", example, other, opset_version=11)), pool, other)


def test_batched_nms_takes_classes_of_every_size():
    def suppress(boxes, scores, classes):
        return ops.batched_nms(boxes, scores, classes, 0.1)

    sizes = torch.tensor([1, 15, 16, 17, 256, 257, 4096, 4097])
    classes = torch.repeat_interleave(sizes)[torch.randperm(sizes.sum())]
    sample = boxes(len(classes)), tied_scores(len(classes)), classes
    assert_runs_alike(in_onnx_runtime(export(suppress, "tracing", nms_inputs(9), sample)), suppress, sample)


@for_exporters
def test_multiclass_nms_may_keep_nothing(exporter):
    def suppress(boxes, scores):
        return ops.multiclass_nms(boxes, scores, 0.3, 0.1, 0)

    sample = boxes(2, 5), torch.rand(2, 5, 3)
    assert_runs_alike(in_onnx_runtime(export(suppress, exporter, sample)), suppress, sample)


def test_a_script_exports_its_nodes_and_names_the_rest():
    sample = boxes(9), torch.rand(9)
    nms, fast_nms = map(torchscript.script, (ops.nms, ops.fast_nms))
    run = in_onnx_runtime(export(lambda *inputs: nms(*inputs, 0.3), "tracing", sample))
    assert_runs_alike(run, lambda *inputs: ops.nms(*inputs, 0.3), sample)
    with pytest.raises(NotImplementedError, match="fast_nms has no ONNX form in TorchScript"):
        export(lambda *inputs: fast_nms(*inputs, 0.3), "tracing", sample)


def test_a_plain_trace_keeps_the_operator():
    traced = torchscript.trace(lambda boxes: torch.ops.mylib.box_iou(boxes, boxes), boxes(3))
    assert "mylib::box_iou" in str(traced.graph)


def every_nms(boxes, scores):
    classes, table = (boxes[:, 0] < -1).long(), scores.float().clamp(-9, 9)[None, :, None]
    return [
        ops.nms(boxes, scores, 0.3),
        ops.batched_nms(boxes, scores, classes, 0.3),
        ops.multiclass_nms(boxes[None], table, 0.3, 0.0, 4).indices,
    ]


@pytest.mark.parametrize(
    ("exporter", "runtime"), [("dynamo", in_onnx_runtime), ("tracing", in_onnx_runtime), ("tracing", in_openvino)]
)
def test_nms_agrees_on_boxes_that_are_not_proper_and_at_the_threshold(exporter, runtime):
    scores, square = torch.tensor([0.9, 0.8]), [0.0, 0, 10, 10]
    run = runtime(export(every_nms, exporter, (boxes(2), scores)))
    for odd in ([10, 10, 0, 0], [10, 0, 0, 10], [0, 10, 10, 0], [0, 0, math.nan, 10], [0, 0, math.inf, math.inf]):
        for pair in ([odd, square], [square, odd]):
            assert [kept.tolist() for kept in run(torch.tensor(pair), scores)] == [[0, 1], [0, 1], [[0, 1, -1, -1]]]
    at_threshold = torch.tensor([square, [0, 0, 3, 10]])  # in float32, 3 / 10 is more than the float64 0.3
    assert [kept.tolist() for kept in run(at_threshold, scores)] == [[0], [0], [[0, -1, -1, -1]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nms_ranks_any_scores_as_in_eager_mode(dtype):
    scores = torch.tensor([-math.inf, 0.5, math.inf, 0.5 + 1e-12, math.nan, -3e38, -math.inf, math.nan], dtype=dtype)
    apart = torch.arange(8.0)[:, None] + torch.tensor([0, 0, 1, 1])
    run = in_onnx_runtime(export(lambda *inputs: every_nms(*inputs)[:2], "tracing", (apart, scores)))
    order = [4, 7, 2, *([3, 1] if dtype == torch.float64 else [1, 3]), 5, 0, 6]
    assert [kept.tolist() for kept in (*run(apart, scores), *every_nms(apart, scores)[:2])] == [order] * 4


@for_exporters
def test_openvino_pools_the_boxes_of_multiclass_nms_in_a_dynamic_batch(exporter):
    def detect(x, boxes, scores):
        found = ops.multiclass_nms(boxes, scores, 0.5, 0.1, 4).boxes
        image = torch.arange(found.shape[0]).to(found.dtype)[:, None, None].expand(-1, 4, 1)
        rois = torch.cat([image, found], 2).flatten(0, 1)
        return [
            ops.roi_align(x, rois, 2, 0.25, 2),
            ops.roi_pool(x, rois, 2, 0.25),
            ops.multiscale_roi_align([x, x + 1], rois, 2, [1 / 4, 1 / 8], 2, canonical_scale=32),
            ops.nms(rois[:, 1:], rois[:, 1] + rois[:, 0], 0.5),
        ]

    example, other = (
        (torch.randn(n, 3, 12, 12), boxes(n, 9).abs().cumsum(2) / 4, distinct_scores(n, 9, 2)) for n in (2, 3)
    )
    assert_runs_alike(in_openvino(export(detect, exporter, example, other)), detect, other)


@for_exporters
def test_the_mask_loss_of_confident_logits(exporter):
    logits = torch.tensor([-80.0, -18, -17, -3, 0, 3, 17, 18, 80]).repeat(2)[:, None]
    targets = torch.tensor([0.0, 1]).repeat_interleave(9)[:, None, None]
    sample = torch.ones(1, 1, 1), logits, torch.tensor([[0.0, 0, 1, 1]] * 18), targets
    expected = torch.nn.functional.softplus(logits[:, 0].double() * (1 - 2 * targets.flatten()))
    (losses,) = in_onnx_runtime(export(ops.assembled_mask_loss, exporter, sample))(*sample)
    torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=0)


@for_exporters
def test_torchs_functions_keep_their_digits_in_a_definition(exporter):
    def formulas(x):
        return [
            *(torch.nn.functional.logsigmoid(x), x.sigmoid(), x.abs().log1p(), x.clamp(max=9).expm1()),
            *(x + 1e-9, 1e-9 + x, x - 1e-9, 1e-9 - x, x * (1 + 8e-6), (1 - 8e-6) * x, x / (1 + 8e-6)),
        ]

    sizes = torch.tensor([0, 1e-20, 3e-9, 1e-7, 1e-3, 0.5, 2, 17, 18, 80, 1e20])
    x = torch.cat([sizes, -sizes])
    actual = in_onnx_runtime(export(portable(formulas), exporter, (x,)))(x)
    torch.testing.assert_close(actual, formulas(x), rtol=1e-6, atol=0)


def test_the_table_translates_a_program_that_is_already_exported():
    def detect(x, rois, scores):
        return ops.roi_align(x, rois[ops.nms(rois[:, 1:], scores, 0.3)], 2, 0.25).sum(1)

    example, other = ((torch.randn(2, 3, 9, 9), rois(30), torch.rand(30)) for _ in range(2))
    exported = torch.export.export(Model(detect), (example,))
    program = torch.onnx.export(exported, custom_translation_table=mylib.onnx.translation_table(), verbose=False)
    onnx.checker.check_model(program.model_proto, full_check=True)
    torch.testing.assert_close(tuple(program(other)), as_tuple(detect(*other)))


@pytest.mark.parametrize(
    ("function", "opset", "message"),
    [
        (lambda x, b: ops.nms(b[:, 1:], b[:, 0], -0.5), 20, "iou_threshold must be at least 0 for ONNX"),
        (lambda x, b: ops.ps_roi_pool(x, b, 1), 15, "RoI pooling needs opset_version=16"),
        (lambda x, b: ops.deform_conv2d(x, x, x[:1, :, :1, :1]), 18, "deform_conv2d needs opset_version=19"),
        (lambda x, b: ops.box_iou(b, b), 20, r"box_iou: boxes1 must have shape"),
    ],
)
def test_what_onnx_cannot_say_is_an_error(function, opset, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        export(function, "tracing", (torch.ones(2, 2, 3, 3), rois(3)), opset_version=opset)


@pytest.mark.parametrize("table", [dict, mylib.onnx.translation_table])
def test_an_opset_without_deform_conv_is_named(table):
    inputs = torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2), torch.ones(1, 1, 1, 1)
    with pytest.raises(torch.onnx.OnnxExporterError, match="deform_conv2d needs opset_version=19"):
        export(ops.deform_conv2d, "dynamo", inputs, opset_version=18, custom_translation_table=table())


@pytest.mark.subprocess
def test_mylib_may_be_imported_after_the_exporter_has_loaded():
    script = """
import torch
import torch.onnx._internal.exporter._torchlib.ops
import mylib
program = torch.onnx.export(mylib.ops.ReduceMax(0).eval(), (torch.ones(2, 3),), verbose=False)
assert "ReduceMax" in [node.op_type for node in program.model_proto.graph.node]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
