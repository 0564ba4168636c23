"""A saved torch.export program and an AOTInductor package run in a process that only imports mylib."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from mylib import ops

RUN = """
import sys, torch, mylib
path, samples = sys.argv[1:]
model = {load}
for inputs, expected in torch.load(samples):
    torch.testing.assert_close(model(*inputs), expected)
"""


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.deform = ops.DeformConv2d(2, 4, 1)

    def forward(self, x, boxes, scores):
        features = self.deform(x, x)
        kept = boxes[ops.batched_nms(boxes, scores, scores > 0.5, 0.3)]
        pooled = ops.roi_align(features, [kept], 2, 0.25)
        levels = ops.multiscale_roi_align([features, features[:, :, ::2, ::2]], [boxes], 2, [0.25, 0.125])
        best = ops.multiclass_nms(boxes[None], ops.reduce_max(levels, (2, 3))[None], 0.5, 0.0, 5)
        return pooled, best


def inputs(count):
    corners = 20 * torch.rand(count, 2)
    return torch.randn(1, 2, 8, 8), torch.cat([corners, corners + 9], 1), torch.rand(count)


@pytest.fixture(scope="module")
def exported():
    count = torch.export.Dim("count")
    return torch.export.export(Head().requires_grad_(False), inputs(20), dynamic_shapes=(None, {0: count}, {0: count}))


def assert_runs_elsewhere(exported, path, load):
    model = Head()
    model.load_state_dict(exported.state_dict)
    with torch.no_grad():
        torch.save([(sample, model(*sample)) for sample in map(inputs, (2, 70))], path.with_name("samples.pt"))
    subprocess.run([sys.executable, "-c", RUN.format(load=load), path, path.with_name("samples.pt")], check=True)


@pytest.mark.subprocess
def test_a_saved_program(exported, tmp_path):
    torch.export.save(exported, tmp_path / "head.pt2")
    assert_runs_elsewhere(exported, tmp_path / "head.pt2", "torch.export.load(path).module()")


@pytest.mark.subprocess
@pytest.mark.inductor
def test_an_aotinductor_package(exported, tmp_path):
    torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "head.pt2"))
    assert_runs_elsewhere(exported, tmp_path / "head.pt2", "torch._inductor.aoti_load_package(path)")
