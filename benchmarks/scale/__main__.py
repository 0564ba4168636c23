"""Checks tenfold growth, tensors of over 2³¹ elements, and the limits on cost. Needs 16 GB of memory."""

import argparse
import sys

from benchmarks.scale import growth, huge, limits
from benchmarks.table import markdown

PARTS = {"growth": growth, "huge": huge, "limits": limits}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="run only the cases whose names start so")
    parser.add_argument("--part", choices=PARTS, help="default: all")
    options = parser.parse_args()
    faults, total = 0, 0
    for part in [PARTS[options.part]] if options.part else PARTS.values():
        chosen = {
            name: check for name, check in part.checks().items() if name.startswith(tuple(options.prefixes or [""]))
        }
        lines = []
        for number, (name, check) in enumerate(chosen.items(), 1):
            print(f"[{number:2}/{len(chosen)}] {name:48}", end="", file=sys.stderr, flush=True)
            row = check()
            print(row.fault or "ok", file=sys.stderr)
            lines.append([name, *row.cells, row.fault or "ok"])
            faults, total = faults + bool(row.fault), total + 1
        if lines:
            print("\n" + markdown([[*part.HEADING, "Verdict"], *lines]) + "\n", flush=True)
    if not total:
        parser.error(f"no case starts with {' or '.join(options.prefixes)}")
    print(f"{total - faults} of {total} checks passed")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
