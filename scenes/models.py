"""Inputs and adjustments with which models of random weights do the work of trained ones."""

from typing import Any

import torch
from torch import Tensor, nn

from scenes.boxes import random_boxes


def photo(side: int) -> Tensor:
    from skimage.data import astronaut

    return nn.functional.interpolate(torch.from_numpy(astronaut()).permute(2, 0, 1)[None] / 255, side, mode="area")


def calibrated(detector: Any, side: int) -> nn.Module:
    """Sets the batch norms' statistics, without which random weights give features that vanish or explode."""
    for module in detector.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    image = detector.transform.normalize(photo(side))
    with torch.no_grad():
        detector.backbone.train()(torch.cat([image, image.flip(3)]))
    return detector.eval()


def ellipses(count: int, side: int, sharpness: float) -> Tensor:
    """Mask logits [count, side, side]."""
    x1, y1, x2, y2 = random_boxes(count, side, side, (side / 16, side / 2)).T[..., None, None]
    pixels = torch.arange(side) + 0.5
    distance = torch.hypot((2 * pixels - x1 - x2) / (x2 - x1), (2 * pixels[:, None] - y1 - y2) / (y2 - y1))
    return (sharpness * (1 - distance)).clamp(-20, 20)


def sam_pipeline(prompts: int, **decoder: int) -> Any:
    """Automatic mask generation for a batch of prompts, without the layers of the image encoder, which runs once."""
    import transformers as hf

    config = hf.SamConfig(vision_config={"num_hidden_layers": 0}, mask_decoder_config=decoder)
    model = hf.SamModel(config).eval()
    logits, quality = ellipses(3 * prompts, 256, 150).view(1, prompts, 3, 256, 256), torch.rand(1, prompts, 3)

    def act_trained(module: Any, inputs: Any, outputs: Any) -> None:
        outputs["pred_masks"], outputs["iou_scores"] = logits, 0.76 + quality / 4

    model.register_forward_hook(act_trained)
    return hf.MaskGenerationPipeline(model=model, image_processor=hf.SamImageProcessor(), device="cpu")
