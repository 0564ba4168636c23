"""Asks the C++ compiler what it is and what it can do."""

from __future__ import annotations

import functools
import shlex
import subprocess


def _preprocess(compiler: str, source: str, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [*shlex.split(compiler), *flags, "-E", "-x", "c++", "-"]
    try:
        return subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError:
        raise SystemExit(
            f"building mylib needs a C++ compiler, and cannot run {compiler!r}: install g++ or clang, or set CXX"
        ) from None


@functools.cache
def is_clang(compiler: str) -> bool:
    return "is_clang" in _preprocess(compiler, "#ifdef __clang__\nis_clang\n#endif\n").stdout


@functools.cache
def openmp_flags(compiler: str) -> tuple[str, ...]:
    """Without OpenMP's threads, cpu/base/parallel.cpp borrows torch's. clang's would be a second pool beside those."""
    if not is_clang(compiler) and _preprocess(compiler, "#include <omp.h>\n", "-fopenmp").returncode == 0:
        return ("-fopenmp",)
    return ("-fopenmp-simd",) if _preprocess(compiler, "", "-fopenmp-simd").returncode == 0 else ()
