"""Every private or experimental name of torch that the package uses. No other module uses one directly.

A name in `_PLACES` is looked up when it is first imported from here. If this torch lacks it, the import gives a
placeholder that raises when it is used, so only the feature that needs the name is lost.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor, fx, nn

# Each place is "module:attribute".
_PLACES = {
    # Nested containers
    "TreeSpec": "torch.utils._pytree:TreeSpec",
    "register_namedtuple": "torch.utils._pytree:_register_namedtuple",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    # The dispatcher
    "AutoDispatchBelowADInplaceOrView": "torch:_C._AutoDispatchBelowADInplaceOrView",
    "AutoDispatchBelowAutograd": "torch:_C._AutoDispatchBelowAutograd",
    "DispatchKey": "torch:_C.DispatchKey",
    "DispatchKeySet": "torch:_C.DispatchKeySet",
    "ExcludeDispatchKeyGuard": "torch:_C._ExcludeDispatchKeyGuard",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "all_operator_names": "torch:_C._dispatch_get_all_op_names",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "has_kernel": "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "parse_dispatch_key": "torch:_C._dispatch_key_parse",
    # Tensors and transforms
    "are_transforms_active": "torch:_C._are_functorch_transforms_active",
    "assert_async": "torch:_assert_async",
    "has_compatible_shallow_copy_type": "torch:_has_compatible_shallow_copy_type",
    "is_batched_tensor": "torch:_C._functorch.is_batchedtensor",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "is_legacy_batched_tensor": "torch:_C._functorch.is_legacy_batchedtensor",
    "saved_tensor_hooks": "torch:_C._autograd._top_saved_tensors_default_hooks",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    # Tracing on fake tensors
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "get_proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "guard_or_false": "torch.fx.experimental.symbolic_shapes:guard_or_false",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    # torch.jit.trace
    "get_tracing_state": "torch:_C._get_tracing_state",
    "get_value_trace": "torch:_C._get_value_trace",
    "set_tracing_state": "torch:_C._set_tracing_state",
    # torch.compile, whose modules take seconds to import
    "CallMethodItemSource": "torch._dynamo.source:CallMethodItemSource",
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "GetItemSource": "torch._dynamo.source:GetItemSource",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "comptime": "torch._dynamo.comptime:comptime",
    "inductor_compile": "torch._inductor:compile",
    "install_guard": "torch._dynamo.guards:install_guard",
    # The ONNX exporter
    "onnx_decompositions": "torch.onnx._internal.exporter._decomp:create_onnx_friendly_decomposition_table",
    "onnx_impl": "torch.onnx._internal.exporter._torchlib._torchlib_registry:onnx_impl",
}

# The exporter imports this module just before it first lists the operators that it knows.
ONNX_BUILT_IN_FORMS = "torch.onnx._internal.exporter._torchlib.ops"

# One value or a list of them. TorchScript knows these annotations by name alone.
_Item = TypeVar("_Item")
BroadcastingList1: TypeAlias = _Item | Sequence[_Item]
BroadcastingList2: TypeAlias = _Item | Sequence[_Item]

# Attributes of an nn.Module: its hooks, and the copies of its weights that an nn.RNNBase keeps.
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
RNN_WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")


class _Lost:
    """The base of the placeholders. One can be derived from and tested for, but not called."""

    place = ""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"this feature of mylib needs {cls.place}, which torch {torch.__version__} lacks")


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, path = _PLACES[name].partition(":")
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        found = type(name, (_Lost,), {"place": f"{module}.{path}"})  # type: ignore[assignment]
    globals()[name] = found
    return found


def has(*names: str) -> bool:
    """Whether this torch has all of these names of `_PLACES`."""
    values = (getattr(sys.modules[__name__], name) for name in names)
    return not any(isinstance(found, type) and issubclass(found, _Lost) for found in values)


def replace(name: str, value: Any) -> None:
    """Puts `value` in torch in the place of this name of `_PLACES`. Here the name keeps meaning the original."""
    if has(name):
        module, _, attribute = _PLACES[name].partition(":")
        setattr(importlib.import_module(module), attribute, value)


def schema_of(operator: Any) -> Any:
    """The schema of an overload, or None for any other callable."""
    return getattr(operator, "_schema", None)


def remove_registrations(library: torch.library.Library) -> None:
    library._destroy()


def is_exporting() -> bool:
    # Inside torch.compile, older releases say `is_exporting()` whatever the flag behind it says.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def version_of(tensor: Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def is_forward_mode_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def checkpoint_of(pack_hook: Any) -> tuple[Any, bool]:
    """The record of the `torch.utils.checkpoint` that has this hook, or None, and whether it is being recomputed."""
    hook = inspect.unwrap(pack_hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def submodule_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def rename(node: fx.Node, name: str) -> None:
    node._rename(name)


def constant_under_compile(function: _Item) -> _Item:
    """`torch.compiler.assume_constant_result`, without importing Dynamo along with mylib."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def forget_parameters(function: Any) -> None:
    """Dynamo remembers a function's parameters, even after the function has been given other code."""
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


def translator_of(context: Any) -> Any:
    """The part of Dynamo that interprets the frame which called `comptime`."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def can_dynamo_compare(function: Any) -> bool:
    """Older releases cannot trace `is` on the wrapper that `torch.jit.script_if_tracing` makes."""
    return torch.__version__ >= "2.14" or not hasattr(function, "__script_if_tracing_wrapper")
