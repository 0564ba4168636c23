"""Arguments as programs written for torchvision or plain torch pass them."""

import copy
import io
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from records import all_records
from support import PROJECT_ROOT, torchscript
from torch.testing import assert_close
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from mylib import ops

BOXES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [4, 2, 30, 25]])
SCORES = torch.tensor([0.9, 0.8, 0.7])


@pytest.mark.parametrize("idxs", [None, [], torch.empty(0), torch.empty(0, 1)], ids=str)
@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 5), (1, 0, 4)], ids=str)
def test_batched_nms_on_a_frame_without_boxes(shape, idxs):
    arguments = torch.empty(shape), torch.empty(0), idxs, 0.5
    assert_close(ops.batched_nms(*arguments), torchvision.ops.batched_nms(*arguments))


def test_batched_nms_reads_no_other_argument_without_boxes():
    arguments = torch.empty(0, 4), None, None, None
    assert_close(ops.batched_nms(*arguments), torchvision.ops.batched_nms(*arguments))


@pytest.mark.parametrize("names", ["pool", "0", "01"])
def test_the_pooler_takes_its_names_as_one_string(names):
    maps = {"0": torch.randn(1, 2, 16, 16), "1": torch.randn(1, 2, 8, 8), "pool": torch.randn(1, 2, 4, 4)}
    pooler, inputs = ops.MultiScaleRoIAlign(names, 3, 2), (maps, [BOXES], [(64, 64)])
    expected = torchvision.ops.MultiScaleRoIAlign(names, 3, 2)(*inputs)
    assert_close(pooler(*inputs), expected)
    assert_close(torchscript.script(pooler)(*inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int64], ids=str)
def test_a_bias_of_another_dtype(dtype):
    bias = torch.tensor([1, -2, 3], dtype=dtype, requires_grad=dtype.is_floating_point)
    arguments = torch.randn(1, 2, 5, 5), torch.randn(1, 18, 3, 3), torch.randn(3, 2, 3, 3)
    output = ops.deform_conv2d(*arguments, bias)
    assert_close(output, torchvision.ops.deform_conv2d(*arguments, bias), atol=1e-5, rtol=1e-5)
    if bias.requires_grad:
        assert_close(torch.autograd.grad(output.sum(), bias)[0], torch.full((3,), 9, dtype=dtype))


@pytest.mark.parametrize("name", ["roi_align", "roi_align_rotated", "ps_roi_align", "multiscale_roi_align"])
def test_a_whole_float_as_the_sampling_ratio(name):
    record = all_records()[name]
    arguments = record.arguments()
    for ratio in (0, 2):
        expected = record.function(**arguments | {"sampling_ratio": ratio})
        assert_close(record.function(**arguments | {"sampling_ratio": float(ratio)}), expected)
    with pytest.raises(RuntimeError, match="sampling_ratio"):
        record.function(**arguments | {"sampling_ratio": 1.5})


def test_faster_rcnn_takes_the_pooler():
    def detector(library):
        torch.manual_seed(0)
        backbone = torch.nn.Conv2d(3, 4, 8, 8)
        backbone.out_channels = 4
        options = {"rpn_anchor_generator": AnchorGenerator(((16,),), ((1.0,),)), "min_size": 32, "max_size": 32}
        return FasterRCNN(backbone, 2, box_roi_pool=library.MultiScaleRoIAlign(["0"], 2, 2), **options).eval()

    images, model = [torch.rand(3, 32, 32)], detector(ops)
    expected = detector(torchvision.ops)(images)
    assert len(expected[0]["boxes"]) and type(model.roi_heads.box_roi_pool) is ops.MultiScaleRoIAlign
    assert_close(copy.deepcopy(model)(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.subprocess
def test_the_pooler_passes_for_torchvisions_when_that_is_imported_later():
    script = """
import sys, mylib
pooler = mylib.ops.MultiScaleRoIAlign(["0"], 2, 2)
assert "torchvision" not in sys.modules and "torch._dynamo" not in sys.modules
import torchvision
assert isinstance(pooler, torchvision.ops.MultiScaleRoIAlign)
"""
    subprocess.run([sys.executable, "-c", script], cwd=PROJECT_ROOT, check=True)


def attend(x):
    grid = torch.linspace(0.1, 0.9, 8).view(1, 2, 1, 1, 2, 2)
    value = x.flatten(2).transpose(1, 2).unsqueeze(2)
    return ops.ms_deform_attn(value, [(x.shape[2], x.shape[3])], grid, torch.ones(1, 2, 1, 1, 2))


def pool_a_pyramid(x):
    return ops.MultiScaleRoIAlign(["0"], 2, 2)({"0": x}, [BOXES], [(x.shape[2] ** 2, x.shape[3] ** 2)])


USES_OF_A_SIZE = {
    "levels": attend,
    "image shapes": pool_a_pyramid,
    "one output size": lambda x: ops.roi_align(x, [BOXES], x.shape[2]),
    "a whole shape": lambda x: ops.roi_pool(x, [BOXES], x.shape[2:]),
    "a scale": lambda x: ops.roi_align(x, [BOXES], (2, x.shape[3]), x.shape[2] / 32),
    "a limit": lambda x: ops.nms(BOXES, SCORES, 0.9, x.shape[2] // 2),
    "one stride": lambda x: ops.deform_conv2d(x, x[:, :2, :1, :1], x[:, :, :1, :1], stride=x.shape[2] + x.shape[3]),
    "one dimension": lambda x: ops.reduce_max(x, x.shape[2] // 2),
}


@pytest.mark.filterwarnings("ignore:torch.tensor results are registered")
@pytest.mark.parametrize("use", USES_OF_A_SIZE)
def test_a_size_under_jit_trace_stays_a_value(use):
    function, x = USES_OF_A_SIZE[use], torch.randn(1, 3, 6, 4)
    saved = io.BytesIO(torchscript.trace(function, torch.randn(1, 3, 4, 6)).save_to_buffer())
    assert_close(torchscript.load(saved)(x), function(x))


class Suppress(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.thresholds, self.pool = np.array([0.6, 0.9]), ops.RoIAlign(np.int64(2), np.float32(0.5), np.int32(2))
        self.threshold = self.thresholds[0]

    def forward(self, x, boxes, scores):
        kept = [ops.nms(boxes, scores, threshold) for threshold in (self.threshold, np.float64(0.9))]
        return *kept, self.pool(x, [boxes])


def test_numpy_numbers_in_a_model_compile_and_export():
    model, inputs = Suppress(), (torch.randn(1, 2, 8, 8), BOXES, SCORES)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for threshold in model.thresholds:
        model.threshold = threshold
        assert_close(compiled(*inputs), model(*inputs))
    assert_close(torch.export.export(model, inputs).module()(*inputs), model(*inputs))


def test_an_option_that_the_graph_computes_breaks_the_graph():
    def suppress(scores):
        return ops.nms(BOXES, scores, scores.mean())

    compiled = torch.compile(suppress, backend="eager")
    assert [compiled(scores).tolist() for scores in (SCORES, SCORES / 2)] == [[0, 1, 2], [0, 2]]


def test_a_learned_option_is_refused_wherever_it_would_be_differentiated():
    x, scale = torch.randn(1, 2, 8, 8), torch.nn.Parameter(torch.tensor(0.5))

    def pool(scale):
        return ops.roi_align(x, [BOXES], 2, scale).sum()

    attempts = [
        lambda: pool(scale),
        lambda: torch.compile(pool, backend="eager")(scale),
        lambda: torch.func.grad(pool)(scale.detach()),
        lambda: torch.func.jvp(pool, (scale.detach(),), (torch.ones(()),)),
        *(partial(module, 2, scale) for module in (ops.RoIAlign, ops.RoIAlignRotated, ops.RoIPool, ops.PSRoIPool)),
        lambda: ops.PSRoIAlign(2, scale, 2),
        lambda: ops.MultiScaleRoIAlign(["0"], 2, 2, canonical_scale=scale),
        lambda: ops.MultiScaleRoIAlign(["0"], 2, 2, scales=[scale]),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"scales? must be a number, got a tensor that requires a gradient"):
            attempt()
    with torch.no_grad():
        assert pool(scale) == pool(0.5)


def test_an_array_of_numbers_as_an_option_is_named():
    with pytest.raises(TypeError, match=r"^nms: iou_threshold cannot be a numpy.ndarray of shape \[9\] and dtype \w+$"):
        ops.nms(BOXES, SCORES, np.ones(9))
