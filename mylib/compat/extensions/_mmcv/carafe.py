"""CARAFE's upsampling: each new pixel is a weighted sum of the window around the pixel that it lies in."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib.compat.extensions._mmcv.weighted_pixels import gradients_of, weighted_sums


def reassemble(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """`masks` holds the weights of a window for each of the `group_size` groups of channels."""
    images, channels, height, width = features.shape
    size, taps = (height * scale_factor, width * scale_factor), kernel_size**2
    if kernel_size < 1 or kernel_size % 2 == 0 or group_size < 1 or channels % group_size:
        got = f"got {kernel_size}, and {group_size} for {channels} channels"
        raise ValueError(f"carafe: kernel_size must be odd and group_size must divide the channels, {got}")
    if masks.shape != (expected := (images, group_size * taps, *size)):
        raise ValueError(f"carafe: masks must have shape {list(expected)}, got {list(masks.shape)}")

    maps, reach = features.unflatten(1, (group_size, channels // group_size)).flatten(0, 1), kernel_size // 2
    padded = pad(maps.permute(0, 2, 3, 1), (0, 0, reach, reach, reach, reach))
    numbers = torch.arange(padded.shape[:3].numel(), device=features.device).view(padded.shape[:3])
    windows = numbers.unfold(1, kernel_size, 1).unfold(2, kernel_size, 1)[:, :, None, :, None]
    rows = windows.expand(-1, -1, scale_factor, -1, scale_factor, -1, -1).reshape(-1, taps)
    weights = masks.unflatten(1, (group_size, taps)).movedim(2, -1).reshape(-1, taps)
    sums = weighted_sums(padded.flatten(0, 2), rows, weights).view(images, group_size, *size, maps.shape[1])
    return sums.movedim(-1, 2).flatten(1, 2).to(features.dtype)


@torch.no_grad()
def carafe_naive_forward(
    features: Tensor, masks: Tensor, output: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> None:
    output.copy_(reassemble(features, masks, kernel_size, group_size, scale_factor))


@torch.no_grad()
def carafe_naive_backward(
    top_grad: Tensor, features: Tensor, masks: Tensor, bottom_grad: Tensor, mask_grad: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    function = partial(reassemble, kernel_size=kernel_size, group_size=group_size, scale_factor=scale_factor)
    of_features, of_masks = gradients_of(function, (features, masks), top_grad)
    bottom_grad.copy_(of_features)
    mask_grad.copy_(of_masks)


@torch.no_grad()
def carafe_forward(
    features: Tensor, masks: Tensor, rfeatures: Tensor, routput: Tensor, rmasks: Tensor, output: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    """The tensors whose names start with r are scratch. mmcv hands `rfeatures` to the backward."""
    rfeatures.copy_(features)
    carafe_naive_forward(features, masks, output, kernel_size, group_size, scale_factor)


def carafe_backward(
    top_grad: Tensor, rfeatures: Tensor, masks: Tensor, rtop_grad: Tensor, rbottom_grad_hs: Tensor,
    rbottom_grad: Tensor, rmask_grad: Tensor, bottom_grad: Tensor, mask_grad: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    carafe_naive_backward(top_grad, rfeatures, masks, bottom_grad, mask_grad, kernel_size, group_size, scale_factor)
