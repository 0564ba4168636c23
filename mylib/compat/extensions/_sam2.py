"""`sam2._C`, with which SAM 2 finds the small holes and specks in its masks."""

from torch import Tensor

from mylib import ops

__all__ = ["get_connected_componnets"]


def get_connected_componnets(inputs: Tensor) -> list[Tensor]:
    """SAM 2 spells it so. uint8 [N, 1, H, W] to int32 labels and areas of that shape, with 8-connectivity."""
    if inputs.dim() != 4 or inputs.shape[1] != 1:
        raise ValueError(f"get_connected_componnets: inputs must have shape [N, 1, H, W], got {list(inputs.shape)}")
    return [maps.unsqueeze(1) for maps in ops.connected_components(inputs.squeeze(1), 8)]
