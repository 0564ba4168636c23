"""A build graph that is written out as a ninja file and run."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FAILURE = "mylib did not compile: the compiler's message is above"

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
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _escape(path: Path) -> str:
    return relative(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def job_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs = os.environ.get("MAX_JOBS") or str(cores)
    if not jobs.isdecimal() or int(jobs) < 1:
        raise SystemExit(f"MAX_JOBS must be a positive whole number, got {jobs!r}")
    return int(jobs)


@dataclass(frozen=True)
class Step:
    output: Path
    inputs: Sequence[Path]
    command: Sequence[str]
    compiles: bool
    else_with: str

    def for_ninja(self) -> str:
        rule = "compile_twice" if self.else_with else "compile" if self.compiles else "run"
        lines = [
            f"build {_escape(self.output)}: {rule} {' '.join(map(_escape, self.inputs))}",
            f"  cmd = {shlex.join(self.command).replace('$', '$$')}",
        ]
        return "\n".join([*lines, f"  flag = {self.else_with}"] if self.else_with else lines)


class Graph:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.steps: dict[Path, Step] = {}  # by output: two libraries may ask for the same object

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
        self.steps[output] = Step(output, inputs, command, compiles, else_with)
        return output

    def run(self, targets: Sequence[Path] = ()) -> None:
        manifest = self.directory / "build.ninja"
        lines = [f"builddir = {relative(self.directory)}", _RULES, *map(Step.for_ninja, self.steps.values()), ""]
        write_if_changed(manifest, "\n".join(lines))
        ninja = shutil.which("ninja", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
        if ninja is None:
            raise SystemExit("building mylib needs ninja: run `pip install ninja`")
        command = [ninja, "-f", relative(manifest), "-j", str(job_count()), *map(relative, targets)]
        if subprocess.run(command, cwd=ROOT).returncode:
            raise SystemExit(FAILURE)
