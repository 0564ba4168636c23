"""Builds the library in place, recompiling only what changed."""

import argparse

from buildtools.library import build_library

parser = argparse.ArgumentParser(prog="python -m buildtools", description=__doc__)
parser.add_argument("--sanitize", action="store_true", help="build with ASan and UBSan into build/sanitize/")
build_library(sanitize=parser.parse_args().sanitize)
