"""Gets what only the build needs from the package index, into build/ and not into the environment."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

from buildtools.torch_install import outside_isolation


class UnavailableError(Exception):
    """Why something cannot be had or built here."""


def install_into(folder: Path, *arguments: str) -> Path:
    """Runs `pip install`, unless `folder` is there already. A download that breaks off leaves no such folder."""
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        print(f"pip install {' '.join(arguments)}", file=sys.stderr, flush=True)
        if subprocess.run([*command, "--target", unfinished, *arguments], env=outside_isolation()).returncode:
            raise UnavailableError(f"`pip install {' '.join(arguments)}` failed")
        unfinished.rename(folder)
    return folder


def newest_release(package: str) -> str:
    """The one that pip would put into an empty environment, without the name of its build."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--no-deps"]
    result = subprocess.run([*command, "--report", "-", package], env=outside_isolation(), stdout=subprocess.PIPE)
    if result.returncode:
        raise UnavailableError(f"pip finds no release of {package}")
    return json.loads(result.stdout)["install"][0]["metadata"]["version"].partition("+")[0]
