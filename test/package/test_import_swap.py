"""`from mylib import ops` stands in for `from torchvision import ops`."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch
import torchvision
from records import Draw
from records._nms import detections
from support import torchscript

from mylib import ops

SHARED = sorted(set(torchvision.ops.__all__) & set(ops.__all__))


def test_every_name_resolves_and_only_those_with_a_kernel_are_mylibs():
    for name in (name for name in dir(torchvision.ops) if not name.startswith("_")):
        value = getattr(ops, name)
        if name in ops.__all__:
            assert value.__module__.startswith("mylib."), name
        elif not inspect.ismodule(value):
            assert value is getattr(torchvision.ops, name)
    assert not hasattr(ops, "no_such_name")


@pytest.mark.parametrize("module", ["boxes", "misc", "feature_pyramid_network"])
def test_submodules_have_every_name(module):
    ours, theirs = (importlib.import_module(f"{package}.ops.{module}") for package in ("mylib", "torchvision"))
    assert getattr(ops, module) is ours
    for name in (name for name in vars(theirs) if not name.startswith("__")):
        assert getattr(ours, name) is getattr(ops if name in SHARED else theirs, name), name
    assert not hasattr(ours, "no_such_name")


@pytest.mark.parametrize("name", SHARED)
def test_torchvisions_parameters_come_first(name):
    ours, theirs = (
        list(inspect.signature(getattr(space, name)).parameters.values()) for space in (ops, torchvision.ops)
    )
    assert [parameter.name for parameter in ours[: len(theirs)]] == [parameter.name for parameter in theirs]
    assert all(old.default in (old.empty, new.default) for old, new in zip(theirs, ours, strict=False))


def best_overlap(boxes):
    corners = ops.boxes.clip_boxes_to_image(ops.box_convert(boxes, "cxcywh", "xyxy"), (50, 50))
    return ops.boxes.box_iou(corners, corners[:2]).amax(1)


def test_forwarded_names_compile():
    boxes = Draw(0).uniform(10, 40, 6, 4)
    assert torch.equal(torch.compile(best_overlap, fullgraph=True, backend="eager")(boxes), best_overlap(boxes))


def test_forwarded_names_script():
    boxes = Draw(0).uniform(10, 40, 6, 4)
    assert torch.equal(torchscript.script(best_overlap)(boxes), best_overlap(boxes))


@pytest.mark.subprocess
def test_without_torchvision_only_the_forwarded_names_fail():
    code = """
import sys
sys.modules["torchvision"] = None
from mylib.ops import *
from mylib.ops.boxes import nms
from mylib import ops
assert not hasattr(ops, "no_such_name") and not hasattr(ops.misc, "no_such_name")
for statement in ("ops.box_convert", "from mylib.ops import MLP", "from mylib.ops.misc import FrozenBatchNorm2d"):
    try:
        exec(statement)
    except ImportError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 3 and all(line.endswith("needs torchvision: pip install torchvision") for line in lines)


@pytest.mark.parametrize(
    "metric",
    [f"{kind}IntersectionOverUnion" for kind in ("", "Generalized", "Distance", "Complete")] + ["MeanAveragePrecision"],
)
def test_torchmetrics_gives_the_same_figures(metric, monkeypatch):
    make = getattr(pytest.importorskip("torchmetrics.detection"), metric)
    draw = Draw(0)
    images = [detections(draw, count + 6, 80).float().split([count, 6]) for count in (15, 0, 4)]
    found = [{"boxes": b, "scores": draw.uniform(0, 1, len(b)), "labels": draw.indices(2, len(b))} for b, _ in images]
    truth = [{"boxes": boxes, "labels": draw.indices(2, 6)} for _, boxes in images]
    expected = make()(found, truth)

    asked = []
    swapped = {name: getattr(ops, name) for name in torchvision.ops.__all__}

    class Swapped:
        def __getattr__(self, name):
            asked.append(name)
            return swapped.get(name)

    monkeypatch.setitem(sys.modules, "torchvision.ops", Swapped())
    actual = make()(found, truth)
    assert any(name.startswith("box_") for name in asked)
    torch.testing.assert_close(actual, expected)
