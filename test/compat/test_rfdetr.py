"""The rfdetr package gives its own results under the switch, and mylib is what computes them."""

import importlib
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from support.switched import assert_left_alone, assert_switched

pytestmark = pytest.mark.skipif(not find_spec("rfdetr"), reason="needs rfdetr")


def rfdetr(module):
    return importlib.import_module(f"rfdetr.models.{module}")


def layer_outputs(images, queries=12):
    boxes = torch.cat([torch.rand(images, queries, 2), 0.05 + 0.5 * torch.rand(images, queries, 2)], 2)
    return {"pred_logits": 2 * torch.randn(images, queries, 5), "pred_boxes": boxes}


def true_objects(*counts):
    return [
        {"boxes": layer_outputs(1, count)["pred_boxes"][0], "labels": torch.randint(5, (count,))} for count in counts
    ]


@pytest.mark.parametrize("threshold", [None, 0.9, 1.0])
def test_masks_at_the_images_size(threshold):
    outputs, sizes = layer_outputs(2) | {"pred_masks": torch.randn(2, 12, 9, 9)}, torch.tensor([[70, 101], [5, 40]])
    post_process = rfdetr("postprocess").PostProcess(num_select=40)
    assert_switched("_postprocess_masks", lambda: post_process(outputs, sizes, threshold), flips=1e-5)
    post_process.upsample_masks_to_image_size = False
    assert_left_alone("keep their size", lambda: post_process(outputs, sizes, threshold))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("for_export", [False, True])
def test_the_attention_and_its_gradients(for_export, autocast):
    layer, levels = rfdetr("ops.modules").MSDeformAttn(16, 2, 2, 3), [(4, 5), (2, 3)]
    if for_export:
        layer.export()
    queries, maps, boxes = torch.randn(2, 7, 16), torch.randn(2, 26, 16), torch.rand(2, 7, 2, 4)

    def attend():
        with torch.autocast("cpu", enabled=autocast):
            output = layer(queries, boxes, maps, torch.tensor(levels), torch.tensor([0, 20]), None, levels)
        return output, () if autocast else torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    assert_switched("deformable attention", attend)
    layer.grid_sample = partial(torch.nn.functional.grid_sample, mode="nearest")
    assert_left_alone("deformable attention", attend)


@pytest.fixture
def matcher():
    return rfdetr("matcher").HungarianMatcher(cost_class=2, cost_bbox=5, cost_giou=3, focal_alpha=0.3)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("counts", [(3,), (2, 0, 7), (0, 0), (15, 1)])
def test_the_matches_of_one_layer(matcher, counts, groups):
    outputs, targets = layer_outputs(len(counts)), true_objects(*counts)
    assert_switched("HungarianMatcher", lambda: matcher(outputs, targets, groups))


def test_the_matches_of_all_layers(matcher):
    layers, targets = [layer_outputs(3) for _ in range(4)], true_objects(2, 0, 5)
    assert len(assert_switched("_match_many", lambda: matcher._match_many(layers, targets, 2))) == 4


def test_with_masks_only_the_assignment_is_switched(matcher):
    outputs, targets = layer_outputs(2) | {"pred_masks": torch.randn(2, 12, 16, 16)}, true_objects(3, 7)
    for target in targets:
        target["masks"] = torch.rand(len(target["boxes"]), 16, 16) < 0.5

    def match():
        torch.manual_seed(0)
        return matcher(outputs, targets, 2)

    assert_switched("_assign_compact_cost_matrix", match)


@pytest.mark.parametrize(("name", "value"), [("pred_logits", torch.nan), ("pred_boxes", -0.1)])
def test_values_that_rfdetr_treats_apart_keep_its_costs(matcher, name, value):
    outputs, targets = layer_outputs(2), true_objects(3, 4)
    outputs[name][1, 2:5, 2:] = value
    targets[1]["labels"][0] = 4
    assert_left_alone("not finite", lambda: matcher(outputs, targets))
