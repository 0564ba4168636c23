"""`only`, `skip` and `strict`, the report, and what outlasts a `with` block."""

import gc
import re

import pytest
import torch
from support import toy_library
from support.toy_library import core, switch, switch_scale
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision import ops as tv

import mylib
from mylib.compat import NotSwitchedError, OutOfReachWarning

BOXES, SCORES = torch.tensor([[0.0, 0, 4, 4], [1, 1, 4, 5]]), torch.tensor([0.5, 0.7])
ONE = torch.ones(())


@pytest.fixture(autouse=True)
def library(tmp_path):
    with toy_library.installed_in(tmp_path):
        switch_scale()
        switch("Tools.static", lambda original, x: x + x)
        yield


EVERYTHING = {"scale", "Tools.static", "torchvision::nms", "torchvision.ops.box_iou"}


def call_everything():
    core().scale(ONE), core().Tools.static(ONE), tv.nms(BOXES, SCORES, 0.5), tv.box_iou(BOXES, BOXES)


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        (["toy"], {"scale", "Tools.static"}),
        (["torchvision"], {"torchvision::nms", "torchvision.ops.box_iou"}),
        (["toy.core.scale", "torchvision.ops.nms"], {"scale", "torchvision::nms"}),
        (["torchvision::nms", "static"], {"torchvision::nms", "Tools.static"}),
        (["Tools", "torchvision.ops.boxes.box_iou"], {"Tools.static", "torchvision.ops.box_iou"}),
        ("box_iou", {"torchvision.ops.box_iou"}),
        (["ultralytics", "deformable attention", "non_max_suppression"], set()),
        ([], set()),
    ],
)
def test_only_and_skip(names, meant):
    for options, expected in (({"only": names}, meant), ({"skip": names}, EVERYTHING - meant)):
        with mylib.accelerate(**options, strict=True) as handle:
            call_everything()
        assert set(handle.calls) == expected


def test_skip_narrows_only_and_each_handle_counts_its_own():
    code = core().scale.__code__
    with mylib.accelerate(only=["toy"], skip=["scale"]) as first, mylib.accelerate(only=["nms"]) as second:
        assert core().scale.__code__ is code
        call_everything()
    assert (first.calls, second.calls) == ({"Tools.static": 1}, {"torchvision::nms": 1})


@pytest.mark.parametrize("name", ["ultralitics", "torchvison.ops.nms", "torchvision.ops.nsm", "", "Tool"])
def test_a_misspelt_name_is_refused(name):
    with pytest.raises(ValueError, match=f"skip has {name!r}" + ".*mean 'ultralytics'" * (name == "ultralitics")):
        mylib.accelerate(skip=[name])


@pytest.mark.parametrize("names", [True, [tv.nms]])
def test_names_are_strings(names):
    with pytest.raises(TypeError, match="only must be a list of names"):
        mylib.accelerate(only=names)


def test_strict_raises_with_the_reason():
    switch("helper", lambda original, x: x)
    switch("through_a_constant", lambda original, x: x)
    switch("apply", lambda original, x, function: original(), keeps=["*"])
    core()
    with pytest.warns(OutOfReachWarning, match="toy.core.helper"):
        mylib.accelerate(strict=True)
    for call, reason in [
        (lambda: core().scale(ONE, -1), "scale to the original: for a factor under 0"),
        (lambda: core().apply(ONE, lambda x: core().scale(x, -1)), "^mylib leaves scale"),
        (lambda: core().scale(ONE.to("meta")), "for tensors on meta"),
        (lambda: core().helper(ONE), "this version takes"),
    ]:
        with pytest.raises(NotSwitchedError, match=reason):
            call()
    with pytest.raises(NotSwitchedError, match="other results on a probe"), pytest.warns(OutOfReachWarning):
        core().through_a_constant(ONE)


def test_the_report_leads_with_what_ran():
    with mylib.accelerate() as handle:
        assert handle.report().startswith("Nothing ran on mylib:\n  No switched function was called.")
        core().scale(ONE, -1)
        assert handle.report().startswith("Nothing ran on mylib:\n  Every call was left to the original.")
        core().scale(ONE), core().scale(ONE)
    expected = (
        r"Ran on mylib:\n  scale: 2 calls, \d+\.\d\d ms\nLeft to the original:\n  scale, for a factor under 0: 1 call\n"
    )
    assert re.match(expected, handle.report())
    assert "\n  toy: scale, Tools.static" in handle.report().partition("Switched to mylib (undone since):")[2]


def test_many_blocks_compile_once():
    def head(boxes):
        return core_scale(tv.box_iou(boxes, boxes)), tv.roi_align(boxes[None, None], [boxes], 2)

    core_scale, graphs = core().scale, []
    compiled = torch.compile(head, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    for _ in range(10):
        expected = compiled(BOXES)
        with mylib.accelerate():
            assert_close(compiled(BOXES), expected)
    assert ["mylib" in code for code in graphs] == [False, True]


def checkpointed_loss(boxes, reentrant=False, nested=False):
    def loss(boxes):
        return tv.generalized_box_iou_loss(boxes.exp(), BOXES, "sum").exp()

    inner = (lambda boxes: checkpoint(loss, boxes.sin(), use_reentrant=False).exp()) if nested else loss
    return checkpoint(inner, boxes, use_reentrant=reentrant)


@pytest.mark.parametrize("options", [{}, {"reentrant": True}, {"nested": True}], ids=str)
@pytest.mark.parametrize("switched", ["forward", "backward", "both, in two blocks"])
def test_a_checkpoint_is_recomputed_as_it_was_computed(switched, options):
    boxes, code = (BOXES / 4).requires_grad_(), tv.generalized_box_iou_loss.__code__
    checkpointed_loss(boxes, **options).backward()
    expected, boxes.grad = boxes.grad, None
    with mylib.accelerate(only=[] if switched == "backward" else None) as handle:
        loss = checkpointed_loss(boxes, **options)
    assert bool(handle.calls) == (switched != "backward")
    with torch.profiler.profile() as profile:
        tv.generalized_box_iou_loss(boxes, BOXES)
    assert not any("mylib" in event.name for event in profile.events())
    with mylib.accelerate(only=[] if switched == "forward" else None):
        loss.backward()
    assert_close(boxes.grad, expected)
    del loss
    gc.collect()
    assert tv.generalized_box_iou_loss.__code__ is code


def deform(x):
    with torch.autocast("cpu"):
        return tv.deform_conv2d(x, x[:, :2] / 4, torch.ones(2, 4, 1, 1))


POOLS = {
    name: lambda x, name=name: getattr(tv, name)(x, [BOXES.to(x)], 2)
    for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("layer", [deform, *POOLS.values()], ids=["deform_conv2d", *POOLS])
def test_a_backward_pass_that_only_mylib_can_do_may_come_after_the_block(layer, checkpointed):
    def forward():
        return (checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)).sum()

    gc.collect()
    provided = set(mylib.compat.patching._ledger._installed)  # another file's tests may have provided mmcv
    x = torch.randn(1, 4, 6, 6).bfloat16().requires_grad_()
    with mylib.accelerate():
        expected, loss = torch.autograd.grad(forward(), x), forward()
    gc.collect()
    assert_close(torch.autograd.grad(loss, x), expected, rtol=0, atol=0)
    del loss
    gc.collect()
    assert set(mylib.compat.patching._ledger._installed) == provided
