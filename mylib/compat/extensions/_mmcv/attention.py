"""mmcv's deformable attention: Deformable DETR's, with other names and with gradients as output arguments."""

from torch import Tensor

from mylib.compat.extensions import _attention


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return _attention.ms_deform_attn_forward(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights, im2col_step
    )


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    inputs = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    of_value, of_locations, of_weights = _attention.ms_deform_attn_backward(*inputs, grad_output, im2col_step)
    grad_value.add_(of_value)
    grad_sampling_loc.copy_(of_locations)
    grad_attn_weight.copy_(of_weights)
