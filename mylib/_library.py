"""Loads the native library, which registers the operators in `torch.ops.mylib`."""

from __future__ import annotations

import json
import mmap
import os
import re
import sys
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parent
_DEFAULT = _PACKAGE / ("libmylib.dylib" if sys.platform == "darwin" else "libmylib.so")

library_path = Path(os.environ.get("MYLIB_LIBRARY", _DEFAULT))
cmake_prefix_path = str(_PACKAGE / "share" / "cmake")


def rebuild_command() -> str:
    if (_PACKAGE.parent / "buildtools").is_dir():
        return f"`python -m buildtools` in {_PACKAGE.parent}"
    return (
        "`pip install --force-reinstall --no-deps --no-cache-dir <mylib's source folder, sdist or git URL>` "
        "(uv also needs --no-build-isolation)"
    )


def _torch_built_for() -> str:
    """Read from the file, since loading a library that was built for another torch may crash."""
    if library_path.stat().st_size:
        with library_path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if stamp := re.search(rb"mylib was built for torch ([!-~]+)\0", content):
                return stamp[1].decode()
    raise ImportError(
        f"mylib could not load its library: {library_path} does not say which torch it was built for. "
        f"Run {rebuild_command()}."
    )


def _load() -> dict[str, str | None]:
    record = library_path.with_name("_build_info.json")
    if not (library_path.is_file() and record.is_file()):
        raise ImportError(f"mylib is not built: there is no finished {library_path}. Run {rebuild_command()}.")
    info = json.loads(record.read_text()) | {"torch": _torch_built_for()}
    # The CPU and CUDA builds of one torch release share their C++ interface, as far as a CPU-only mylib uses it.
    built, running = (v if info["cuda"] else v.partition("+")[0] for v in (info["torch"], str(torch.__version__)))
    if built != running:
        raise ImportError(
            f"mylib was built for torch {info['torch']}, but this is torch {torch.__version__}. "
            f"Run {rebuild_command()}."
        )
    try:
        torch.ops.load_library(str(library_path))
    except OSError as error:
        raise ImportError(f"mylib could not load its library: {error.__cause__}. Run {rebuild_command()}.") from error
    return info


build_info = _load()


def instruction_set() -> str:
    """The vector instructions that the CPU kernels use: "AVX512", "AVX2", "NEON" or "baseline"."""
    return torch.ops.mylib._instruction_set()
