"""Runs a library's own code, but delays each bilinear resize until it is known how the result is used.

Dozens of image processors resize maps and then crop, resize again, threshold or take an argmax, each in its own words.
Here `interpolate` returns a placeholder without data. A crop or another resize is only noted in the placeholder. A
threshold or an argmax then calls `resize_masks` or `resize_argmax`, which store no full-size floats. Any other use
computes the values, so the result never depends on guessing.
"""

import contextvars
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from mylib import ops
from mylib.compat.clients import is_switched, map_tensors, tensors_in

_passing_on = contextvars.ContextVar("passing_on", default=False)


def with_deferred_resizes(run: Callable[[], Any]) -> Any:
    with _Deferring():
        result = run()
    return result if _passing_on.get() else _computed(result)


def with_placeholders_passed_on(run: Callable[[], Any]) -> Any:
    """For a caller that hands one method's resized maps to the next. They are computed only if they outlive it."""
    token = _passing_on.set(True)
    try:
        return _computed(run())
    finally:
        _passing_on.reset(token)


def route_to(maps: Tensor) -> "Route":
    """The one that a placeholder waits on, or else one that changes nothing."""
    if isinstance(maps, _Placeholder) and maps.values is None:
        return maps.route
    return Route(_computed(maps), list(maps.shape[-2:]))


@dataclasses.dataclass(frozen=True)
class Route:
    maps: Tensor
    """[..., h, w]"""
    size: Sequence[int]
    via: Sequence[int] | None = None
    crop: Sequence[int] | None = None
    resized_twice: bool = False
    channels_last: bool = False
    """`interpolate` would have stored its result so."""

    def masks(self, threshold: float | None) -> Tensor:
        stack = self.maps.reshape(-1, *self.maps.shape[-2:])
        masks = ops.resize_masks(stack, self.size, threshold, self.via, self.crop).view(self.shape)
        return masks.movedim(-3, -1).contiguous().movedim(-1, -3) if self.channels_last and masks.dim() > 2 else masks

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.maps.shape[:-2], *self.size


class _Placeholder(Tensor):
    route: Route
    blank: Tensor
    """A plain tensor with the same shape, dtype and device."""
    values: Any = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], _Placeholder) and first.values is None:
            if function in _QUERIES:
                return function(first.blank, *args[1:], **kwargs)
            if function in _STEPS and (result := _STEPS[function](first.route, *args[1:], **kwargs)) is not None:
                return _placeholder(result) if isinstance(result, Route) else result
        return function(*_computed(args), **_computed(kwargs))


def _placeholder(route: Route) -> _Placeholder:
    blank = route.maps.new_empty(()).expand(route.shape)
    placeholder = blank.as_subclass(_Placeholder)
    placeholder.route, placeholder.blank = route, blank
    return placeholder


def _computed(value: Any) -> Any:
    def compute(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, _Placeholder):
            return tensor
        if tensor.values is None:
            tensor.values = tensor.route.masks(None)
        return tensor.values

    return map_tensors(compute, value) if any(isinstance(t, _Placeholder) for t in tensors_in(value)) else value


class _Deferring(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is interpolate and type(maps := args[0]) is Tensor:
            covered = maps.dtype in (torch.float32, torch.float64) and is_switched(maps.device)
            if covered and maps.numel() and (size := _bilinear_size(maps.shape, *args[1:], **kwargs)):
                channels_last = 0 < maps.stride(1) < maps.stride(3) <= maps.stride(2) and maps.shape[1] > 1
                return _placeholder(Route(maps, size, channels_last=channels_last))
        return function(*args, **kwargs)


def _bilinear_size(
    shape: Sequence[int], size: Any = None, mode: str = "nearest", antialias: bool = False, **options: Any
) -> list[int] | None:
    """The size that a call of `interpolate` asks for, if it is one that a route can do."""
    if len(shape) != 4 or mode != "bilinear" or any(options.values()) or not isinstance(size, (list, tuple)):
        return None
    height, width = map(operator.index, size)
    smallest = shape[2:] if antialias else (1, 1)  # antialiasing changes nothing in an enlargement
    return [height, width] if height >= smallest[0] and width >= smallest[1] else None


# Each step returns a longer route, a result, or None for a call that needs the values.


def _resize_again(route: Route, **options: Any) -> Route | None:
    size = None if route.resized_twice else _bilinear_size(route.shape, **options)
    return dataclasses.replace(route, size=size, via=route.via or route.size, resized_twice=True) if size else None


def _index(route: Route, index: Any) -> Route | None:
    parts = index if isinstance(index, tuple) else (index,)
    if all(type(part) is int for part in parts) and len(parts) <= route.maps.dim() - 2:
        return dataclasses.replace(route, maps=route.maps[index])
    if route.via is None and len(parts) == 3 and parts[0] is ... and all(isinstance(p, slice) for p in parts[1:]):
        rows, columns = (range(side)[part] for side, part in zip(route.size, parts[1:], strict=True))
        if rows and columns and rows.step == columns.step == 1:
            size = [len(rows), len(columns)]
            return dataclasses.replace(route, size=size, via=route.size, crop=[rows.start, columns.start, *size])
    return None


def _squeeze(route: Route, dim: Any = None) -> Route | None:
    leading = type(dim) is int and 0 <= dim < route.maps.dim() - 2
    return dataclasses.replace(route, maps=route.maps.squeeze(dim)) if leading else None


def _reshape(route: Route, *shape: Any) -> Route | None:
    return route if shape in (route.shape, (route.shape,)) else None


def _threshold(route: Route, other: Any) -> Tensor | None:
    return route.masks(float(other)) if isinstance(other, (int, float)) else None


def _sigmoid(route: Route) -> Tensor:
    return route.masks(None).sigmoid_()


def _argmax(route: Route, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    over_classes = route.maps.dim() > 2 and dim in (route.maps.dim() - 3, -3) and not keepdim
    return ops.resize_argmax(route.maps, route.size, route.via, route.crop) if over_classes else None


_STEPS: dict[Any, Callable[..., Any]] = {
    interpolate: _resize_again,
    Tensor.__getitem__: _index,
    Tensor.squeeze: _squeeze,
    Tensor.reshape: _reshape,
    Tensor.gt: _threshold,
    Tensor.__gt__: _threshold,
    Tensor.sigmoid: _sigmoid,
    Tensor.argmax: _argmax,
    torch.argmax: _argmax,
}
_QUERIES = {Tensor.size, Tensor.dim, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_quantized")
}
