"""Whole models of other packages give the same results with the switch on."""

import copy
import functools
import importlib
import inspect
import pickle

import pytest
import torch
import transformers as hf
from facenet_pytorch import MTCNN
from skimage.data import astronaut
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import mylib
from scenes.models import calibrated, photo

SMALL = {"num_classes": 5, "min_size": 128, "max_size": 128}
FEW_BOXES = {"rpn_post_nms_top_n_test": 40, "box_detections_per_img": 8, "box_batch_size_per_image": 16}


def backbone(**options):
    return resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, **options)


DETECTORS = {
    "Faster R-CNN": lambda: detection.FasterRCNN(backbone(), **SMALL, **FEW_BOXES),
    "Mask R-CNN": lambda: detection.MaskRCNN(backbone(), **SMALL, **FEW_BOXES),
    "RetinaNet": lambda: detection.RetinaNet(backbone(), **SMALL, score_thresh=0.0, topk_candidates=300),
    "SSDlite": lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=5),
}


@pytest.mark.parametrize("name", DETECTORS)
@torch.no_grad()
def test_torchvisions_detectors_find_the_same(name):
    dtype = torch.float64 if name == "Mask R-CNN" else torch.float32  # its random mask head magnifies rounding
    model, image = calibrated(DETECTORS[name](), 128).to(dtype), photo(128).to(dtype)
    (expected,) = model(image)
    with mylib.accelerate() as handle:
        (got,) = model(image)
    assert len(expected["boxes"]) > 4
    suppression = "SSD.postprocess_detections" if name == "SSDlite" else "torchvision.ops.batched_nms"
    assert any(called.endswith(suppression) for called in +handle.calls)
    assert bool(handle.calls["torchvision.ops.MultiScaleRoIAlign"]) == ("R-CNN" in name)
    assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_mask_r_cnn_has_the_same_losses_and_gradients():
    def train_step():
        torch.manual_seed(1)
        losses = model(list(photo(128).double()), [target])
        return losses, torch.autograd.grad(sum(losses.values()), [p for p in model.parameters() if p.requires_grad])

    # In float64, where rounding does not flip a ReLU.
    model, masks = DETECTORS["Mask R-CNN"]().double(), torch.zeros(2, 128, 128, dtype=torch.uint8)
    masks[0, 20:50, 45:70] = masks[1, 70:120, 20:80] = 1
    boxes = torch.tensor([[40, 10, 75, 55], [10, 60, 90, 125]], dtype=torch.float64)
    target = {"boxes": boxes, "labels": torch.tensor([1, 3]), "masks": masks}
    expected = train_step()
    with mylib.accelerate() as handle:
        assert_close(train_step(), expected)
    assert handle.calls["torchvision.ops.MultiScaleRoIAlign"] == 2
    assert handle.calls["torchvision::roi_align"] == 1  # the mask targets


class Pyramid(nn.Conv2d):
    """Few CPUs convolve quickly in bfloat16, so these models are far smaller still."""

    def forward(self, images):
        fine = super().forward(images)
        return {"0": fine, "1": nn.functional.max_pool2d(fine, 2)}


def tiny_detector(name):
    parts = {"backbone": Pyramid(3, 4, 8, 8), "min_size": 128, "max_size": 128}
    anchors = detection.anchor_utils.AnchorGenerator([[24], [48]], [[0.5, 1, 2]] * 2)
    if name == "RetinaNet":
        return detection.RetinaNet(**parts, num_classes=5, anchor_generator=anchors, score_thresh=0.0)
    parts |= {"box_head": nn.Flatten(), "box_predictor": detection.faster_rcnn.FastRCNNPredictor(4 * 7 * 7, 5)}
    parts |= {"mask_head": nn.Identity(), "mask_predictor": nn.Conv2d(4, 5, 1), "box_detections_per_img": 8}
    return detection.MaskRCNN(**parts, rpn_anchor_generator=anchors)


@pytest.mark.parametrize("name", ["Mask R-CNN", "RetinaNet"])
def test_detectors_are_served_under_autocast_and_pass_the_check(name):
    model, image = tiny_detector(name).eval(), photo(128)
    target = {"boxes": torch.tensor([[40.0, 10, 75, 55]]), "labels": torch.tensor([1]), "masks": image[0, :1] > 0.5}
    with torch.autocast("cpu"), mylib.accelerate(check=True, strict=True) as handle, torch.no_grad():
        (found,) = model(image)
        losses = model.train()(image, [target])
    assert len(found["boxes"]) > 4 and sum(losses.values()).isfinite()
    wanted = ["paste_masks_in_image", "assign_targets_to_proposals"] if name == "Mask R-CNN" else ["sigmoid_focal_loss"]
    assert all(any(called.endswith(part) for called in handle.calls) for part in [*wanted, "postprocess_detections"])
    assert not handle.differences


def test_mtcnn_finds_the_same_face(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # newer torch refuses its weights' old format
    detector = MTCNN()
    expected = detector.detect(astronaut(), landmarks=True)
    with mylib.accelerate(check=True) as handle:
        got = detector.detect(astronaut(), landmarks=True)
    assert handle.calls["torchvision.ops.batched_nms"] > 2
    assert not handle.differences
    assert [part.tolist() for part in got] == [part.tolist() for part in expected]
    left, top, right, bottom = got[0][0]
    assert left < 225 < right < 300 and top < 120 < bottom < 200


def transformer(family):
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 10, "decoder_layers": 2}
    if family == "Deformable DETR":
        config = hf.DeformableDetrConfig(backbone_config=hf.ResNetConfig(**stages), encoder_layers=1, **sizes)
        model = hf.DeformableDetrForObjectDetection(config)
    elif family != "Mask2Former":
        sizes |= {"encoder_in_channels": [16, 24, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        sizes |= {"decoder_n_points": [3, 6, 3]} if family == "D-FINE" else {}
        name = {"RT-DETR": "RTDetr", "RT-DETRv2": "RTDetrV2", "D-FINE": "DFine"}[family]
        config = getattr(hf, f"{name}Config")(backbone_config=hf.RTDetrResNetConfig(**stages), **sizes)
        model = getattr(hf, f"{name}ForObjectDetection")(config)
    else:
        resnet = hf.ResNetConfig(**{**stages, "out_indices": [1, 2, 3, 4]})
        sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
        model = hf.Mask2FormerModel(
            hf.Mask2FormerConfig(backbone_config=resnet, encoder_layers=1, decoder_layers=2, **sizes)
        )
    for name, parameter in model.named_parameters():
        if "sampling_offsets" in name or "attention_weights" in name:  # they start at zero or at whole pixels
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


ATTENTION_LAYERS = {"Deformable DETR": 3, "RT-DETR": 2, "RT-DETRv2": 2, "D-FINE": 2, "Mask2Former": 1}


def outputs_and_gradients(model):
    result = model(pixel_values=photo(96))
    output = result.last_hidden_state if "last_hidden_state" in result else result.pixel_decoder_last_hidden_state
    offsets = [parameter for name, parameter in model.named_parameters() if "sampling_offsets" in name]
    return output, torch.autograd.grad(output.sin().sum(), offsets)


@pytest.mark.parametrize(("family", "layers"), ATTENTION_LAYERS.items())
def test_deformable_attention_of_transformers_models(family, layers):
    model = transformer(family)
    expected = outputs_and_gradients(model)
    with mylib.accelerate(check=True) as handle:
        got = outputs_and_gradients(model)
    assert handle.calls == {"deformable attention": layers}
    assert f"Differences (0 in {2 * layers} compared calls)" in handle.report()
    for ours, theirs in zip((got[0], *got[1]), (expected[0], *expected[1]), strict=True):
        assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
    assert_close(outputs_and_gradients(model), expected, rtol=0, atol=0)
    report = mylib.accelerate(model).report()
    assert "way of its own" not in report and "has no deformable attention" not in report


@pytest.mark.parametrize("family", ["D-FINE", "Mask2Former"])
def test_attention_is_served_under_autocast_and_passes_the_check(family):
    model = transformer(family)
    with torch.autocast("cpu"), mylib.accelerate(check=True, strict=True) as handle:
        outputs_and_gradients(model)
    assert f"Differences (0 in {2 * ATTENTION_LAYERS[family]} compared calls)" in handle.report()


def test_copies_of_a_switched_model_hold_nothing_of_mylib():
    model = transformer("Deformable DETR")
    with mylib.accelerate(model) as handle:
        stored = pickle.dumps(model)
        duplicates = copy.deepcopy(model), pickle.loads(stored)
        expected = outputs_and_gradients(model)
        for duplicate in duplicates:
            assert_close(outputs_and_gradients(duplicate), expected)
    for duplicate in duplicates:
        assert not any("forward" in vars(module) for module in duplicate.modules())
    assert handle.calls == {"deformable attention": 9}
    assert b"mylib" not in stored


def test_attention_that_the_first_release_pickled_still_runs():
    model = transformer("RT-DETR")
    expected = outputs_and_gradients(model)
    stored_forward = pickle.loads(b"cmylib.compat._transformers\n_forward\n.")
    for module in model.modules():
        if type(module).__name__ == "MultiScaleDeformableAttention":
            module.forward = functools.partial(stored_forward, module)
    assert_close(outputs_and_gradients(model), expected)


def test_attention_that_was_copied_into_a_models_own_source(tmp_path, monkeypatch):
    source = inspect.getsource(hf.models.mask2former.modeling_mask2former.multi_scale_deformable_attention)
    (tmp_path / "own_model.py").write_text(
        f"import torch\nfrom torch import Tensor, nn\n{source}\nclass OwnDeformableAttention(nn.Module):\n"
        "    def forward(self, *args): return multi_scale_deformable_attention(*args)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("own_model").OwnDeformableAttention()
    inputs = torch.randn(1, 6, 2, 3), [(2, 3)], torch.rand(1, 4, 2, 1, 2, 2), torch.rand(1, 4, 2, 1, 2)
    expected = model(*inputs)
    with mylib.accelerate(model) as handle:
        assert_close(model(*inputs), expected)
    assert handle.calls == {"deformable attention": 1} and "way of its own" not in handle.report()


def test_the_report_on_other_models_is_true():
    class Sampler(nn.Module):
        def forward(self, x, grid):
            return nn.functional.grid_sample(x, grid)

    assert "Linear has no deformable attention" in mylib.accelerate(nn.Linear(1, 1)).report()
    assert "has no deformable attention" not in mylib.accelerate(Sampler()).report()
    own = type("MSDeformAttn", (Sampler,), {})()
    assert "MSDeformAttn: it samples in a way of its own" in mylib.accelerate(own).report()


@pytest.mark.filterwarnings("ignore:.*create_unbacked_symint")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot export torchvision's own slice of the kept")
@torch.no_grad()
def test_ssd_exports_on_request():
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2]])
    model, image = detection.ssd.SSD(nn.Sequential(nn.Conv2d(3, 8, 8, 8)), anchors, (32, 32), 3).eval(), photo(32)
    with mylib.accelerate(export=True):
        program = torch.export.export(model, ([image[0]],))
    assert "mylib.batched_nms" in program.graph_module.code
    assert_close(program.module()([image[0].flip(2)]), model([image[0].flip(2)]), rtol=1e-4, atol=1e-4)
