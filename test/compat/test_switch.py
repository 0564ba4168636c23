"""`mylib.accelerate` on torchvision's operators, however they are reached."""

import functools
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torchvision
from support import torchscript
from torch.testing import assert_close
from torchvision import ops as tv
from torchvision.ops import batched_nms, nms

import mylib
from mylib.compat import DifferenceWarning
from mylib.compat.clients.torchvision._kernels import KERNELS


def random_boxes(count, side=40.0):
    corners = side * torch.rand(count, 2)
    return torch.cat([corners, corners + 2 + side * torch.rand(count, 2) / 2], 1)


def detections(count=200):
    return random_boxes(count), torch.rand(count), torch.randint(4, (count,))


def pooling(function, *options, channels=12):
    rois = torch.cat([torch.randint(2, (9, 1)), random_boxes(9)], 1)
    return (lambda x: function(x, rois.to(x.dtype), (2, 3), 0.25, *options)), [torch.randn(2, channels, 17, 18)]


def pyramid():
    pooler, boxes = tv.MultiScaleRoIAlign(["a", "b", "c"], 3, 2, canonical_scale=32), [random_boxes(9, 60)] * 2
    maps = [torch.randn(2, 4, 96 // stride, 96 // stride) for stride in (4, 8, 16)]
    return (
        lambda *x: pooler(dict(zip("abc", x, strict=True)), [b.to(x[0].dtype) for b in boxes], [(96, 96)] * 2)
    ), maps


def deform(out_channels=6, extras=True):
    def run(x, offset, weight, bias=None, mask=None):
        return tv.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    shapes = [(2, 4, 7, 8), (2, 24, 4, 6), (out_channels, 2, 3, 2), (out_channels,), (2, 12, 4, 6)]
    return run, [torch.randn(shape) for shape in shapes[: 5 if extras else 3]]


CASES = {
    "roi_align": lambda: pooling(tv.roi_align, 2, True),
    "roi_align, one channel": lambda: pooling(tv.roi_align, channels=1),
    "roi_pool": lambda: pooling(tv.roi_pool),
    "ps_roi_align": lambda: pooling(tv.ps_roi_align, 2),
    "ps_roi_pool": lambda: pooling(tv.ps_roi_pool),
    "MultiScaleRoIAlign": pyramid,
    "deform_conv2d": deform,
    "deform_conv2d, plain": lambda: deform(2, extras=False),
}


def with_gradients(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs).mul_(2)  # callers may work in place on the result
    return output, *torch.autograd.grad(output, inputs, torch.arange(output.numel()).view_as(output).cos().to(output))


def mylib_operators_in(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return {event.name.removeprefix("mylib::") for event in profile.events() if event.name.startswith("mylib::")}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_strides_are_torchvisions(case, layout):
    function, inputs = CASES[case]()
    inputs = [inputs[0].to(memory_format=layout).double(), *(tensor.double() for tensor in inputs[1:])]
    expected = with_gradients(function, inputs)
    with mylib.accelerate(check=True) as handle:
        got = with_gradients(function, inputs)
    assert_close(got, expected)
    assert got[0].stride() == expected[0].stride()
    assert any(name.endswith(case.split(",")[0]) for name in handle.calls)
    assert "Differences (0 in 2 compared calls)" in handle.report()


@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward_run_on_mylib_until_undone(case):
    function, inputs = CASES[case]()
    name = {"MultiScaleRoIAlign": "multiscale_roi_align"}.get(case, case.split(",")[0])
    with mylib.accelerate():
        assert f"_{name}_backward" in mylib_operators_in(with_gradients, function, inputs)
    assert not mylib_operators_in(with_gradients, function, inputs)


@pytest.mark.parametrize("case", ["roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_a_switched_forward_pass_fits_torchvisions_backward_pass(case):
    function, (x,) = CASES[case]()
    expected = torch.autograd.grad(function(x.requires_grad_()).sum(), x)
    with mylib.accelerate():
        loss = function(x).sum()
    assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("case", ["roi_align", "roi_pool", "MultiScaleRoIAlign", "deform_conv2d"])
def test_autocast_keeps_float32_where_torchvision_does(case):
    function, inputs = CASES[case]()
    expected = function(*inputs)
    with torch.autocast("cpu"), mylib.accelerate():
        assert_close(function(*inputs), expected, rtol=1e-4, atol=1e-4)


def test_autocast_with_half_precision_features():
    x, boxes, layer = torch.randn(1, 2, 9, 9).bfloat16(), [random_boxes(3)], tv.DeformConv2d(2, 2, 1)
    with torch.autocast("cpu"):
        expected = tv.roi_align(x, boxes, 2, 0.2), layer(x.float(), x.float()).bfloat16()
        with mylib.accelerate():
            got = tv.roi_align(x, boxes, 2, 0.2), layer(x, x)
            got[1].sum().backward()
    assert_close(got, expected)
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("count", [0, 200, 1500])
def test_names_bound_earlier(count):
    boxes, scores, classes = detections(count)
    boxes.requires_grad_()
    expected = nms(boxes, scores, 0.4), batched_nms(boxes, scores, classes, iou_threshold=0.4)
    handle = mylib.accelerate()
    assert_close((nms(boxes, scores, 0.4), batched_nms(boxes, scores, classes, iou_threshold=0.4)), expected)
    assert handle.calls == {"torchvision::nms": 1, "torchvision.ops.batched_nms": 1}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_runs_on_mylib_but_does_not_come_to_need_it():
    def postprocess(boxes, scores, classes):
        return batched_nms(boxes, scores, classes, 0.4)

    inputs, earlier = detections(), torchscript.script(nms)
    expected = postprocess(*inputs)
    with mylib.accelerate() as handle:
        assert mylib_operators_in(earlier, *inputs[:2], 0.5) == {"nms"}
        for later in (torchscript.script(postprocess), torchscript.trace(postprocess, inputs)):
            assert_close(later(*inputs), expected)
            assert mylib_operators_in(later, *inputs) == {"nms"}
            assert "mylib" not in [node.kind().partition("::")[0] for node in later.inlined_graph.nodes()]
        torchscript.script(tv.MultiScaleRoIAlign(["a"], 3, 2))
    assert "Python part of batched_nms" in handle.report()


def test_compiled_code_is_switched():
    (pool, maps), (boxes, scores, classes) = pyramid(), detections()

    def head(*maps):
        return pool(*maps), batched_nms(boxes, scores, classes, 0.4)

    expected = head(*maps)
    with mylib.accelerate():
        compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
        assert_close(compiled(*maps), expected, rtol=1e-4, atol=1e-4)
        assert mylib_operators_in(compiled, *maps) >= {"multiscale_roi_align", "batched_nms"}


def test_the_pooler_keeps_torchvisions_scales_and_a_custom_mapper():
    def pool(mapper=None):
        pooler = tv.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=8)
        pooler(maps, boxes, [(12, 128)])
        pooler.map_levels = mapper or pooler.map_levels
        return pooler(maps, boxes, [(12, 128)])

    maps, boxes = {"a": torch.randn(1, 2, 8, 32), "b": torch.randn(1, 2, 4, 16)}, [random_boxes(9, 8)]
    mappers = [None, tv.poolers.LevelMapper(1, 2, 8, 1, eps=0.5), lambda boxes: torch.arange(9) % 2]
    expected = list(map(pool, mappers))
    mylib.accelerate()
    assert_close(list(map(pool, mappers)), expected)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_and_meta_tensors_stay_with_torchvision():
    boxes, scores, _ = detections()
    quantised = [torch.quantize_per_tensor(t, scale, 0, torch.quint8) for t, scale in ((boxes, 0.5), (scores, 0.01))]
    expected, handle = nms(*quantised, 0.5), mylib.accelerate()
    assert_close(nms(*quantised, 0.5), expected)
    assert tv.roi_align(torch.empty(1, 2, 4, 4, device="meta"), [boxes.to("meta")], 3).shape == (200, 2, 3, 3)
    assert not handle.calls


def test_cuda_is_switched_only_on_request(device):
    boxes, scores, _ = (tensor.to(device) for tensor in detections())
    for cuda in (False, True):
        with mylib.accelerate(cuda=cuda) as handle:
            nms(boxes, scores, 0.5)
        assert bool(handle.calls) == (cuda or device == "cpu")
        assert ("pass cuda=True" in handle.report()) != cuda


def test_it_lasts_until_every_handle_lets_go():
    inputs, code = (*detections(), 0.5), batched_nms.__code__
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = mylib.accelerate()
    assert not caught
    with mylib.accelerate() as second:
        second.undo()
    thread = threading.Thread(target=batched_nms, args=inputs)
    thread.start()
    thread.join()
    assert (sum(first.calls.values()), sum(second.calls.values())) == (1, 0)
    first.undo()
    assert not mylib_operators_in(batched_nms, *inputs)
    assert batched_nms.__code__ is code


@pytest.mark.subprocess
def test_a_dropped_handle_before_torchvision_is_imported():
    script = """
import gc, sys, torch, mylib
assert "torchvision" not in sys.modules
mylib.accelerate()
gc.collect()
assert not {"transformers", "ultralytics"} & sys.modules.keys()
from torchvision.ops import nms
assert nms(torch.ones(2, 4).bfloat16(), torch.ones(2), 0.5).tolist() == [0, 1]  # torchvision refuses these types
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_check_reports_a_true_difference():
    boxes, classes = torch.tensor([[-11.0, -11, -1, -1], [0, 0, 10, 10]]), torch.tensor([1, 0])
    with mylib.accelerate(check=True) as handle, pytest.warns(DifferenceWarning, match="batched_nms"):
        assert batched_nms(boxes, torch.tensor([0.9, 0.8]), classes, 0.5).tolist() == [0, 1]
    assert [difference.detail for difference in handle.differences] == ["shape [2] where the original gives [1]"]
    assert str(handle.differences[0]) in handle.report()


def spoil(monkeypatch, name, when=lambda **arguments: True):
    kernel = KERNELS[name]
    wrong = functools.wraps(kernel)(lambda **arguments: kernel(**arguments) * (1.001 if when(**arguments) else 1))
    monkeypatch.setitem(KERNELS, name, wrong)


@pytest.mark.parametrize("name", ["roi_align", "_roi_align_backward"])
def test_check_catches_a_wrong_kernel(monkeypatch, name):
    spoil(monkeypatch, name, lambda spatial_scale, **rest: spatial_scale == 0.25)  # which the probe does not try
    with mylib.accelerate(check=True) as handle, pytest.warns(DifferenceWarning, match="values differ"):
        with_gradients(*CASES["roi_align"]())
    assert [difference.function for difference in handle.differences] == [f"torchvision::{name}"]


@pytest.mark.filterwarnings("ignore::mylib.compat.OutOfReachWarning")
def test_a_kernel_that_fails_its_probe_is_not_used(monkeypatch):
    spoil(monkeypatch, "roi_align")
    function, inputs = CASES["roi_align"]()
    expected, handle = function(*inputs), mylib.accelerate()
    assert torch.equal(function(*inputs), expected)
    assert "roi_align on cpu: this version gives other results" in handle.report()


def test_check_spares_torchvision_what_would_crash_it():
    with mylib.accelerate(check=True) as handle:
        assert tv.roi_align(torch.ones(1, 1, 4, 4), [torch.tensor([[0, 0, torch.nan, 2]])], 2).isnan().all()
    assert "may hang or crash the original: 1 call" in handle.report()


@pytest.mark.filterwarnings("ignore::mylib.compat.OutOfReachWarning")
def test_what_a_version_lacks_is_reported_and_the_rest_works(monkeypatch):
    monkeypatch.setattr(tv, "batched_nms", lambda boxes, scores, idxs, iou_threshold: None)
    monkeypatch.delattr(tv.poolers, "_multiscale_roi_align")
    monkeypatch.setitem(KERNELS, "roi_pool", lambda input, rois: None)
    monkeypatch.setitem(KERNELS, "absent", lambda input: None)
    unreached = mylib.accelerate().report().partition("Out of reach")[2]
    for line in (
        "batched_nms: it has been replaced",
        "roi_align: this version lacks",
        "another schema",
        "absent on cpu",
    ):
        assert line in unreached
    assert mylib_operators_in(torchvision.ops.nms, *detections()[:2], 0.5) == {"nms"}


def test_without_torchvision_the_report_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    assert "torchvision: it cannot be imported" in mylib.accelerate().report()
    with pytest.raises(TypeError, match=r"must be an nn\.Module or None, got bool"):
        mylib.accelerate(True)


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error)


BOXES, SCORES, NO_SCORES = torch.tensor([[0.0, 0, 4, 4], [1, 1, 4, 4]]), torch.tensor([0.5, 0.7]), torch.zeros(0)
MAP = torch.arange(144.0).view(1, 4, 6, 6)


def pool_two_levels(boxes, ratio=2):
    return tv.MultiScaleRoIAlign(["a", "b"], 2, ratio)({"a": MAP, "b": MAP[..., :3, :3]}, boxes, [(12, 12)])


ODD_CALLS = {
    "no boxes, of five columns": lambda: batched_nms(torch.zeros(0, 5), NO_SCORES, NO_SCORES, 0.5),
    "no boxes, of one dimension": lambda: batched_nms(NO_SCORES, NO_SCORES, NO_SCORES, 0.5),
    "no boxes, no classes": lambda: batched_nms(torch.zeros(0, 4), NO_SCORES, None, 0.5),
    "no boxes, a list of classes": lambda: batched_nms(torch.zeros(0, 4), NO_SCORES, [], 0.5),
    "no boxes, a list of scores": lambda: batched_nms(torch.zeros(0, 4), [], NO_SCORES, 0.5),
    "one class for all": lambda: batched_nms(BOXES, SCORES, torch.ones(1), 0.5),
    "a threshold in a tensor": lambda: batched_nms(BOXES, SCORES, torch.ones(2), torch.tensor(0.5)),
    "a level's name for a list": lambda: tv.MultiScaleRoIAlign("pool", 2, 2)({"pool": MAP}, [BOXES], [(12, 12)]),
    "a float ratio": lambda: pool_two_levels([BOXES], 0.0),
    "a bias of another dtype": lambda: tv.deform_conv2d(MAP, MAP[:, :2] % 2, MAP[..., :1, :1], SCORES[:1].double()),
    "nms of three columns": lambda: nms(BOXES[:, :3], SCORES, 0.5),
    "nms with too few scores": lambda: nms(BOXES, SCORES[:1], 0.5),
    "batched_nms of three columns": lambda: batched_nms(BOXES[:, :3], SCORES, SCORES, 0.5),
    "batched_nms with too few scores": lambda: batched_nms(BOXES, SCORES[:1], SCORES[:1], 0.5),
    "batched_nms without classes": lambda: batched_nms(BOXES, SCORES, None, 0.5),
    "a pooler with three columns": lambda: pool_two_levels([BOXES[:, :3]]),
    "channels that do not fit the bins": lambda: tv.ps_roi_pool(MAP, [BOXES], 3),
    "offsets of the wrong size": lambda: tv.deform_conv2d(MAP, MAP[:, :2, :5], MAP[..., :1, :1]),
}


@pytest.mark.parametrize("name", ODD_CALLS)
def test_odd_calls_have_torchvisions_result_or_its_type_of_error(name):
    expected = outcome(ODD_CALLS[name])
    mylib.accelerate()
    got = outcome(ODD_CALLS[name])
    if isinstance(expected, type):
        assert got is expected
    else:
        assert_close(got, expected)


class Head(torch.nn.Module):
    def forward(self, features, boxes, scores, classes):
        kept = batched_nms(boxes, scores, classes, 0.4)
        return kept, nms(boxes, scores, 0.4), tv.roi_align(features, [boxes], 2, 0.1)


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_mylib_only_on_request(strict):
    def operators(program):
        return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]

    inputs = MAP, *detections()
    before = torch.export.export(Head(), inputs, strict=strict)
    with mylib.accelerate():
        assert operators(torch.export.export(Head(), inputs, strict=strict)) == operators(before)
    with mylib.accelerate(export=True):
        program = torch.export.export(Head(), inputs, strict=strict)
    assert {f"mylib.{name}.default" for name in ("nms", "batched_nms", "roi_align")} <= set(operators(program))
    inputs = MAP, *detections()
    assert_close(program.module()(*inputs), Head()(*inputs), rtol=1e-5, atol=1e-4)
