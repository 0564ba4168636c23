"""A build graph that is written out as a ninja file and run."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_RULES = """\
rule run
  command = $cmd
  description = $out
rule compile
  command = $cmd -MMD -MF $out.d
  description = $out
  depfile = $out.d
  deps = gcc
rule compile_twice
  command = $cmd -MMD -MF $out.d || { echo "Trying again with $flag"; $cmd $flag -MMD -MF $out.d; }
  description = $out
  depfile = $out.d
  deps = gcc
"""


def relative(path: Path) -> str:
    """Paths in commands are relative to the checkout, so that objects do not depend on where it is."""
    return os.path.relpath(path, ROOT)


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _escape(path: Path) -> str:
    return relative(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class Graph:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._steps: dict[Path, str] = {}  # by output: two libraries may ask for the same object

    def add(
        self,
        output: Path,
        inputs: Sequence[Path],
        command: Sequence[str],
        *,
        compiles: bool = False,
        else_with: str = "",
    ) -> Path:
        """Adds a step. One that `compiles` is also rerun when a header that it read changes.

        If the compiler fails, it is run once more with the flag `else_with`, if there is one.
        """
        rule = "compile_twice" if else_with else "compile" if compiles else "run"
        self._steps[output] = (
            f"build {_escape(output)}: {rule} {' '.join(map(_escape, inputs))}\n"
            f"  cmd = {shlex.join(command).replace('$', '$$')}" + (f"\n  flag = {else_with}" if else_with else "")
        )
        return output

    def run(self, targets: Sequence[Path] = ()) -> None:
        manifest = self.directory / "build.ninja"
        lines = [f"builddir = {relative(self.directory)}", _RULES, *self._steps.values(), ""]
        write_if_changed(manifest, "\n".join(lines))
        ninja = shutil.which("ninja", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
        if ninja is None:
            raise SystemExit("building mylib needs ninja: run `pip install ninja`")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jobs = os.environ.get("MAX_JOBS", str(cores))
        if subprocess.run([ninja, "-f", relative(manifest), "-j", jobs, *map(relative, targets)], cwd=ROOT).returncode:
            raise SystemExit("mylib did not compile: the compiler's message is above")
