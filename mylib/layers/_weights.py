"""Calls a module with other tensors in place of its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._torch import RNN_WEIGHT_CACHES, FakeTensor, buffer_table, parameter_table, submodule_table


def _tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return parameter_table(module), buffer_table(module), vars(module)


def _slots(module: nn.Module) -> Iterator[tuple[str, Any, str, Tensor]]:
    """Each place that holds a tensor: its dotted name, its dict, its key there, and the tensor."""
    for path, part in module.named_modules():
        for table in _tensor_tables(part):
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
    caches = [
        (part, {name: vars(part)[name] for name in RNN_WEIGHT_CACHES})
        for part in module.modules()
        if isinstance(part, nn.RNNBase)
    ]
    for table, key, _, substitute in swaps:
        table[key] = substitute
    try:
        return module(*args)
    finally:
        for table, key, own, substitute in swaps:
            if table[key] is not substitute:
                weights[names[id(own)]] = table[key]
            table[key] = own
        for part, cached in caches:
            vars(part).update(cached)


@contextlib.contextmanager
def keeping_no_fakes(module: nn.Module) -> Iterator[list[str]]:
    """If the module stores fake tensors, as a cache would, puts it back as it was and lists their names."""
    parts = list(module.modules())
    tables = [table for part in parts for table in (*_tensor_tables(part), submodule_table(part))]
    before: list[Any] = [dict(table) for table in tables]
    held = weights_of(module)
    kept: list[str] = []
    try:
        yield kept
    finally:
        kept += [
            name for name, t in weights_of(module).items() if isinstance(t, FakeTensor) and held.get(name) is not t
        ]
        if kept:
            for table, entries in zip(tables, before, strict=True):
                table.clear()
                table.update(entries)
