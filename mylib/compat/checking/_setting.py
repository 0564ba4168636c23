"""Reads the devices, dtypes and autocast state of the user's call, and converts a probe's arguments to match."""

import contextlib
import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from mylib.compat.checking._values import is_record

Kinds = tuple[tuple[str, torch.dtype, torch.device], ...]
"""Those of a call's tensors, each with its path. The items of a list share one path, as in ".targets.boxes"."""


def kinds_in(value: Any, path: str = "") -> Kinds:
    if isinstance(value, Tensor):
        return ((path, value.dtype, value.device),)
    kinds: Kinds = ()
    if isinstance(value, (list, tuple)):
        for item in value:
            if not isinstance(item, (int, float)):
                kinds += tuple([kind for kind in kinds_in(item, path) if kind not in kinds])
    elif isinstance(value, (dict, Mapping)):
        for key, item in value.items():
            if isinstance(item, Tensor):
                kinds += ((_longer(path, key), item.dtype, item.device),)
            elif not (item is None or isinstance(item, (int, float, str))):
                kinds += kinds_in(item, _longer(path, key))
    elif is_record(value):
        return kinds_in(vars(value), path)
    return kinds


def _longer(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) else path


_CPU = torch.device("cpu")


def device_of(kinds: Kinds) -> torch.device:
    """Where the work is done. Sizes and indices may stay on the CPU."""
    for _, _, device in kinds:
        if device != _CPU:
            return device
    return _CPU


def autocast_on(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def under_autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    """Without the cache, where the user's next layer would find weights that were cast without their gradient."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def converted(value: Any, kinds: Kinds, cast: bool, path: str = "") -> Any:
    """A probe's arguments, on the devices of a call and, with `cast`, in its dtypes."""
    if isinstance(value, Tensor):
        dtype, device = next((kind[1:] for kind in kinds if kind[0] == path), (value.dtype, device_of(kinds)))
        # Only rounding may change a value: scores do not become integers.
        fits = (value.is_floating_point() and dtype.is_floating_point) or torch.equal(value.to(dtype).to(value), value)
        tensor = value.detach().to(device, dtype if cast and fits else value.dtype)
        return tensor.requires_grad_(value.requires_grad and tensor.is_floating_point())
    if type(value) in (list, tuple):
        return type(value)(converted(item, kinds, cast, path) for item in value)
    if isinstance(value, MutableMapping) or is_record(value):
        duplicate = copy.copy(value)
        items = duplicate if isinstance(duplicate, MutableMapping) else vars(duplicate)
        for key, item in list(items.items()):
            items[key] = converted(item, kinds, cast, _longer(path, key))
        return duplicate
    return value
