"""`python -m mylib` prints what a bug report needs. `python -m mylib run` runs a program under `accelerate`.

`python -m mylib build` never gets here: it must work without the library, so `__init__.py` starts it.
"""

from __future__ import annotations

import importlib.metadata
import platform
import sys

import torch

import mylib
from mylib._library import build_info, library_path
from mylib._torch import all_operator_names, has_kernel
from mylib.compat import launcher

_KEYS = (
    "CPU",
    "CUDA",
    "Meta",
    "CompositeExplicitAutograd",
    "Autograd",
    "AutocastCPU",
    "AutocastCUDA",
    "FuncTorchBatched",
)


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cuda_status() -> str:
    built = f"kernels built with CUDA {build_info['cuda']}" if build_info["cuda"] else "built without CUDA kernels"
    devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return f"{built}; GPUs: {', '.join(devices) or 'none'}"


def _keys(name: str) -> str:
    # In a build without CUDA, that key holds only the message that says how to rebuild.
    return " ".join(key for key in _KEYS if has_kernel(f"mylib::{name}", key) and (key != "CUDA" or build_info["cuda"]))


def _operator_rows() -> list[tuple[str, str, str]]:
    names = {name.removeprefix("mylib::") for name in all_operator_names() if name.startswith("mylib::")}
    rows = []
    for name in sorted(filter(str.islower, mylib.ops.__all__)):
        operator = name if name in names else f"_{name}"  # a function may wrap a private operator
        # A family may share one backward, named after the first word.
        candidates = (f"_{name}_backward", f"_{name.split('_')[0]}_backward")
        backward = next((candidate for candidate in candidates if candidate in names), "-")
        rows.append((name, backward, _keys(operator)))
    return rows


def main() -> None:
    facts = {
        "mylib": f"{mylib.__version__} ({library_path})",
        "torch": f"{torch.__version__} (mylib was built for {build_info['torch']})",
        "torchvision": _installed_version("torchvision"),
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Instruction set": mylib.instruction_set(),
        "Threads": torch.get_num_threads(),
        "CUDA": _cuda_status(),
    }
    for label, value in facts.items():
        print(f"{label:17}{value}")
    print()
    rows = [("Operator", "Backward operator", "Dispatch keys"), *_operator_rows()]
    width = max(len(operator) for operator, _, _ in rows), max(len(backward) for _, backward, _ in rows)
    for operator, backward, keys in rows:
        print(f"{operator:{width[0]}}  {backward:{width[1]}}  {keys}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        sys.exit(launcher.main(sys.argv[2:]))
    main()
