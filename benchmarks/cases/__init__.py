"""The workloads. Each file here lists its own in `BENCHMARKS`; see `benchmarks.case` for the fields.

A file imports an optional library inside the function that needs it, so that the other cases run without it.
"""

import functools
import importlib
import pkgutil

from benchmarks.case import Benchmark


@functools.cache
def all_benchmarks() -> dict[str, Benchmark]:
    files = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {case.name: case for file in files for case in importlib.import_module(f"{__name__}.{file}").BENCHMARKS}
