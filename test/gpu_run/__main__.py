"""Builds mylib, unless --library names it, and checks it on a GPU within a time limit. It needs no network.

check     tests and times every operator
sanitize  runs every operator under compute-sanitizer

Results go into FOLDER as they come; summary.txt has a line for each job. Exits with 1 unless every job passed.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT), str(ROOT / "test")]

from gpu_run import stages  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(
        "python test/gpu_run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=["check", "sanitize"])
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", default=[], metavar="OPERATOR")
    parser.add_argument("--seconds", type=float, default=450, help="for the whole stage, with the build (default: 450)")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at once")
    parser.add_argument("--emulator", action="store_true", help="rehearse on the host emulator, with small samples")
    library_help = (
        "a libmylib.so that was built beforehand, with its _build_info.json beside it; nothing is then compiled"
    )
    parser.add_argument("--library", type=Path, default=os.environ.get("MYLIB_LIBRARY"), help=library_help)
    options = parser.parse_args()
    if options.library:
        os.environ["MYLIB_LIBRARY"] = str(options.library.resolve())
    if options.jobs < 1 or not options.seconds > 0:
        parser.error("--jobs and --seconds must be positive")
    options.folder = options.folder.resolve()
    os.chdir(ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path[:2], os.environ.get("PYTHONPATH")]))
    return int(not stages.run(options))


if __name__ == "__main__":
    sys.exit(main())
