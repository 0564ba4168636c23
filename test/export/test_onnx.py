"""Exported models hold standard nodes, and ONNX Runtime gives mylib's results at sizes other than the example's."""

import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import mylib
from mylib import ops

onnxruntime.disable_telemetry_events()


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b=None, c=None, d=None, e=None, f=None):  # torch 2.9 cannot relate the sizes of *inputs
        return tuple(tree_leaves(self.function(*(input for input in (a, b, c, d, e, f) if input is not None))))


def boxes(*shape, side=40):
    corners = side * (torch.rand(*shape, 2) - 0.2)
    return torch.cat([corners, corners + 1 + side * torch.rand(*shape, 2) ** 2], -1)


def rois(count, side=40):
    return torch.cat([torch.randint(2, (count, 1)), boxes(count, side=side)], 1)


def tied_scores(*shape):
    return torch.randint(-3, 20, shape) / 20


def nms_family(boxes, scores, classes):
    return [
        ops.nms(boxes, scores, 0.3),
        ops.nms(boxes.double(), scores.half(), 1.5, max_output=5),
        torch.ops.mylib.nms(boxes, scores, 0.0),
        ops.batched_nms(boxes, scores, classes, 0.3),
        ops.batched_nms(boxes, scores, classes.int(), 0.3, max_output=7),
    ]


def multiclass(boxes, scores):
    return ops.multiclass_nms(boxes, scores, 0.3, 0.1, 12), ops.multiclass_nms(boxes[:, :, 0], scores, 0.2, -1.0, 30)


def pooling(x, rois):
    return [
        ops.roi_align(x, rois, 3, 0.25),
        ops.RoIAlign((2, 3), 0.25, 2, aligned=True)(x, rois),
        ops.roi_align(x, [rois[:, 1:], rois[:, 1:] + 1], 2, 0.25, aligned=True),
        ops.roi_align(x.double(), rois, 2, 0.25),
        ops.roi_pool(x, rois, (2, 3), 0.25),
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


def deform(x, offset, mask, weight, bias):
    return [
        ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask),
        ops.deform_conv2d(x[:, :2, :6, :7], offset[:, :12], weight),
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


def binary_masks(first, second):
    return [ops.masks_to_boxes(first), *(ops.mask_iou(first, second, mode) for mode in ("iou", "iof", "ios"))]


def on_level_boundaries(count):
    fixed = torch.tensor([[0, 0, 0, side, side] for side in (16.0, 32, 64, 31.99)])
    return torch.cat([fixed, rois(count, 64)])[:count]


# The function, its inputs for a count, the counts to try, and the dynamic dimension of each input.
CASES = {
    "nms": (nms_family, lambda n: (boxes(n), tied_scores(n), torch.randint(-1, 3, (n,)) * 10**8), (0, 1, 300), [0] * 3),
    "multiclass_nms": (multiclass, lambda n: (boxes(2, n, 3), tied_scores(2, n, 3)), (0, 1, 90), [1, 1]),
    "pooling": (pooling, lambda n: (torch.randn(2, 3, 9, 11), rois(n)), (0, 1, 40), [None, 0]),
    "pyramid": (pyramid, lambda n: (torch.randn(2, 3, 16, 16), on_level_boundaries(n)), (0, 1, 40), [None, 0]),
    "deform_conv2d": (
        deform,
        lambda n: tuple(map(torch.randn, [(n, 4, 7, 8), (n, 24, 4, 6), (n, 12, 4, 6), (6, 2, 3, 2), (6,)])),
        (1, 3),
        [0, 0, 0, None, None],
    ),
    "binary_masks": (
        binary_masks,
        lambda n: (torch.rand(n, 5, 7) < 0.05, torch.randn(3, 5, 7).relu()),
        (0, 1, 30),
        [0, None],
    ),
    "reductions": (reductions, lambda n: (torch.randn(n, 4, 5),), (1, 9), [0]),
}


def assert_runs_alike(program, model, *samples):
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for inputs in samples:
        feed = {argument.name: tensor.numpy() for argument, tensor in zip(session.get_inputs(), inputs, strict=True)}
        assert_close(tuple(map(torch.from_numpy, session.run(None, feed))), model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_onnx_runtime_agrees_at_any_count(case):
    if case == "deform_conv2d" and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("this ONNX Runtime, the last for Python 3.10, has no DeformConv")
    function, make_inputs, counts, dims = CASES[case]
    model, dynamic = Model(function).eval(), tuple(None if d is None else {d: torch.export.Dim.DYNAMIC} for d in dims)
    program = torch.onnx.export(model, make_inputs(17), dynamic_shapes=dynamic, verbose=False)
    assert_runs_alike(program, model, *map(make_inputs, counts))


def test_the_documented_differences_of_nms():
    model, scores = Model(lambda boxes, scores: ops.nms(boxes, scores, 0.3)).eval(), torch.tensor([0.9, 0.8])
    program = torch.onnx.export(model, (boxes(2), scores), verbose=False)
    at_threshold, inverted = torch.tensor([[[0.0, 0, 10, 1], [0, 0, 3, 1]], [[9, 9, 0, 0], [0, 0, 9, 9]]])
    assert [model(case, scores)[0].tolist() for case in (at_threshold, inverted)] == [[0], [0, 1]]
    assert [program(case, scores)[0].tolist() for case in (at_threshold, inverted)] == [[0, 1], [0]]


def test_the_table_translates_a_program_that_is_already_exported():
    def detect(x, rois, scores):
        return ops.roi_align(x, rois[ops.nms(rois[:, 1:], scores, 0.3)], 2, 0.25).sum(1)

    model, samples = Model(detect).eval(), [(torch.randn(2, 3, 9, 9), rois(30), torch.rand(30)) for _ in range(2)]
    exported = torch.export.export(model, samples[0])
    program = torch.onnx.export(exported, custom_translation_table=mylib.onnx.translation_table(), verbose=False)
    assert_runs_alike(program, model, *samples)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: ops.box_iou_rotated(b, b), "mylib's box_iou_rotated has no ONNX form"),
        (lambda b: ops.nms(b[:, 1:], b[:, 0], -0.5), "iou_threshold must be at least 0 for ONNX"),
    ],
)
def test_what_onnx_cannot_say_is_an_error(function, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(Model(function).eval(), (rois(3),), verbose=False)


def test_an_opset_without_deform_conv_is_named():
    inputs = torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2)
    with pytest.raises(torch.onnx.OnnxExporterError, match="deform_conv2d needs opset_version=19"):
        torch.onnx.export(ops.DeformConv2d(1, 1, 1).eval(), inputs, opset_version=18, verbose=False)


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
