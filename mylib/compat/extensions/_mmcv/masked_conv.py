"""A convolution at chosen pixels of one image. Their windows become columns, which mmcv multiplies by the weight."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def _pair(value: int | tuple[int, int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def _windows(image: Tensor, ys: Tensor, xs: Tensor, kernel: tuple[int, ...], padding: tuple[int, int]) -> Tensor:
    """[C × kernel's height × kernel's width, pixels]"""
    padded = pad(image, (padding[1], padding[1], padding[0], padding[0]))
    down, across = (torch.arange(side, device=image.device) for side in kernel)
    places = (ys + down[:, None, None]) * padded.shape[2] + xs + across[:, None]
    return padded.flatten(1).index_select(1, places.flatten()).view(len(image) * kernel[0] * kernel[1], len(ys))


@torch.no_grad()
def masked_im2col_forward(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    col.copy_(_windows(im[0], mask_h_idx, mask_w_idx, (kernel_h, kernel_w), (pad_h, pad_w)))


@torch.no_grad()
def masked_col2im_forward(
    col: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, im: Tensor, height: int, width: int, channels: int
) -> None:
    im[0][:, mask_h_idx, mask_w_idx] = col.to(im.dtype)


def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int | tuple[int, int] = 0,
    stride: int | tuple[int, int] = 1,
) -> Tensor:
    """The whole of mmcv's function, with the gradients that mmcv's own lacks."""
    if features.dim() != 4 or len(features) != 1 or mask.shape != (1, *features.shape[2:]):
        got = f"{list(features.shape)} and {list(mask.shape)}"
        raise ValueError(f"masked_conv2d: features and mask must have shapes [1, C, H, W] and [1, H, W], got {got}")
    if _pair(stride) != (1, 1):
        raise ValueError(f"masked_conv2d: stride must be 1, got {stride}")
    kernel, (ys, xs) = weight.shape[2:], (mask[0] > 0).nonzero(as_tuple=True)
    size = [
        side + 2 * extra - taps + 1 for side, extra, taps in zip(mask.shape[1:], _pair(padding), kernel, strict=True)
    ]
    values = weight.flatten(1) @ _windows(features[0], ys, xs, kernel, _pair(padding))
    output = features.new_zeros(1, len(weight), *size)
    output[0][:, ys, xs] = (values if bias is None else values + bias[:, None]).to(output.dtype)
    return output
