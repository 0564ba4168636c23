"""`python -m mylib build`: compiles the library for this torch, into the user's cache."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from mylib._places import LIBRARY_NAME, PACKAGE, SOURCES, cache_folder, is_checkout

_ARCHITECTURES = "architectures.txt"  # TORCH_CUDA_ARCH_LIST, as it was for a library in the cache


def is_the_command() -> bool:
    """Whether Python is importing the package only to run `python -m mylib build`."""
    return sys.argv[:2] == ["-m", "build"] and sys.orig_argv[-len(sys.argv)].endswith("mylib")


def _run_in(folder: Path, module: str) -> None:
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if status := subprocess.run([sys.executable, "-m", module], cwd=folder, env=environment).returncode:
        raise SystemExit(status)


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """The system drops the lock with its process, so one that is killed holds up no other."""
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another process that is building mylib", file=sys.stderr, flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _compile_into(folder: Path) -> None:
    """An import sees the whole result or none of it."""
    prefix = f"{folder.name}.unfinished-"
    for left_behind in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(left_behind, ignore_errors=True)
    work = folder.with_name(f"{prefix}{os.getpid()}")  # the compilers of a killed build may still write to theirs
    try:
        _copy_writable(SOURCES, work)
        _copy_writable(PACKAGE / "share", work / "mylib/share")
        _run_in(work, "buildtools.once")
        (work / "mylib" / _ARCHITECTURES).write_text(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
        if folder.exists():
            folder.rename(work / "replaced")
        (work / "mylib").rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _copy_writable(source: Path, target: Path) -> None:
    """The package may be read-only, and `copytree` would copy that too."""
    for file in filter(Path.is_file, source.rglob("*")):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _build_identity(folder: Path) -> int | None:
    library = folder / LIBRARY_NAME
    return library.stat().st_mtime_ns if library.exists() else None


def _has_cuda(folder: Path) -> bool:
    return bool(json.loads((folder / "_build_info.json").read_text())["cuda"])


def _is_as_asked(folder: Path) -> bool:
    """Whether the library in `folder` has the CUDA kernels that the environment asks for, if it asks."""
    has_cuda, architectures = _has_cuda(folder), os.environ.get("TORCH_CUDA_ARCH_LIST")
    if os.environ.get("FORCE_CUDA") == ("0" if has_cuda else "1"):
        return False
    return not (has_cuda and architectures) or architectures == (folder / _ARCHITECTURES).read_text()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m mylib build", description=__doc__)
    parser.add_argument("--force", action="store_true", help="replace a library that the cache has already")
    force = parser.parse_args(arguments).force
    if is_checkout():
        _run_in(PACKAGE.parent, "buildtools")
        return
    folder = cache_folder()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        unwanted = _build_identity(folder) if force else None  # but not one that is finished while this process waits
        with _alone(folder.with_name(f"{folder.name}.lock")):
            if _build_identity(folder) in (None, unwanted) or not _is_as_asked(folder):
                _compile_into(folder)
    except OSError as error:
        raise SystemExit(f"mylib cannot be built in its cache: {error}. XDG_CACHE_HOME chooses another.") from None
    kernels = "with CUDA kernels" if _has_cuda(folder) else "without CUDA kernels (FORCE_CUDA=1 adds them)"
    print(f"mylib is built for torch {torch.__version__}, {kernels}, in {folder}")
