"""Times mylib beside its peers and a floor, checks its results, prints a table and draws a chart.

Exits with 1 if a result is wrong or, under --strict, short of its target.
"""

import argparse
import json
import platform
import re
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
import torchvision

import mylib
from benchmarks.case import Benchmark
from benchmarks.cases import all_benchmarks
from benchmarks.measure import Result, measure
from benchmarks.runtimes import missing_peers
from benchmarks.table import figure, tables, verdict
from mylib._library import build_info

README_CHART = Path(__file__).resolve().parents[1] / "docs" / "images" / "speed.svg"


def usable_devices() -> list[str]:
    return ["cpu", "cuda"] if build_info["cuda"] and torch.cuda.is_available() else ["cpu"]


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="run only the cases whose names start so")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the CPU, then the GPU if there is one")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true", help="time only mylib, the reference and the floor")
    parser.add_argument("--strict", action="store_true", help="fail if a case misses its target")
    parser.add_argument("--update", action="store_true", help="keep the saved results of the cases that are not run")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="folder for results (default: out/bench)")
    options = parser.parse_args(argv)
    for prefix in options.prefixes:
        if not any(name.startswith(prefix) for name in all_benchmarks()):
            parser.error(f"no case starts with {prefix!r}; there are: {', '.join(all_benchmarks())}")
    if options.device == "cuda" and "cuda" not in usable_devices():
        parser.error("--device cuda needs a GPU that torch sees, and a mylib built with CUDA")
    if options.threads < 1:
        parser.error(f"--threads must be at least 1, got {options.threads}")
    return options


def describe_machine(device: str) -> str:
    versions = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, {versions}"
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    processor, threads = models[0] if models else platform.machine(), torch.get_num_threads()
    return f"{processor}, {mylib.instruction_set()}, {threads} thread{'s' * (threads > 1)}, {versions}"


def run(benchmarks: list[Benchmark], device: str, options: argparse.Namespace) -> list[Result]:
    results = []
    for number, benchmark in enumerate(benchmarks, 1):
        print(f"[{number:2}/{len(benchmarks)}] {benchmark.name:36}", end="", file=sys.stderr, flush=True)
        result = measure(benchmark, device, options.seed, not options.no_peers)
        print(f"{figure(result.speedup('reference')):>6}× {result.against}: {verdict(result)}", file=sys.stderr)
        results.append(result)
    return results


def saved_results(path: Path, machine: str) -> list[Result]:
    """Those of an earlier run, if it was made under the same conditions."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    return [Result(**row) for row in saved["results"]] if saved.get("machine") == machine else []


def report(results: list[Result], machine: str, stem: Path, for_readme: bool) -> None:
    on_target = sum(not result.wrong and not result.misses for result in results)
    text = f"{machine}\n\n{tables(results)}\n\n{on_target} of {len(results)} on target\n"
    print("\n" + text)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(text)
    stem.with_suffix(".json").write_text(json.dumps({"machine": machine, "results": list(map(asdict, results))}))
    charted = [result for result in results if result.chart and not result.wrong]
    if charted and stem.name == "cpu" and find_spec("matplotlib"):
        from benchmarks.chart import draw_chart

        path = README_CHART if for_readme else stem.with_suffix(".svg")
        draw_chart(charted, machine, path)
        print(f"Chart: {path}")
    print(f"Table: {stem.with_suffix('.md')}")


def main(argv: list[str] | None = None) -> int:
    options = parse_options(argv)
    torch.set_num_threads(options.threads)
    failed = False
    for device in [options.device] if options.device else usable_devices():
        if device == "cpu" and not options.no_peers and missing_peers():
            print(f"Not installed, so not timed: {', '.join(missing_peers())}", file=sys.stderr)
        known = {name: b for name, b in all_benchmarks().items() if b.runs_on(device)}
        chosen = [b for name, b in known.items() if name.startswith(tuple(options.prefixes or [""]))]
        machine, stem = describe_machine(device), options.out / device
        earlier = saved_results(stem.with_suffix(".json"), machine) if options.update else []
        by_name = {result.name: result for result in earlier + run(chosen, device, options)}
        results = [by_name[name] for name in known if name in by_name]
        complete = len(results) == len(known) and not options.no_peers and not missing_peers()
        report(results, machine, stem, for_readme=complete)
        failed |= any(result.wrong or (options.strict and result.misses) for result in results)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
