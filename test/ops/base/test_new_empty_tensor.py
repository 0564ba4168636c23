import pytest
import torch

from mylib.ops import new_empty_tensor


def test_a_branch_without_boxes_gives_every_parameter_a_zero_gradient(device):
    layer = torch.nn.Linear(3, 4, device=device)
    features = layer(torch.full((2, 3), 1e3, device=device)) * 2
    new_empty_tensor(features, (0, 4)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.zeros_like(layer.weight))
    assert torch.equal(layer.bias.grad, torch.zeros_like(layer.bias))


def test_nan_in_the_input_does_not_reach_the_gradient(device):
    input = torch.tensor([torch.nan, torch.inf], device=device, requires_grad=True)
    loss = new_empty_tensor(input, [0]).sum()
    loss.backward()
    assert loss == 0
    assert input.grad.tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.complex64])
def test_any_dtype_is_kept(dtype, device):
    result = new_empty_tensor(torch.ones((), dtype=dtype, device=device), torch.Size([3, 0, 5]))
    assert (result.shape, result.dtype, result.device.type) == ((3, 0, 5), dtype, device)


def test_shape_may_be_symbolic():
    class Head(torch.nn.Module):
        def forward(self, input):
            return new_empty_tensor(input, [0, input.shape[0]])

    program = torch.export.export(Head(), (torch.ones(3),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert program.module()(torch.ones(7)).shape == (0, 7)


def test_backward_refuses_a_gradient_with_elements():
    with pytest.raises(ValueError, match=r"grad must have a size of 0.*got \[2\]"):
        torch.ops.mylib._new_empty_tensor_backward(torch.ones(2), [3])
