"""Fast vision operators for PyTorch."""

import importlib
import sys
from types import ModuleType

from mylib import _build

if _build.is_the_command():  # it must run where the imports below fail
    _build.main(sys.argv[2:])
    sys.exit()

from mylib import _cuda, compat, onnx, ops
from mylib._library import cmake_prefix_path, has_cuda_kernels, instruction_set
from mylib.compat import accelerate

_refusals = _cuda.refuse_cuda_tensors()  # once the operators that have a definition are known

__version__ = "0.3.0"

__all__ = ["accelerate", "cmake_prefix_path", "compat", "has_cuda_kernels", "instruction_set", "onnx", "ops"]


def __getattr__(name: str) -> ModuleType:
    if name == "layers":  # it loads torch's tracers, which those who only call operators need not wait for
        return importlib.import_module("mylib.layers")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
