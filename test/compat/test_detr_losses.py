"""The matchers and losses of DETR's family, with and without the switch: every term, and every gradient."""

import importlib
import math
from types import SimpleNamespace

import pytest
import torch
from support.switched import assert_left_alone, assert_switched
from torch.utils._python_dispatch import TorchDispatchMode

import mylib

hf = pytest.importorskip("transformers")

LAYERS, QUERIES, CLASSES, BINS = 3, 12, 5, 32
SCENES = {"usual": [3, 0, 5], "no objects": [0, 0], "more objects than queries": [15, 2]}
CRITERIA = {
    "Detr": "ImageLoss.forward",
    "DeformableDetr": "ImageLoss.forward",
    "RTDetr": "RTDetrLoss.forward",
    "DFine": "RTDetrLoss.forward",
    "ultralytics": "DETRLoss.forward",
}
for_scenes = pytest.mark.parametrize("sizes", SCENES.values(), ids=SCENES)


def loss_module(name):
    return pytest.importorskip(f"transformers.loss.loss_{name}")


def boxes(*shape):
    return torch.cat([0.2 + 0.6 * torch.rand(*shape, 2), 0.05 + 0.4 * torch.rand(*shape, 2)], -1)


def targets_of(sizes):
    return [{"class_labels": torch.randint(CLASSES, (size,)), "boxes": boxes(size)} for size in sizes]


def detr_step(family, sizes):
    """The predictions, and the function that gives the named terms from them, called as the model calls it."""
    config = SimpleNamespace(class_cost=1, bbox_cost=5, giou_cost=2, eos_coefficient=0.1, focal_alpha=0.25)
    vars(config).update(num_labels=CLASSES, auxiliary_loss=True, decoder_layers=LAYERS)
    vars(config).update(bbox_loss_coefficient=5, giou_loss_coefficient=2)
    is_plain, targets, shape = family == "Detr", targets_of(sizes), (LAYERS, len(sizes), QUERIES)
    module = loss_module("for_object_detection" if is_plain else "deformable_detr")
    function = getattr(module, f"{'' if is_plain else family}ForObjectDetectionLoss")

    def terms(logits, found):
        return function(logits[-1], targets, "cpu", found[-1], config, logits, found)[1]

    return [torch.randn(*shape, CLASSES + is_plain), boxes(*shape)], terms


def rt_detr_step(family, sizes):
    config, targets = getattr(hf, f"{family}Config")(num_labels=CLASSES, auxiliary_loss=True), targets_of(sizes)
    make_groups = hf.models.rt_detr.modeling_rt_detr.get_contrastive_denoising_training_group
    meta = make_groups(targets, CLASSES, QUERIES, torch.nn.Embedding(CLASSES + 1, 1), 10)[3]
    if family == "DFine" and meta is None and hf.__version__.startswith("4."):
        pytest.skip("this release's D-FINE fails without objects")
    shape = (len(sizes), LAYERS, sum(meta["dn_num_split"]) if meta else QUERIES)
    function = getattr(loss_module("rt_detr" if family == "RTDetr" else "d_fine"), f"{family}ForObjectDetectionLoss")
    references = boxes(*shape)

    def terms(logits, found, first_logits, first_found, corners):
        refinement = {"predicted_corners": corners, "initial_reference_points": references}
        arguments = logits[:, -1], targets, "cpu", found[:, -1], config, logits, found, first_logits, first_found, meta
        return function(*arguments, **refinement)[1]

    encoder = [torch.randn(len(sizes), QUERIES, CLASSES), boxes(len(sizes), QUERIES)]
    return [torch.randn(*shape, CLASSES), boxes(*shape), *encoder, 4 * torch.randn(*shape, 4 * (BINS + 1))], terms


def ultralytics_step(family, sizes):
    criterion = pytest.importorskip("ultralytics.models.utils.loss").RTDETRDetectionLoss(CLASSES, use_vfl=True)
    batch = {"cls": torch.randint(CLASSES, (sum(sizes),)), "bboxes": boxes(sum(sizes)), "gt_groups": sizes}
    batch["batch_idx"] = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    make_groups = importlib.import_module("ultralytics.models.utils.ops").get_cdn_group
    meta = make_groups(batch, CLASSES, QUERIES, torch.zeros(CLASSES, 1), num_dn=10, training=True)[3]
    noised = meta["dn_num_split"][0] if meta else 0
    shape = (LAYERS, len(sizes), noised + QUERIES)

    def terms(logits, found):
        matched = found[:, :, noised:].contiguous(), logits[:, :, noised:].contiguous()
        return criterion(matched, batch, found[:, :, :noised], logits[:, :, :noised], meta)

    return [torch.randn(*shape, CLASSES), boxes(*shape)], terms


def step_of(family, sizes):
    torch.manual_seed(0)
    makers = {"RTDetr": rt_detr_step, "DFine": rt_detr_step, "ultralytics": ultralytics_step}
    return makers.get(family, detr_step)(family, sizes)


def with_gradients(terms, predictions):
    """Each term has a weight of its own, so that two gradients cannot be swapped unseen."""
    leaves = [tensor.clone().requires_grad_() for tensor in predictions]
    found = terms(*leaves)
    total = sum((1 + index % 7) * term for index, term in enumerate(found.values()))
    return found, list(found), torch.autograd.grad(total, leaves, materialize_grads=True)


@for_scenes
@pytest.mark.parametrize("family", CRITERIA)
def test_terms_keep_their_names_values_and_gradients(family, sizes):
    predictions, terms = step_of(family, sizes)
    assert_switched(CRITERIA[family], lambda: with_gradients(terms, predictions))


@pytest.mark.parametrize("family", CRITERIA)
def test_autocast_gives_the_float32_values_in_the_originals_dtypes(family):
    predictions, terms = step_of(family, SCENES["usual"])
    narrow = [tensor if tensor.shape[-1] == 4 else tensor.bfloat16() for tensor in predictions]
    expected, _, expected_gradients = with_gradients(terms, [tensor.float() for tensor in narrow])
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = {name: term.dtype for name, term in terms(*narrow).items()}
        with mylib.accelerate(strict=True):
            actual, _, gradients = with_gradients(terms, narrow)
    assert {name: term.dtype for name, term in actual.items()} == dtypes
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(gradients, expected_gradients, check_dtype=False, rtol=2**-6, atol=1e-4)


def test_d_fine_distils_nothing_while_its_layers_agree():
    predictions, terms = step_of("DFine", SCENES["usual"])
    predictions[-1].zero_()
    found = assert_switched(CRITERIA["DFine"], lambda: with_gradients(terms, predictions))[0]
    assert found["loss_ddf_aux_0"] == 0 < found["loss_fgl_aux_0"]


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", CRITERIA)
def test_the_switch_leaves_a_fraction_of_the_calls(family):
    predictions, terms = step_of(family, SCENES["usual"])
    with Calls() as before:
        terms(*predictions)
    with mylib.accelerate():
        next(iter(terms(*predictions).values())).mul_(2)  # users may weigh a term in place
        with Calls() as after:
            terms(*predictions)
    assert after.count < before.count / 3


@pytest.mark.parametrize("family", ["Detr", "DeformableDetr", "RTDetr"])
def test_a_diverged_box_still_raises_the_librarys_error(family):
    predictions, terms = step_of(family, SCENES["usual"])
    predictions[1][0, 0, -1, 2] = math.nan
    with mylib.accelerate(), pytest.raises(ValueError, match="boxes1 must be in"):
        terms(*predictions)


def test_weights_of_the_classes_are_left_to_the_original():
    module, targets = loss_module("for_object_detection"), targets_of([3, 1])
    criterion = module.ImageLoss(module.HungarianMatcher(), CLASSES, 0.1, ["labels", "boxes", "cardinality"])
    criterion.empty_weight[:2] = 3
    outputs = {"logits": torch.randn(2, QUERIES, CLASSES + 1), "pred_boxes": boxes(2, QUERIES)}
    assert_left_alone("for weights of the classes", lambda: criterion(outputs, targets))


@pytest.mark.parametrize("family", ["Detr", "DeformableDetr"])
def test_objects_are_counted_over_the_processes_once_a_step(family, monkeypatch):
    """A second collective call, from a probe or a fallback in one process, would hang the others."""
    module, counted = loss_module("for_object_detection"), []
    state = type("State", (), {"_shared_state": {"backend": "gloo"}, "num_processes": 2})
    monkeypatch.setattr(module, "is_accelerate_available", lambda: True)
    monkeypatch.setattr(module, "PartialState", state, raising=False)
    monkeypatch.setattr(module, "reduce", lambda count: counted.append(count.item()) or count + 30, raising=False)
    predictions, terms = step_of(family, SCENES["usual"])
    predictions = [predictions[0].half(), predictions[1]]  # no other test has probed these dtypes
    with torch.autocast("cpu", torch.float16):
        expected = terms(*predictions)
        with mylib.accelerate(check=True, strict=True):
            actual = terms(*predictions)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=0)
    assert counted == [8, 8]


@pytest.mark.parametrize("family", ["Detr", "RTDetr", "DFine", "ultralytics"])
def test_without_objects_every_prediction_gets_a_gradient_as_distributed_training_needs(family):
    predictions, terms = step_of(family, SCENES["no objects"])
    leaves = [tensor.requires_grad_() for tensor in (predictions[:4] if family == "RTDetr" else predictions)]
    with mylib.accelerate(strict=True):
        sum(terms(*predictions).values()).backward()
    assert all(leaf.grad is not None and leaf.grad.isfinite().all() for leaf in leaves)


def matcher_call(family, sizes):
    targets, shape = targets_of(sizes), (len(sizes), QUERIES)
    outputs = {"logits": torch.randn(*shape, CLASSES), "pred_boxes": boxes(*shape)}
    outputs["pred_masks"] = 3 * torch.randn(*shape, 8, 8)
    for target in targets:
        target["masks"] = torch.rand(len(target["boxes"]), 16, 16).round()
    if family == "Mask2Former":
        matcher = hf.models.mask2former.modeling_mask2former.Mask2FormerHungarianMatcher(2, 5, 5, 50)
        truth = [[target[key] for target in targets] for key in ("masks", "class_labels")]
        return matcher, (outputs["pred_masks"], outputs["logits"], *truth)
    if family == "RTDetr":
        return loss_module("rt_detr").RTDetrHungarianMatcher(hf.RTDetrConfig()), (outputs, targets)
    if family == "GroundingDino":
        outputs["logits"] = torch.nn.functional.pad(outputs["logits"], (0, 2), value=-math.inf)  # past the text's end
        outputs["label_maps"] = [(torch.eye(CLASSES, 7) + torch.eye(CLASSES, 7).roll(1, 0)).long() for _ in sizes]
    files = {"": "for_object_detection", "DeformableDetr": "deformable_detr", "GroundingDino": "grounding_dino"}
    file = (files | {"LwDetr": "lw_detr", "RfDetr": "rf_detr"})[family]
    matcher = getattr(loss_module(file), f"{family}HungarianMatcher")(2, 5, 2)
    return matcher, (outputs, targets) if family in files else (outputs, targets, 5)


@for_scenes
@pytest.mark.parametrize("family", ["", "DeformableDetr", "RTDetr", "GroundingDino", "LwDetr", "RfDetr", "Mask2Former"])
def test_matchers_give_the_same_pairs_and_draw_the_same_points(family, sizes):
    torch.manual_seed(0)
    matcher, arguments = matcher_call(family, sizes)

    def pairs_and_next_draw():
        torch.manual_seed(1)
        return matcher(*arguments), torch.rand(3)

    assert_switched(f"{family}HungarianMatcher.forward", pairs_and_next_draw)
