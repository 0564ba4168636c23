"""Runs every operator, forward and backward, on the CPU and on each GPU. Exits with 1 if a result is wrong.

Each result is compared with plain torch code, with torchvision or with the CPU kernel in float64. Operators on feature
maps run in float16 and bfloat16 too. The times are for float32, and include the backward pass if there is one.
"""

from __future__ import annotations

import argparse

import torch

from mylib._about import facts
from mylib._check.cases import make_cases
from mylib._check.trial import Trial
from mylib._library import build_info, rebuild_command


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def check_on(device: torch.device, trials: list[Trial]) -> list[str]:
    """Prints a row for each operator as it ends, and returns the names of those that failed."""
    print(f"\nOn {device}" + (f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""))
    print(f"{'Operator':28}{'mylib, ms':>10}{'Other, ms':>11}  {'Other':13}{'Compared with':15}Result")
    failed = []
    for trial in trials:
        try:
            fault = trial.fault_on(device)
            times = "{:10.3f}{:11.3f}".format(*trial.milliseconds_on(device))
        except Exception as error:  # the other operators' rows are still wanted
            fault, times = f"{type(error).__name__}: {error}".splitlines()[0], f"{'-':>10}{'-':>11}"
        verdict = f"WRONG: {fault}" if fault else "ok"
        print(f"{trial.name:28}{times}  {trial.rival.label:13}{trial.oracle.label:15}{verdict}", flush=True)
        if fault:
            failed.append(trial.name)
    return failed


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m mylib check", description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="by default, all")
    parser.add_argument("--device", choices=["cpu", *_gpus()], help="by default, all")
    parser.add_argument("--small", action="store_true", help="use small inputs, whose times say little")
    options = parser.parse_args(arguments)
    cases = make_cases(options.small)
    if unknown := [name for name in options.operators if name not in cases]:
        parser.error(f"no such operator: {', '.join(unknown)}")
    trials = [Trial(name, cases[name]) for name in options.operators or sorted(cases)]

    print(facts())
    failed = []
    for device in map(torch.device, [options.device] if options.device else ["cpu", *_gpus()]):
        if device.type == "cpu" or build_info["cuda"]:
            failed += [f"{name} on {device}" for name in check_on(device, trials)]
        else:
            print(f"\n{device} is NOT checked: this mylib has no CUDA kernels. Set FORCE_CUDA=1, and run")
            print(f"{rebuild_command()}.")
    print(f"\nWrong: {', '.join(failed)}" if failed else "\nNo result was wrong.")
    return int(bool(failed))
