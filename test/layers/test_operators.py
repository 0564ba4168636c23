"""mylib's operators as layers, in backward graphs and in recurrent steps."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mylib import layers as L
from mylib import ops

FUNCTIONS = [name for name in ops.__all__ if hasattr(torch.ops.mylib, name) and name != "deform_conv2d"]


def random_rois(count):
    corners = 20 * torch.rand(count, 2)
    return torch.cat([torch.zeros(count, 1), corners, corners + 30 * torch.rand(count, 2)], 1)


def assert_backward_equals_autograd(program, step, loss, *data):
    module = program.module(loss)
    value, gradients = step(*data)
    expected = module(*data)
    assert_close(value, expected, equal_nan=True)
    assert_close(list(gradients.values()), torch.autograd.grad(expected, list(map(module.get_parameter, gradients))))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_operator_is_a_layer_with_its_signature_and_docstring(name):
    layer, schema = getattr(L, name), getattr(torch.ops.mylib, name).default._schema
    assert name in dir(L)
    assert list(inspect.signature(layer).parameters) == [argument.name for argument in schema.arguments]
    assert layer.__doc__ == getattr(ops, name).__doc__


def test_a_new_operator_appears_with_no_edit():
    assert not hasattr(L, "scaled")
    with torch.library._scoped_library("mylib", "FRAGMENT") as library:
        library.define("scaled(Tensor input, *, float factor=2.0) -> Tensor")
        library.impl("scaled", lambda input, *, factor=2.0: input * factor, "CompositeImplicitAutograd")
        assert str(inspect.signature(L.scaled)) == "(input, *, factor=2.0)"
        with L.Program() as program:
            y = L.scaled(L.data("x", [None]), factor=3.0)
        assert program.module(y)(torch.ones(2)).tolist() == [3, 3]
    assert not hasattr(L, "scaled")
    assert not hasattr(L, "_roi_align_backward")


def test_a_detection_head():
    with L.Program() as program:
        features, rois = L.data("features", [None, 3, None, None]), L.data("rois", [None, 5])
        label = L.data("label", [None], dtype=torch.int64)
        pooled = L.roi_align(L.conv2d(features, 4, 1), rois, 3, spatial_scale=0.25, name="pooled")
        logits = L.fc([L.fc(pooled, 8, act="relu"), L.reduce_max(pooled, dim=(2, 3))], 5)
        loss = L.mean(L.cross_entropy(logits, label))
        with pytest.raises(
            ValueError, match=r"roi_align 'roi_align_\d' on float32\[None, 3, None, None\], float32\[None, 4\]"
        ):
            L.roi_align(features, rois[:, 1:], 3)
    assert pooled.shape == (None, 4, 3, 3)
    step = program.backward(loss)
    assert "_roi_align_backward" in str(step)
    assert "_roi_align_backward" not in str(program.backward(loss, no_grad=["pooled"]))
    for images, count in [(2, 6), (3, 3), (1, 1), (2, 0)]:
        data = torch.randn(images, 3, 9, 7 + count), random_rois(count), torch.randint(5, (count,))
        assert_backward_equals_autograd(program, step, loss, *data)
    model, data = program.module(logits), (torch.randn(2, 3, 9, 9), random_rois(4))
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*data), model(*data))


def test_a_size_that_only_the_data_can_tell():
    with L.Program() as program:
        features, boxes = L.data("features", [1, 3, 9, 9]), L.data("boxes", [None, 4])
        kept = boxes[L.nms(boxes, L.data("scores", [None]), 0.3)]
        logits = L.fc(L.roi_align(L.conv2d(features, 2, 1), [kept], 2, spatial_scale=0.25), 3, act="tanh")
        loss = logits.sum()
    assert logits.shape == (None, 3)
    step = program.backward(loss)
    for boxes in (random_rois(12)[:, 1:], torch.tensor([[0, 0, 9, 9.0]] * 3)):
        assert_backward_equals_autograd(program, step, loss, torch.randn(1, 3, 9, 9), boxes, torch.rand(len(boxes)))


@pytest.mark.parametrize("modulated", [False, True])
def test_deform_conv2d_starts_as_conv2d_and_learns_its_offsets(modulated):
    with L.Program() as program:
        inputs = [L.data("a", [None, 4, None, None]), L.data("b", [None, 2, None, None])]
        options = {"stride": 2, "padding": 1, "groups": 2, "param_attr": ["u", "v"], "bias_attr": "bias"}
        deformed = L.deform_conv2d(inputs, 6, 3, offset_groups=2, modulated=modulated, name="deform", **options)
        plain = L.conv2d(inputs, 6, 3, **options)
        loss = L.mean(deformed**2)
    data = torch.randn(2, 4, 7, 9), torch.randn(2, 2, 7, 9)
    assert_close(*program.module(deformed, plain)(*data))
    step = program.backward(loss)
    assert_backward_equals_autograd(program, step, loss, *data)
    gradients = step(*data)[1]
    assert gradients["deform.offset.weight_1"].abs().sum() > 0
    assert ("deform.mask.bias" in gradients) == modulated


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.deform = nn.Conv2d(2, 18, 1), ops.DeformConv2d(2, 2, 3, padding=1)

    def forward(self, x, state):
        frame, rois = x
        state = self.deform(frame + state, self.offset(state)).tanh()
        kept = rois[ops.nms(rois[:, 1:], rois[:, 1], 0.2)]
        return ops.reduce_max(ops.roi_align(state, kept, 2, 0.25), dim=(2, 3)).sum(0), state


@pytest.mark.parametrize("recompute", [False, True])
def test_a_recurrent_step_may_use_the_operators(recompute):
    step, first = Attend(), torch.randn(1, 2, 8, 8)
    frames, rois = torch.randn(4, 1, 2, 8, 8, requires_grad=True), random_rois(20).view(4, 5, 5)
    state, expected = first, []
    for x in zip(frames, rois, strict=True):
        y, state = step(x, state)
        expected.append(y)
    outputs, _ = L.Recurrent(step, recompute=recompute)((frames, rois), first)
    assert_close(outputs, torch.stack(expected))
    leaves = [frames, *step.parameters()]
    assert_close(torch.autograd.grad(outputs.sum(), leaves), torch.autograd.grad(sum(expected).sum(), leaves))
