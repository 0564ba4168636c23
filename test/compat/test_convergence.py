"""Training under autocast drifts from the unswitched run about as far as rounding makes it drift from itself."""

import copy

import pytest
import torch
from support.yolo import ultralytics_module

import mylib

STEPS, IMAGES, SIDE, CLASSES, NUDGES = 24, 2, 64, 2, 2


def scenes():
    """Each image has two rectangles, whose colour is their class. Boxes are (cx, cy, w, h) in shares of the side."""
    boxes = torch.cat([0.3 + 0.4 * torch.rand(IMAGES, 2, 2), 0.3 + 0.25 * torch.rand(IMAGES, 2, 2)], 2)
    pixels = torch.cartesian_prod(*[(torch.arange(SIDE) + 0.5) / SIDE] * 2).flip(1)
    inside = ((pixels - boxes[:, :, None, :2]).abs() < boxes[:, :, None, 2:] / 2).all(3).view(IMAGES, 2, SIDE, SIDE)
    images = 0.2 * torch.rand(IMAGES, 3, SIDE, SIDE)
    images[:, :2] += 0.8 * inside
    return images, boxes, torch.arange(CLASSES).repeat(IMAGES, 1), inside


def yolo():
    convolutions = [[-1, 1, "Conv", [channels, 3, 2]] for channels in (8, 16, 16, 16)]
    config = {"nc": CLASSES, "reg_max": 6, "backbone": convolutions, "head": [[[2, 3], 1, "Segment", ["nc", 8, 8]]]}
    model = ultralytics_module("nn.tasks").SegmentationModel(config, verbose=False)
    model.args = ultralytics_module("cfg").get_cfg(overrides={"overlap_mask": False})
    images, boxes, labels, masks = scenes()
    batch = {"img": images, "bboxes": boxes.flatten(0, 1), "cls": labels.view(-1, 1).float()}
    batch |= {"batch_idx": torch.arange(IMAGES).repeat_interleave(2).float()}
    batch |= {"masks": masks.flatten(0, 1)[:, 2::4, 2::4].float()}
    return model, lambda model: model(batch)[0].sum()


def detr():
    hf = pytest.importorskip("transformers")
    resnet = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", out_indices=[2])
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 6, "num_feature_levels": 2}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_layers": 1, "decoder_layers": 2}
    config = hf.DeformableDetrConfig(backbone_config=resnet, num_labels=CLASSES, dropout=0.0, **sizes)
    images, boxes, labels, _ = scenes()
    targets = [{"boxes": some, "class_labels": classes} for some, classes in zip(boxes, labels, strict=True)]
    return hf.DeformableDetrForObjectDetection(config), lambda model: model(pixel_values=images, labels=targets).loss


def curve(model, loss_of, nudge=None):
    """The losses of a copy. With a seed for `nudge`, each weight first moves by a unit of bfloat16, up or down."""
    model, losses = copy.deepcopy(model).train(), []
    if nudge is not None:
        torch.manual_seed(nudge)
        for weight in model.parameters():
            weight.data *= 1 + torch.finfo(torch.bfloat16).eps / 2 * torch.randn_like(weight).sign()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("build", [yolo, detr])
def test_the_switch_moves_the_losses_as_a_nudge_of_the_weights_does(build):
    torch.set_num_threads(1)
    model, loss_of = build()
    expected = curve(model, loss_of)
    drifts = [(curve(model, loss_of, seed) / expected - 1).abs().mean() for seed in range(NUDGES)]
    with mylib.accelerate(strict=True) as handle:
        got = curve(model, loss_of)
    assert sum(handle.calls.values()) >= STEPS
    assert got[-5:].mean() < 0.8 * got[0]
    # Training magnifies any rounding to about the same size, so the gap is one more draw like the drifts.
    assert (got / expected - 1).abs().mean() <= 2 * max(drifts) < 0.15
