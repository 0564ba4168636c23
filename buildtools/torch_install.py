"""Finds the torch to compile against, without the seconds that importing it costs."""

from __future__ import annotations

import runpy
import site
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

OLDEST_RELEASE = (2, 9)


@dataclass(frozen=True)
class TorchInstall:
    root: Path
    version: str
    cuda_version: str | None

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def find_torch() -> TorchInstall | None:
    """The torch of the running interpreter's environment, even where pip's build isolation hides it."""
    hidden = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    spec = PathFinder.find_spec("torch", [*sys.path, *hidden])
    if spec is None or spec.origin is None:
        return None
    root = Path(spec.origin).parent
    facts = runpy.run_path(str(root / "version.py"))
    return TorchInstall(root, facts["__version__"], facts["cuda"])


def require_torch() -> TorchInstall:
    torch = find_torch()
    if torch is None:
        raise SystemExit("mylib is compiled against your torch, and found none: run `pip install torch` first")
    if torch.release < OLDEST_RELEASE:
        raise SystemExit(f"mylib needs torch 2.9 or later, and found {torch.version} in {torch.root}")
    return torch
