"""Puts mylib's kernels in the place of torchvision's. That reaches TorchScript, compiled code and C++ too."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mylib._torch import (
    AutoDispatchBelowAutograd,
    DispatchKey,
    DispatchKeySet,
    has_kernel,
    remove_registrations,
    schema_of,
)
from mylib.compat._log import Log
from mylib.compat._pair import Pair
from mylib.compat._routing import ROUTER, Junction, current_checkpoint
from mylib.compat.checking._comparison import HALVES
from mylib.compat.clients import Arguments, Change, Sample, Unreachable, patches, tensors_in
from mylib.compat.clients.torchvision._kernels import KERNELS
from mylib.compat.patching._ledger import hold_for_the_life_of
from mylib.compat.patching._redirect import Lacking, Undo

# torchvision crashes on coordinates that are not finite, and takes gigabytes for huge boxes.
_MAX_SAFE_COORDINATE, _MAX_SAFE_OFFSET = 4096, 4e8


def _names_of(kernel: str) -> tuple[str, str]:
    """A backward kernel is chosen and skipped with its forward one."""
    forward = kernel.removeprefix("_").removesuffix("_backward")
    return f"torchvision::{forward}", f"torchvision.ops.{forward}"


def _label(name: str, device: str) -> str:
    return f"torchvision::{name} on {device}"


@patches("torchvision.ops", [alias for name in KERNELS for alias in _names_of(name)])
def _kernels(module: ModuleType, log: Log) -> Iterator[Change]:
    for device in log.devices:
        for name in KERNELS:
            label = _label(name, device)
            yield Change(label, label, functools.partial(_override, name, device), _names_of(name))
    log.unreached["the Python part of batched_nms and other functions, in scripted or traced code"] = (
        "it stays torchvision's, and the kernels that it calls are switched"
    )


def _override(name: str, device: str) -> Undo:
    kernel, key, label = KERNELS[name], device.upper(), _label(name, device)
    if not hasattr(torch.ops.torchvision, name) or not has_kernel(f"torchvision::{name}", key):
        raise Lacking("this torchvision lacks it")
    operator = getattr(torch.ops.torchvision, name).default
    names = [argument.name for argument in schema_of(operator).arguments]
    if names != list(inspect.signature(kernel).parameters):
        raise Unreachable(f"this torchvision has another schema, {schema_of(operator)}")
    original, keys = torch.library.get_kernel(operator, key), DispatchKeySet(getattr(DispatchKey, key))
    junction, is_backward = _junction(name, device, kernel, tuple(names)), name.endswith("_backward")
    junction.pair.original = lambda arguments: original.call_boxed(keys, *arguments.values())
    junction.start()

    def run(*args: Any) -> Any:
        arguments = dict(zip(names, args, strict=True))
        # torchvision's backward kernels refuse most 16-bit tensors, so mylib's stay for a graph that holds some.
        if is_backward:
            is_owed = not ROUTER.logs_of(label) and _has_halves(args)
            return junction.pair.ours(arguments) if is_owed else junction(arguments)
        if _has_halves(args) and any(tensor.requires_grad for tensor in tensors_in(args)):
            saved = current_checkpoint()[0] or arguments.get("rois", arguments.get("offset"))
            if saved is not None:
                hold_for_the_life_of(saved, _label(f"_{name}_backward", device))
        return junction(arguments)

    library = torch.library.Library("torchvision", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        library.impl(name, run, key, allow_override=True)
    return functools.partial(remove_registrations, library)


@functools.cache
def _junction(name: str, device: str, kernel: Callable[..., Any], names: tuple[str, ...]) -> Junction:
    """It outlives `undo`, with the outcomes of its probes. Its original is set each time that it is installed."""

    def ours(arguments: Arguments) -> Any:
        # Autograd has had its turn. Not every torchvision operator has a rule that says so.
        with AutoDispatchBelowAutograd():
            return kernel(**arguments)

    label, probes = _label(name, device), None if name.endswith("_backward") else functools.partial(_probes, names)
    return Junction(Pair(label, f"torchvision::{name}", ours, ours, probes, is_safe=_is_safe, is_kernel=True), label)


def _has_halves(args: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Tensor) and value.dtype in HALVES for value in args)


def _probes(names: tuple[str, ...], sample: Sample) -> Iterator[Arguments]:
    boxes, turned = sample.boxes(8), torch.cat([4 + 6 * sample.rand(6, 4), 90 * sample.randn(6, 1)], 1)
    known = {"dets": boxes, "scores": sample.rand(8), "iou_threshold": 0.3, "boxes1": turned[:2], "boxes2": turned[2:]}
    known |= {"input": sample.randn(1, 6, 12, 13), "rois": torch.cat([0 * boxes[:, :1], boxes], 1)}
    known |= {"spatial_scale": 0.5, "pooled_height": 2, "pooled_width": 3, "sampling_ratio": 2, "aligned": True}
    known |= {"weight": sample.randn(2, 6, 2, 2), "offset": sample.randn(1, 8, 7, 4), "mask": sample.rand(1, 4, 7, 4)}
    known |= {"bias": sample.randn(2), "stride_h": 2, "stride_w": 3, "pad_h": 1, "pad_w": 0, "dilation_h": 1}
    known |= {"dilation_w": 2, "groups": 1, "offset_groups": 1, "use_mask": True}
    yield {name: known[name] for name in names}


def are_moderate(coordinates: Tensor, scale: float) -> bool:
    return bool((coordinates.detach().double().abs() * abs(scale) <= _MAX_SAFE_COORDINATE).all())


def _is_safe(arguments: Arguments) -> bool:
    if "rois" in arguments:
        return are_moderate(arguments["rois"][:, 1:], arguments["spatial_scale"])
    return "offset" not in arguments or bool((arguments["offset"].abs() <= _MAX_SAFE_OFFSET).all())
