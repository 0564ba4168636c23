"""Where the library for this torch may be: in the package, or in the user's cache."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent
SOURCES = PACKAGE / "_sources"  # only an installed package has them here
LIBRARY_NAME = "libmylib.dylib" if sys.platform == "darwin" else "libmylib.so"

# The builds of one release, such as "+cpu" and "+cu130", share their C++ interface.
TORCH_RELEASE = str(torch.__version__).partition("+")[0]
TORCH_CUDA_MAJOR = (torch.version.cuda or "").partition(".")[0]


def is_checkout() -> bool:
    return not SOURCES.is_dir()


def cache_folder() -> Path:
    """Of these sources, compiled for this torch."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = (SOURCES / "digest.txt").read_text()
    return Path(caches, "mylib", f"{digest}-torch-{torch.__version__}-{platform.machine()}").absolute()


def prebuilt_releases() -> list[str]:
    return sorted({folder.name.split("-")[1] for folder in PACKAGE.glob("lib/torch-*")})


def library_folder() -> Path:
    """What the user built comes first: it may have CUDA kernels that the wheel lacks."""
    if is_checkout():
        return PACKAGE
    prebuilt = [PACKAGE / f"lib/torch-{TORCH_RELEASE}{suffix}" for suffix in (f"-cu{TORCH_CUDA_MAJOR}", "")]
    return next((folder for folder in [cache_folder(), *prebuilt] if os.path.isfile(folder / LIBRARY_NAME)), PACKAGE)
