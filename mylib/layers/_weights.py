"""Calls a module with other tensors in place of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn


def _slots(module: nn.Module) -> Iterator[tuple[str, Any, str, Tensor]]:
    """Each place that holds a tensor: its dotted name, its dict, its key there, and the tensor."""
    for path, part in module.named_modules():
        for table in (part._parameters, part._buffers, vars(part)):
            for key, value in table.items():
                if isinstance(value, Tensor):
                    yield f"{path}.{key}" if path else key, table, key, value


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensors kept as plain attributes; a shared one under its first name only."""
    by_identity: dict[int, tuple[str, Tensor]] = {}
    for name, _, _, tensor in _slots(module):
        by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


def call_with(module: nn.Module, weights: dict[str, Tensor], args: Sequence[Any]) -> Any:
    """As `torch.func.functional_call`, which fails to restore a submodule that is held under two names.

    If the module assigns a new tensor to one of the weights, that is written into `weights`.
    """
    slots = list(_slots(module))
    names = {id(tensor): name for name, _, _, tensor in slots if name in weights}
    swaps = [(table, key, own, weights[names[id(own)]]) for _, table, key, own in slots if id(own) in names]
    for table, key, _, stand_in in swaps:
        table[key] = stand_in
    try:
        return module(*args)
    finally:
        for table, key, own, stand_in in swaps:
            if table[key] is not stand_in:
                weights[names[id(own)]] = table[key]
            table[key] = own
