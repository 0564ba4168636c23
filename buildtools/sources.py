"""Puts into an installed package what `python -m mylib build` compiles."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path

from buildtools.graph import ROOT


def copy_sources(package: Path) -> None:
    """With a digest of them, under which the cache keeps what they compile to."""
    sources, digest = package / "_sources", hashlib.sha256()
    shutil.rmtree(sources, ignore_errors=True)
    for folder in ("csrc", "buildtools"):
        shutil.copytree(ROOT / folder, sources / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in sorted(filter(Path.is_file, sources.rglob("*"))):
        digest.update(f"{path.relative_to(sources)}\0".encode() + path.read_bytes())
    (sources / "digest.txt").write_text(digest.hexdigest()[:16])
