"""setuptools' build backend, with the requirements that depend on the machine. An sdist has none of them."""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from buildtools.toolkit import is_cuda_wanted, missing_wheels
from buildtools.torch_install import ANY_SUPPORTED, find_torch

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    torch = find_torch()
    if torch is None:  # the newest, which pip then installs too
        return ["ninja", ANY_SUPPORTED]
    return ["ninja", *(missing_wheels(torch) if is_cuda_wanted() else [])]


get_requires_for_build_editable = get_requires_for_build_wheel
