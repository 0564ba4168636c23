"""With no command, prints what a bug report needs. `COMMAND --help` tells more of each of these:

run      runs a program under `accelerate`
check    tests and times every operator on every device
build    compiles the library for this torch
upgrade  mends a scripted model that mylib 0.2.0 saved
"""

from __future__ import annotations

import argparse
import sys

import mylib
from mylib import _check, _upgrade
from mylib._about import facts
from mylib._library import build_info
from mylib._torch import all_operator_names, has_kernel
from mylib.compat import launcher

_KEYS = (
    "CPU",
    "CUDA",
    "Meta",
    "CompositeExplicitAutograd",
    "Autograd",
    "AutocastCPU",
    "AutocastCUDA",
    "FuncTorchBatched",
)


def _keys(name: str) -> str:
    # In a build without CUDA, that key holds only the message that says how to rebuild.
    return " ".join(key for key in _KEYS if has_kernel(f"mylib::{name}", key) and (key != "CUDA" or build_info["cuda"]))


def _operator_rows() -> list[tuple[str, str, str]]:
    names = {name.removeprefix("mylib::") for name in all_operator_names() if name.startswith("mylib::")}
    rows = []
    for name in sorted(filter(str.islower, mylib.ops.__all__)):
        operator = name if name in names else f"_{name}"  # a function may wrap a private operator
        # A family may share one backward, named after the first word.
        candidates = (f"_{name}_backward", f"_{name.split('_')[0]}_backward")
        backward = next((candidate for candidate in candidates if candidate in names), "-")
        rows.append((name, backward, _keys(operator)))
    return rows


def describe() -> None:
    print(f"{facts()}\n")
    rows = [("Operator", "Backward operator", "Dispatch keys"), *_operator_rows()]
    width = max(len(operator) for operator, _, _ in rows), max(len(backward) for _, backward, _ in rows)
    for operator, backward, keys in rows:
        print(f"{operator:{width[0]}}  {backward:{width[1]}}  {keys}")


def main(arguments: list[str]) -> int:
    commands = {"run": launcher.main, "check": _check.main, "upgrade": _upgrade.main}
    if arguments and arguments[0] in commands:
        return commands[arguments[0]](arguments[1:])
    parser = argparse.ArgumentParser(
        "python -m mylib", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.usage = "python -m mylib [COMMAND [OPTIONS]]"
    parser.parse_args(arguments)  # any argument is an error, such as an option before its command
    describe()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))  # `build` must work without the library, so __init__.py starts it
