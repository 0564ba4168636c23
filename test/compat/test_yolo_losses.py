"""ultralytics' YOLO losses keep each term and each gradient under the switch."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from records import assert_matches
from support.yolo import ultralytics_module

import mylib

IMAGES, CLASSES, SIZES, KEYPOINTS = 3, 5, [(24, 28), (12, 14), (6, 7)], 4
ANCHORS = sum(rows * columns for rows, columns in SIZES)
UPRIGHT, MASKS = "get_assigned_targets_and_loss", "calculate_segmentation_loss"
SWITCHED = {
    "v8DetectionLoss": [UPRIGHT],
    "v8OBBLoss": ["v8OBBLoss.loss"],
    "v8SegmentationLoss": [UPRIGHT, MASKS],
    "SegmentLoss26": [UPRIGHT, MASKS],
    "v8PoseLoss": [UPRIGHT],
    "PoseLoss26": [UPRIGHT],
}


def criterion_of(name, bins=16, overlap=True, **options):
    kind = getattr(ultralytics_module("utils.loss"), name, None) or pytest.skip(f"this release has no {name}")
    gains = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "angle": 1.0, "pose": 12.0, "kobj": 1.0}
    head = SimpleNamespace(stride=torch.tensor([8.0, 16, 32]), nc=CLASSES, reg_max=bins, kpt_shape=[KEYPOINTS, 3])
    model = SimpleNamespace(
        parameters=lambda: iter([head.stride]),
        args=SimpleNamespace(overlap_mask=overlap, **gains),
        model=[head],
        class_weights=None if overlap else 0.5 + torch.rand(CLASSES),
    )
    return kind(model, **options)


def step_of(criterion, objects=(6, 0, 2), dtype=torch.float32):
    """What the head and the data loader give."""
    count, rotated = sum(objects), "OBB" in type(criterion).__name__
    preds = {
        "boxes": torch.randn(IMAGES, 4, criterion.reg_max, ANCHORS) - 0.4 * torch.arange(criterion.reg_max)[:, None],
        "scores": torch.randn(IMAGES, CLASSES, ANCHORS) - 2,
        "angle": torch.randn(IMAGES, 1, ANCHORS),
        "mask_coefficient": torch.randn(IMAGES, 6, ANCHORS),
        "proto": torch.randn(IMAGES, 6, 48, 56),
        "kpts": torch.randn(IMAGES, 3 * KEYPOINTS, ANCHORS),
    }
    preds["boxes"] = preds["boxes"].flatten(1, 2) if criterion.reg_max > 1 else 1 + preds["boxes"][:, :, 0].abs()
    boxes = torch.cat([0.3 + 0.5 * torch.rand(count, 2), 0.04 + 0.4 * torch.rand(count, 2), torch.rand(count, 1)], 1)
    overlap = getattr(criterion, "overlap", True)
    batch = {
        "batch_idx": torch.arange(IMAGES).repeat_interleave(torch.tensor(objects)).float(),
        "cls": torch.randint(CLASSES, (count, 1)).float(),
        "bboxes": boxes[:, : 4 + rotated].contiguous(),
        "masks": torch.randint(max(objects) + 1, (IMAGES, 48, 56)) if overlap else torch.randint(2, (count, 48, 56)),
        "keypoints": torch.cat(
            [boxes[:, None, :2] + 0.02 * torch.randn(count, KEYPOINTS, 2), torch.randint(3, (count, KEYPOINTS, 1))], 2
        ),
        "resized_shape": [(192, 224)],
    }
    maps = [torch.zeros(IMAGES, 1, *size, dtype=dtype) for size in SIZES]
    return {name: values.to(dtype) for name, values in preds.items()} | {"feats": maps}, batch


def terms_and_gradients(criterion, preds, batch):
    leaves = {name: values.clone().requires_grad_() for name, values in preds.items() if name != "feats"}
    with torch.autocast("cpu", torch.bfloat16, enabled=preds["scores"].dtype == torch.bfloat16):
        terms, logged = criterion(preds | leaves, copy.deepcopy(batch))
    names = list(logged) if isinstance(logged, dict) else None
    gradients = torch.autograd.grad(terms.sum(), list(leaves.values()), allow_unused=True)
    return (
        terms.detach(),
        names,
        {name: found for name, found in zip(leaves, gradients, strict=True) if found is not None},
    )


def assert_unchanged(criterion, preds, batch, switched, tolerance=1e-4):
    run = functools.partial(terms_and_gradients, criterion, preds, batch)
    expected = run()
    with mylib.accelerate() as handle:
        terms, names, gradients = run()
    assert all(any(called.endswith(name) for called in handle.calls) for name in switched), handle.report()
    torch.testing.assert_close(terms, expected[0], rtol=tolerance, atol=1e-6)
    # DistributedDataParallel needs a gradient wherever there was one.
    assert names == expected[1] and gradients.keys() >= expected[2].keys()
    for name, found in gradients.items():
        assert_matches(found, expected[2].get(name, torch.zeros_like(found)), tolerance, name)
    return handle


@pytest.mark.parametrize("one_to_one", [False, True], ids=["bins", "distances-one-to-one"])
@pytest.mark.parametrize("name", SWITCHED)
def test_terms_and_gradients(name, one_to_one):
    criterion = criterion_of(name, 1, False, tal_topk=7, tal_topk2=1) if one_to_one else criterion_of(name)
    assert_unchanged(criterion, *step_of(criterion), SWITCHED[name])


@pytest.mark.parametrize("name", SWITCHED)
def test_under_autocast(name):
    criterion = criterion_of(name)
    preds, batch = step_of(criterion, dtype=torch.bfloat16)
    assert_unchanged(criterion, preds, batch, SWITCHED[name], tolerance=3e-2)
    with mylib.accelerate(check=True) as handle:
        terms_and_gradients(criterion, preds, batch)
    assert handle.differences == []


@pytest.mark.parametrize("name", SWITCHED)
def test_without_objects(name):
    criterion = criterion_of(name)
    assert_unchanged(criterion, *step_of(criterion, (0, 0, 0)), SWITCHED[name][:1])


@pytest.mark.parametrize("name", ["v8SegmentationLoss", "v8PoseLoss"])
def test_positives_without_weight_count_as_they_did(name):
    """Few anchors overlap their objects, so torch.topk fills up with others, and these losses count them."""
    criterion = criterion_of(name, tal_topk=20)
    preds, batch = step_of(criterion)
    preds["scores"] -= 200 * (torch.rand_like(preds["scores"]) > 0.05)
    assert_unchanged(criterion, preds, batch, SWITCHED[name])


def test_rotated_boxes_under_two_pixels_are_left_out():
    criterion = criterion_of("v8OBBLoss")
    preds, batch = step_of(criterion)
    batch["bboxes"][::3, 3] = 0.005
    assert_unchanged(criterion, preds, batch, SWITCHED["v8OBBLoss"])


def test_another_class_loss_stays_with_the_original():
    criterion = criterion_of("v8DetectionLoss")
    criterion.bce = torch.nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor(3.0))
    handle = assert_unchanged(criterion, *step_of(criterion), ["TaskAlignedAssigner"])
    assert "another class loss" in handle.report()


@pytest.mark.parametrize("name", ["SegmentLoss26", "PoseLoss26"])
def test_the_assigners_of_yolo26_are_switched_beside_a_box_loss_of_the_users(name):
    class Doubled(ultralytics_module("utils.loss").BboxLoss):
        def forward(self, *arguments):
            return tuple(2 * term for term in super().forward(*arguments))

    criterion = criterion_of(name)
    criterion.bbox_loss = Doubled()
    assert_unchanged(criterion, *step_of(criterion, (40, 1, 0)), ["TaskAlignedAssigner"])


class Head(torch.nn.Module):
    def __init__(self, preds):
        super().__init__()
        self.outputs = torch.nn.ParameterDict(
            {name: preds[name] for name in ("boxes", "scores", "mask_coefficient", "proto")}
        )

    def forward(self):
        return {name: 1 * values for name, values in self.outputs.items()}


def test_distributed_data_parallel_survives_a_batch_without_objects(tmp_path):
    criterion = criterion_of("v8SegmentationLoss")
    (preds, batch), empty = step_of(criterion), step_of(criterion, (0, 0, 0))[1]
    expected = terms_and_gradients(criterion, preds, batch)[2]
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Head(preds))
        with mylib.accelerate():
            for objects in (empty, batch):  # a weight without a gradient would make the second step raise
                model.zero_grad()
                criterion(preds | model(), objects)[0].sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    for name, weight in model.module.outputs.items():
        assert_matches(weight.grad, expected[name], 1e-4, name)
