"""The same results on every instruction set and any number of threads."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from records import assert_identical, map_tensors
from support import PROJECT_ROOT
from support.layouts import channels_last

import mylib
from contract import dtypes_of, for_records, for_records_and_dtypes, selected_records

X86_PATHS = ["baseline", "AVX2", "AVX512"]


@for_records_and_dtypes()
def test_same_bits_on_any_number_of_threads(record, dtype):
    for seed in range(4 if dtype == torch.float32 else 1):
        arguments = map_tensors(
            channels_last if seed == 1 else torch.clone, record.arguments(seed, dtype, size="large")
        )
        torch.set_num_threads(1)
        expected = record.with_gradients(record.function, arguments)
        for threads in (2, 3, 8):
            torch.set_num_threads(threads)
            actual = record.with_gradients(record.function, arguments)
            assert_identical(actual, expected, f"seed {seed}, {threads} threads")


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@for_records()
def test_same_bits_twice_with_deterministic_algorithms(record, device, deterministic_algorithms):
    """In this mode torch also fills new tensors with NaN, which shows any element that a kernel leaves unwritten."""
    for seed, size in [(0, "large"), *((seed, "small") for seed in range(6))]:
        arguments = record.arguments(seed, device=device, size=size)
        first = record.with_gradients(record.function, arguments)
        assert_identical(record.with_gradients(record.function, arguments), first, f"{size} seed {seed}")
        if size == "small":
            record.assert_matches(first, record.expected(arguments), arguments, f"seed {seed}")


def path_samples(record):
    small = [record.arguments(seed, dtype) for dtype in dtypes_of(record) for seed in range(6)]
    return [*small, *(map_tensors(channels_last, sample) for sample in small[::2]), record.arguments(size="large")]


@pytest.fixture(scope="module")
def results_on_path(request, tmp_path_factory):
    """torch picks its instruction set once, so each gets one process, which all the records share."""
    folder = tmp_path_factory.mktemp("paths")
    records = selected_records(request.session, "results_on_path")
    torch.save({record.name: path_samples(record) for record in records}, folder / "samples.pt")

    @functools.cache
    def run(path):
        search = os.pathsep.join(map(str, [PROJECT_ROOT / "test", *sys.path]))
        environment = os.environ | {
            "ATEN_CPU_CAPABILITY": path.lower().replace("baseline", "default"),
            "PYTHONPATH": search,
        }
        command = [sys.executable, "-m", "contract.run_samples", path, folder / "samples.pt", folder / f"{path}.pt"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def results(path, record):
        assert run(path).returncode == 0, run(path).stderr
        return torch.load(folder / f"{path}.pt", mmap=True)[record.name]

    return results


@pytest.mark.subprocess
@for_records()
@pytest.mark.parametrize("path", X86_PATHS[:-1])
def test_same_results_on_narrower_instruction_sets(record, path, results_on_path):
    """The other tests run on the widest path that this CPU has."""
    widest = mylib.instruction_set()
    if widest not in X86_PATHS[X86_PATHS.index(path) + 1 :]:
        pytest.skip(f"{path} is not narrower than this CPU's {widest}")
    for index, (arguments, actual) in enumerate(zip(path_samples(record), results_on_path(path, record), strict=True)):
        record.assert_matches(actual, record.with_gradients(record.function, arguments), arguments, f"sample {index}")
