"""What a bug report needs to know of this installation."""

import importlib.metadata
import platform

import torch

import mylib
from mylib._library import build_info, library_path


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cuda_status() -> str:
    built = f"kernels built with CUDA {build_info['cuda']}" if build_info["cuda"] else "built without CUDA kernels"
    devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return f"{built}; GPUs: {', '.join(devices) or 'none'}"


def facts() -> str:
    rows = {
        "mylib": f"{mylib.__version__} ({library_path})",
        "torch": f"{torch.__version__} (mylib was built for {build_info['torch']})",
        "torchvision": _installed_version("torchvision"),
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Instruction set": mylib.instruction_set(),
        "Threads": torch.get_num_threads(),
        "CUDA": _cuda_status(),
    }
    return "\n".join(f"{label:17}{value}" for label, value in rows.items())
