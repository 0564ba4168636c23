"""Puts mylib's kernels in the place of torchvision's. That reaches TorchScript, compiled code and C++ too."""

import functools
import inspect
import warnings
from collections.abc import Iterator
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
from mylib.compat._routing import Route
from mylib.compat.clients import Arguments, Change, Sample, Unreachable, patches
from mylib.compat.clients.torchvision._kernels import KERNELS
from mylib.compat.patching._redirect import Undo

# torchvision crashes on coordinates that are not finite, and takes gigabytes for huge boxes.
_MAX_SAFE_COORDINATE, _MAX_SAFE_OFFSET = 4096, 4e8


@patches("torchvision.ops")
def _kernels(module: ModuleType, log: Log) -> Iterator[Change]:
    for device in log.devices:
        for name in KERNELS:
            label = f"torchvision::{name} on {device}"
            yield Change(label, label, functools.partial(_override, label, name, device.upper()))
    log.unreached["the Python part of batched_nms and other functions, in scripted or traced code"] = (
        "it stays torchvision's, and the kernels that it calls are switched"
    )


def _override(label: str, name: str, key: str) -> Undo:
    kernel, qualified = KERNELS[name], f"torchvision::{name}"
    if not hasattr(torch.ops.torchvision, name) or not has_kernel(qualified, key):
        raise Unreachable("this torchvision lacks it")
    operator = getattr(torch.ops.torchvision, name).default
    names = [argument.name for argument in schema_of(operator).arguments]
    if names != list(inspect.signature(kernel).parameters):
        raise Unreachable(f"this torchvision has another schema, {schema_of(operator)}")
    original, keys = torch.library.get_kernel(operator, key), DispatchKeySet(getattr(DispatchKey, key))

    def ours(arguments: Arguments) -> Any:
        # Autograd has had its turn. Not every torchvision operator has a rule that says so.
        with AutoDispatchBelowAutograd():
            return kernel(**arguments)

    def theirs(arguments: Arguments) -> Any:
        return original.call_boxed(keys, *arguments.values())

    probes = None if name.endswith("_backward") else functools.partial(_probes, names, key.lower())
    route = Route(
        Pair(label, qualified, ours, theirs, probes, lambda: (kernel, operator), is_safe=_is_safe, is_kernel=True)
    )
    library = torch.library.Library("torchvision", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        library.impl(name, lambda *args: route(dict(zip(names, args, strict=True))), key, allow_override=True)
    return functools.partial(remove_registrations, library)


def _probes(names: list[str], device: str) -> Iterator[Arguments]:
    sample = Sample()
    boxes, turned = sample.boxes(8), torch.cat([4 + 6 * sample.rand(6, 4), 90 * sample.randn(6, 1)], 1)
    known = {"dets": boxes, "scores": sample.rand(8), "iou_threshold": 0.3, "boxes1": turned[:2], "boxes2": turned[2:]}
    known |= {"input": sample.randn(1, 6, 12, 13), "rois": torch.cat([0 * boxes[:, :1], boxes], 1)}
    known |= {"spatial_scale": 0.5, "pooled_height": 2, "pooled_width": 3, "sampling_ratio": 2, "aligned": True}
    known |= {"weight": sample.randn(2, 6, 2, 2), "offset": sample.randn(1, 8, 7, 4), "mask": sample.rand(1, 4, 7, 4)}
    known |= {"bias": sample.randn(2), "stride_h": 2, "stride_w": 3, "pad_h": 1, "pad_w": 0, "dilation_h": 1}
    known |= {"dilation_w": 2, "groups": 1, "offset_groups": 1, "use_mask": True}
    yield {name: value.to(device) if isinstance(value := known[name], Tensor) else value for name in names}


def are_moderate(coordinates: Tensor, scale: float) -> bool:
    return bool((coordinates.detach().double().abs() * abs(scale) <= _MAX_SAFE_COORDINATE).all())


def _is_safe(arguments: Arguments) -> bool:
    if "rois" in arguments:
        return are_moderate(arguments["rois"][:, 1:], arguments["spatial_scale"])
    return "offset" not in arguments or bool((arguments["offset"].abs() <= _MAX_SAFE_OFFSET).all())
