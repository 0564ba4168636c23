"""Finds the torch to compile against, without the seconds that importing it costs."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

OLDEST_RELEASE = (2, 9)
ANY_SUPPORTED = "torch>={}.{}".format(*OLDEST_RELEASE)


@dataclass(frozen=True)
class TorchInstall:
    root: Path
    version: str
    cuda_version: str | None

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)

    @property
    def public_version(self) -> str:
        """Without the name of the build, such as "+cpu"."""
        return self.version.partition("+")[0]

    @property
    def cuda_major(self) -> int | None:
        return int(self.cuda_version.partition(".")[0]) if self.cuda_version else None


def outside_isolation() -> dict[str, str]:
    """Variables under which this interpreter sees its environment's packages, which pip hides from a build."""
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}


def _origin_outside_isolation() -> str:
    code = "import importlib.util as util; print(util.find_spec('torch').origin or '')"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=outside_isolation(), capture_output=True, text=True).stdout.strip()


def torch_in(root: Path) -> TorchInstall:
    facts = runpy.run_path(str(root / "version.py"))
    return TorchInstall(root, facts["__version__"], facts["cuda"])


def find_torch() -> TorchInstall | None:
    """The torch of the running interpreter's environment, even where pip's build isolation hides it."""
    spec = find_spec("torch")
    origin = spec.origin if spec else _origin_outside_isolation()
    return torch_in(Path(origin).parent) if origin else None


def require_torch() -> TorchInstall:
    torch = find_torch()
    if torch is None:
        raise SystemExit("mylib is compiled against your torch, and found none: run `pip install torch` first")
    if torch.release < OLDEST_RELEASE:
        raise SystemExit(f"mylib needs torch 2.9 or later, and found {torch.version} in {torch.root}")
    return torch
