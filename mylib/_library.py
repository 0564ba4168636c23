"""Loads the native library, which registers the operators in `torch.ops.mylib`."""

from __future__ import annotations

import json
import mmap
import os
import re
from pathlib import Path

import torch

from mylib import _places

_folder = _places.library_folder()
library_path = Path(os.environ.get("MYLIB_LIBRARY") or _folder / _places.LIBRARY_NAME)
# A library in the cache has a config of its own. The package's chooses among those of the wheel.
cmake_prefix_path = str((_folder if (_folder / "share").is_dir() else _places.PACKAGE) / "share" / "cmake")


def rebuild_command() -> str:
    if _places.is_checkout():
        return f"`python -m buildtools` in {_places.PACKAGE.parent}"
    return "`python -m mylib build --force`" if _folder == _places.cache_folder() else "`python -m mylib build`"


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


def _suits_this_torch(built_for: str, cuda: str | None) -> bool:
    cuda_major = re.match(r"\d+", cuda or "")
    same_cuda = not cuda_major or cuda_major[0] == _places.TORCH_CUDA_MAJOR
    return same_cuda and built_for.partition("+")[0] == _places.TORCH_RELEASE


def _load() -> dict[str, str | None]:
    record = library_path.with_name("_build_info.json")
    if not (library_path.is_file() and record.is_file()):
        cause = f"mylib is not built: there is no finished {library_path}"
        if (releases := _places.prebuilt_releases()) and library_path.parent == _places.PACKAGE:
            cause = f"mylib came built for torch {', '.join(releases)}, but this is torch {torch.__version__}"
        raise ImportError(f"{cause}. Run {rebuild_command()}.")
    info = json.loads(record.read_text()) | {"torch": _torch_built_for()}
    if not _suits_this_torch(info["torch"], info["cuda"]):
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


def has_cuda_kernels() -> bool:
    """Whether the library was built with CUDA. It does not say whether there is a GPU."""
    return bool(build_info["cuda"])


def instruction_set() -> str:
    """The vector instructions that the CPU kernels use: "AVX512", "AVX2", "NEON" or "baseline"."""
    return torch.ops.mylib._instruction_set()
