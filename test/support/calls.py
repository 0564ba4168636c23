"""Ways to call an operator and to see what it calls."""

import torch
from records import Arguments, Record, as_tuple, map_tensors, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode


def over_tensors(function, arguments: Arguments, names=None):
    """`function` as one of the named tensor arguments alone, by position, and those tensors."""

    def call(*tensors):
        remaining = list(tensors)
        return function(**map_tensors(lambda _: remaining.pop(0), arguments, names))

    return call, tuple(tensors_in(arguments, names))


def requiring_grad(arguments: Arguments, names=None) -> Arguments:
    return map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), arguments, names)


class _CallLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mylib":
            names = [argument.name for argument in operator._schema.arguments]
            self.calls.append((operator, dict(zip(names, args, strict=False)) | (kwargs or {})))
        return operator(*args, **(kwargs or {}))


def private_calls(record: Record, arguments: Arguments) -> list[tuple[torch._ops.OpOverload, Arguments]]:
    """The record's private operators that its backward passes reach, or its forward, each with its keyword arguments.

    A kernel may serve only the plain backward, so there is one of those beside two that build a graph.
    """
    arguments = requiring_grad(arguments, record.differentiable)
    leaves = tensors_in(arguments, record.differentiable)
    with _CallLog() as log:
        results = record.function(**arguments)
        for order in (1, 2):
            results = [r for r in torch.utils._pytree.tree_leaves(results) if r is not None and r.requires_grad]
            if results:
                upstream = [torch.ones_like(result, requires_grad=True) for result in results]
                if order == 1:
                    torch.autograd.grad(results, leaves, upstream, retain_graph=True, allow_unused=True)
                results = torch.autograd.grad(results, leaves, upstream, create_graph=True, allow_unused=True)
                leaves = leaves + upstream
    return [
        (operator, map_tensors(torch.Tensor.detach, keywords))
        for operator, keywords in log.calls
        if operator.name() in record.private_operators
    ]


def forward_and_backward(record, function, arguments):
    """Unlike `Record.with_gradients`, copies nothing from the host, so a CUDA graph can hold it."""
    arguments = map_tensors(lambda tensor: tensor.detach().requires_grad_(), arguments, record.differentiable)
    results = list(as_tuple(function(**arguments)))
    if connected := [result for result in results if result.requires_grad]:
        leaves = tensors_in(arguments, record.differentiable)
        upstream = [result.detach().cos() for result in connected]
        results += torch.autograd.grad(connected, leaves, upstream, materialize_grads=True)
    return [result.detach() for result in results]
