"""The jobs that list the operators and test them."""

import json
import re
from pathlib import Path

import emulator
import pytest
import torch
from records import all_records

from benchmarks.__main__ import describe_machine
from gpu_run.timings import cases_by_operator

# Values first, since a job may run out of time. Tracing tells little about a kernel, and compiles for long.
SUITES = [
    "test/contract/test_values.py",
    "test/gpu/test_cuda_device.py",
    "test/contract/test_repeatability.py",
    "test/contract/test_derivatives.py",
    "test/contract/test_interface.py",
]


def write_inventory(path: str, only: list[str], on_emulator: bool) -> None:
    if unknown := set(only) - set(all_records()):
        raise SystemExit(f"no such operator: {', '.join(unknown)}; there are {', '.join(all_records())}")
    if not on_emulator:
        torch.ones(1, device="cuda").item()
    operators = only or list(all_records())
    own_tests = [Path("test/gpu/test_cuda_device.py"), *sorted(Path("test/ops").rglob("test_*.py"))]
    has_kernel = emulator.operators_with("CUDA")
    inventory = {
        "machine": "The host emulator: no time says anything of a GPU" if on_emulator else describe_machine("cuda"),
        "operators": operators,
        "with_kernels": [name for name in operators if f"mylib::{name}" in has_kernel],
        "test_files": [
            str(file)
            for file in own_tests
            if re.search(r"\bdevice\b", file.read_text()) and (not only or file.stem.removeprefix("test_") in only)
        ],
        "benchmarks": cases_by_operator(operators, every_case=not only, samples_only=on_emulator),
    }
    Path(path).write_text(json.dumps(inventory))


class Selection:
    """A pytest plugin that keeps the tests of one record or, for None, those that belong to none."""

    def __init__(self, operator: str | None):
        self.operator = operator

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self._operator_of(item) == self.operator]

    @staticmethod
    def _operator_of(item) -> str | None:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.name == "test_cuda_device.py":
            return parameters.get("name")
        return parameters["record"].name if item.path.parent.name == "contract" and "record" in parameters else None


def _pytest(paths: list[str], operator: str | None, on_emulator: bool) -> int:
    device = ["-p", "emulator.plugin", "-m", "not inductor"] if on_emulator else ["-m", "cuda and not inductor"]
    options = ["-q", "--tb=short", "--maxfail=10", "-p", "no:cacheprovider", "-W", "ignore", *device]
    return pytest.main([*options, *paths], plugins=[Selection(operator)])


def test_operator(name: str, on_emulator: bool) -> int:
    status = _pytest(SUITES, name, on_emulator)
    return pytest.ExitCode.TESTS_FAILED if status == pytest.ExitCode.NO_TESTS_COLLECTED else status


def test_file(path: str, on_emulator: bool) -> int:
    return _pytest([path], None, on_emulator)
