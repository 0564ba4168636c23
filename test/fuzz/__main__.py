"""Makes seeded hostile calls. Each must match the reference or raise a clear error. Needs test/ on PYTHONPATH."""

import argparse
import sys
from collections import Counter

import torch
from records import all_records

import mylib
from fuzz.campaign import fuzz
from fuzz.trial import make_trial, run_trial


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="default: all")
    parser.add_argument("--calls", type=int, default=10_000, help="in all, shared evenly (default: %(default)s)")
    parser.add_argument("--seed", type=int, help="default: one for each instruction set")
    parser.add_argument("--show", type=int, default=3, help="faults to print for each operator (default: %(default)s)")
    parser.add_argument("--replay", type=int, metavar="NUMBER", help="print one call's arguments and make it here")
    options = parser.parse_args()
    names = options.names or list(all_records())
    if unknown := set(names) - set(all_records()):
        parser.error(f"no record for {', '.join(sorted(unknown))}; there are: {', '.join(all_records())}")
    if options.replay is not None:
        trial = make_trial(all_records()[names[0]], options.replay)
        torch.set_printoptions(precision=9, linewidth=120)
        print(trial, trial.arguments, sep="\n", flush=True)
        print(run_trial(trial))
        return 0

    path = mylib.instruction_set()
    seed = {"AVX2": 1, "AVX512": 2}.get(path, 0) if options.seed is None else options.seed
    numbers = range(seed * 10**7, seed * 10**7 - (-options.calls // len(names)))
    total = Counter()
    for name in names:
        counts, faults = fuzz(name, numbers)
        print(f"{name:26}{summary(counts)}", *faults[: options.show], sep="\n", flush=True)
        total += counts
    print(f"{total.total():,} calls on the {path} path: {summary(total)}")
    return int(total["fault"] > 0)


def summary(counts: Counter) -> str:
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("matched", "refused", "returned", "fault"))


if __name__ == "__main__":
    sys.exit(main())
