"""Runs mylib's CUDA kernels, and the code that launches them, on CPU tensors. docs/cuda.md says what that can show."""

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ASCENDING, DESCENDING, SHUFFLED = 0, 1, 2  # a larger number is another shuffle


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    vector_atomics: bool


# By default so small that small inputs already loop over the grid.
DEFAULT_GPU = Gpu(int(os.environ.get("EMULATOR_MULTIPROCESSORS", "2")), vector_atomics=False)
H100 = Gpu(132, vector_atomics=True)

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_one_call_at_a_time = threading.RLock()


def is_loaded() -> bool:
    from mylib import _library

    return _library.build_info["cuda"] == "emulator"


@functools.cache
def _machine() -> ctypes.CDLL:
    from mylib import _library

    return ctypes.CDLL(str(_library.library_path))


def operators_with(key: str) -> set[str]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("mylib::"))
    return {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}


@dataclass
class Log:
    """What the CUDA operators did."""

    calls: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    """One entry for each time that the host would have waited for a GPU."""


class _WatchForWaits(TorchDispatchMode):
    def __init__(self, log: Log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.log.waits.append(str(function))
        return function(*args, **(kwargs or {}))


class _Device:
    def __init__(self, watch_aten: bool):
        self.log, self.watch_aten, self.depth = Log(), watch_aten, 0

    def call(self, operator, /, *args, **kwargs):
        with _one_call_at_a_time, self._operator_scope():
            self.log.calls.append(operator.name())
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    storage = tensor.untyped_storage()
                    start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
                    _machine().emulator_add_allocation(start, size)
            with _WatchForWaits(self.log) if self.watch_aten else contextlib.nullcontext():
                return operator.redispatch(_CUDA, *args, **kwargs)

    @contextlib.contextmanager
    def _operator_scope(self):
        self.depth += 1
        if self.depth == 1:  # an operator may call another
            _machine().emulator_begin_operator()
        try:
            yield
        finally:
            self.depth -= 1
            if self.depth == 0:
                self.log.waits += ["read_back"] * _machine().emulator_end_operator()


@contextlib.contextmanager
def cuda_kernels(
    order: int = SHUFFLED, *, deterministic: bool = False, watch_aten: bool = False, gpu: Gpu = DEFAULT_GPU
):
    """Inside, mylib's operators send CPU tensors to their CUDA kernels. Gives a `Log`.

    `order` is that of blocks and threads. `watch_aten` also logs the waits of the ATen operators that they call.
    """
    device, overrides = _Device(watch_aten), torch.library.Library("mylib", "IMPL")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    _machine().emulator_set_order(order)
    _machine().emulator_set_multiprocessors(gpu.multiprocessors)
    _machine().emulator_set_vector_atomics(gpu.vector_atomics)
    try:
        torch._C._set_deterministic_algorithms(deterministic or was_deterministic)  # the public call imports Inductor
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in operators_with("CUDA"):
                operator = getattr(torch.ops.mylib, name.removeprefix("mylib::")).default
                overrides.impl(operator, functools.partial(device.call, operator), "CPU", allow_override=True)
        yield device.log
    finally:
        overrides._destroy()
        torch._C._set_deterministic_algorithms(was_deterministic)
