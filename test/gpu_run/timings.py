"""The jobs that time operators: on their cases in benchmarks/, or else on their record's large sample."""

import contextlib
import functools
import json
import traceback
from dataclasses import asdict
from pathlib import Path

import emulator
from records import all_records
from support.calls import forward_and_backward

from benchmarks.case import Benchmark, Case
from benchmarks.cases import all_benchmarks
from benchmarks.measure import Result, measure
from benchmarks.table import tables, verdict

SAMPLE = "sample"


def cases_by_operator(operators: list[str], every_case: bool, samples_only: bool) -> dict[str, list[str]]:
    groups = {}
    for name, benchmark in {} if samples_only else all_benchmarks().items():
        operator = name.partition("/")[0]
        if benchmark.runs_on("cuda") and (every_case or operator in operators):
            groups.setdefault(operator, []).append(name)
    return {name: [f"{name}/{SAMPLE}"] for name in operators} | groups


def sample_benchmark(name: str, device: str, size: str) -> Benchmark:
    record = all_records()[name]
    on_cpu, arguments = record.arguments(size=size), record.arguments(device=device, size=size)
    if record.definition:
        against, reference = "the definition", (record.definition, arguments)
    elif record.torchvision:
        against, reference = "torchvision", (record.torchvision, arguments)
    else:
        against, reference = "the CPU", (record.function, on_cpu)

    def check(ours, _):
        try:
            record.assert_matches(ours, forward_and_backward(record, record.function, on_cpu), on_cpu)
        except AssertionError as error:
            return " ".join(str(error).split())[:200]
        return None

    case = Case(
        lambda ops: forward_and_backward(record, record.function, arguments),
        functools.partial(forward_and_backward, record, *reference),
        check=check,
    )
    return Benchmark(f"{name}/{SAMPLE}", lambda: case, against=against)


def time_cases(names: list[str], results: Path, on_emulator: bool) -> bool:
    """Adds a line to `results` after each case. True if one failed or was wrong."""
    device, failed = "cpu" if on_emulator else "cuda", False
    for name in names:
        try:
            size = "small" if on_emulator else "large"
            benchmark = all_benchmarks().get(name) or sample_benchmark(name.partition("/")[0], device, size)
            with emulator.cuda_kernels() if on_emulator else contextlib.nullcontext():
                result = measure(benchmark, device, with_peers=False)
        except Exception:
            print(f"{name}: {traceback.format_exc()}")
            failed = True
            continue
        print(f"{name}: {verdict(result)}")
        failed |= bool(result.wrong)
        with results.open("a") as file:
            print(json.dumps(asdict(result)), file=file)
    return failed


def write_table(results: Path, machine: str) -> None:
    rows = [Result(**json.loads(line)) for line in results.read_text().splitlines()]
    results.with_suffix(".md").write_text(f"{machine}\n\n{tables(rows)}\n")
