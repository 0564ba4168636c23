import copy
import pickle

import numpy as np
import pytest
import torch
import torchvision
from support import torchscript

from mylib import ops

NAMES = ["0", "1", "2", "3"]


def pyramid(height=64, width=96, images=2, channels=5):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(images, channels, height >> (2 + i), width >> (2 + i), generator=generator)
        for i, name in enumerate([*NAMES, "pool"])
    }


def some_boxes(count, seed=0):
    corners = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(seed)) * 64
    return corners.sort(1).values.flatten(1)


@pytest.mark.parametrize("names", [NAMES, ["2", "1"], ["0"], ["0", "2"], ["1", "2", "missing"]])
def test_the_module_matches_torchvision(names):
    inputs = pyramid(), [some_boxes(30), some_boxes(9, 1)], [(60, 96), (64, 80)]
    ours, theirs = (space.MultiScaleRoIAlign(names, (3, 4), 2, canonical_scale=24) for space in (ops, torchvision.ops))
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_boxes_at_the_edge_of_a_level_go_where_torchvision_puts_them(dtype, device):
    nudges = 1 + torch.arange(-300, 300, dtype=torch.float64) * 1e-8
    sides = (torch.tensor([56, 112, 224, 448, 896])[:, None] * nudges).flatten()
    boxes = torch.stack([0 * sides, 0 * sides, sides * 1.25, sides / 1.25], 1).to(device, dtype)
    maps = [torch.full((1, 1, 64, 64), float(level), device=device) for level in range(4)]
    levels = ops.multiscale_roi_align(maps, [boxes], 1, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 1)
    assert torch.equal(levels.flatten().round().long(), torchvision.ops.poolers.LevelMapper(2, 5)([boxes]))


def test_a_level_without_boxes_gets_a_zero_gradient():
    maps = {name: feature.requires_grad_() for name, feature in pyramid().items()}
    pooled = ops.MultiScaleRoIAlign(NAMES, 2, 2)(maps, [some_boxes(4), some_boxes(0)], [(64, 96)] * 2)
    gradients = torch.autograd.grad(pooled.sum(), [maps[name] for name in NAMES])
    assert [bool(gradient.any()) for gradient in gradients] == [True, False, False, False]


def test_padding_does_not_inflate_the_scales_and_nothing_is_cached():
    module, boxes = ops.MultiScaleRoIAlign(NAMES, 2, 2), [torch.tensor([[8.0, 2, 100, 10]])]
    for stride in (1, 2):
        maps = {name: value for name, value in pyramid(64 // stride, 256 // stride, 1).items() if name in NAMES}
        scales = [stride**-1 / 2 ** (1 + i) for i in range(4)]
        expected = ops.multiscale_roi_align(list(maps.values()), boxes, 2, scales, 2)
        assert torch.equal(module(maps, boxes, [(12, 128)]), expected)


def test_given_scales_override_the_image_shapes():
    maps, boxes, scales = pyramid(), [some_boxes(5)], [1 / 8, 1 / 16, 1 / 32, 1 / 64]
    expected = ops.multiscale_roi_align([maps[name] for name in NAMES], boxes, 2, scales, 2)
    assert torch.equal(ops.MultiScaleRoIAlign(NAMES, 2, 2, scales=scales)(maps, boxes, [(64, 96)]), expected)


@pytest.mark.parametrize("shapes", [np.array([[64, 96]], np.int16), torch.tensor([[64, 96]], dtype=torch.uint8)])
def test_image_shapes_may_be_narrow_integers(shapes):
    module, inputs = ops.MultiScaleRoIAlign(NAMES, 2, 2), (pyramid(), [some_boxes(5)])
    assert torch.equal(module(*inputs, shapes), module(*inputs, [(64, 96)]))


def test_unknown_names_and_empty_images_are_errors():
    with pytest.raises(ValueError, match="x must hold one of the maps"):
        ops.MultiScaleRoIAlign(["p2"], 2, 2)(pyramid(), [some_boxes(1)], [(64, 96)])
    with pytest.raises(ValueError, match="image_shapes must hold a positive"):
        ops.MultiScaleRoIAlign(NAMES, 2, 2)(pyramid(), [some_boxes(1)], [])


@pytest.mark.parametrize("scales", [None, [1 / 4, 1 / 8, 1 / 16, 1 / 32]])
@pytest.mark.parametrize(
    "convert",
    [
        torchscript.script,
        torch.fx.symbolic_trace,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
    ],
)
def test_the_module_survives_conversion(convert, scales):
    module = ops.MultiScaleRoIAlign(NAMES, 3, 2, canonical_scale=24, scales=scales)
    inputs = pyramid(), [some_boxes(7), some_boxes(3, 1)], [(64, 96)] * 2
    assert torch.equal(convert(module)(*inputs), module(*inputs))


def test_the_module_compiles_once_for_any_box_count_and_image_size():
    module = ops.MultiScaleRoIAlign(NAMES, 3, 2, canonical_scale=24)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, count, shape in [("default", 7, (192, 320)), ("fail_on_recompile", 11, (256, 448))]:
        inputs = pyramid(*shape), [some_boxes(count), some_boxes(count + 2, 1)], [shape, (shape[0] - 3, shape[1] - 5)]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), module(*inputs))


def test_the_module_exports_with_a_dynamic_box_count():
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pooler = ops.MultiScaleRoIAlign(NAMES, 3, 2, canonical_scale=24)

        def forward(self, maps, boxes):
            return self.pooler(maps, [boxes], [(64, 96)])

    head, maps = Head(), pyramid(images=1)
    shapes = (dict.fromkeys(maps), {0: torch.export.Dim("count")})
    exported = torch.export.export(head, (maps, some_boxes(6)), dynamic_shapes=shapes).module()
    for count in (0, 1, 40):
        assert torch.equal(exported(maps, some_boxes(count)), head(maps, some_boxes(count)))
