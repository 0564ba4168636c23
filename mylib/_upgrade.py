"""Copies a TorchScript file that mylib 0.2.0 saved with a MultiScaleRoIAlign, so that torch.jit.load opens it."""

import argparse
import re
import zipfile
from pathlib import Path

# TorchScript wrote this assignment for a variable of two types, and cannot read it back. It changes no value.
_UNREADABLE = re.compile(rb"(?s)(def _select_maps\((?:(?!\ndef ).)*?\n +)(names0 = names1)\n")


def _mended(code: bytes) -> bytes:
    """The length stays, since the file's debugging records hold offsets into the code."""
    return _UNREADABLE.sub(lambda found: found[1] + b"pass".ljust(len(found[2])) + b"\n", code)


def upgrade(old: Path, new: Path) -> None:
    with zipfile.ZipFile(old) as source, zipfile.ZipFile(new, "x") as target:
        for entry in source.infolist():
            content = source.read(entry)
            target.writestr(entry, _mended(content) if entry.filename.endswith(".py") else content)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m mylib upgrade", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path, help="must not exist yet")
    options = parser.parse_args(arguments)
    try:
        upgrade(options.old, options.new)
    except zipfile.BadZipFile as error:
        parser.error(f"{options.old} is not a whole TorchScript file: {error}")
    except OSError as error:
        parser.error(str(error))
    print(f"Wrote {options.new}")
    return 0
