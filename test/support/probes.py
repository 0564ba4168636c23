"""Runs the switch's probes without waiting for a first use."""

import fnmatch
import importlib
from pathlib import Path

from mylib.compat import _routing, clients
from mylib.compat.patching._patches import PATCHES
from support.yolo import ultralytics_module


def import_patched_modules(library):
    """Those that a patch names, and those that match a pattern and mention what it looks for."""
    clients.load(library)
    if library == "ultralytics":
        ultralytics_module("cfg")
    root = Path(importlib.import_module(library).__file__).parent
    files = {".".join((library, *path.relative_to(root).with_suffix("").parts)): path for path in root.rglob("*.py")}
    for patch in PATCHES:
        if patch.modules in files or f"{patch.modules}.__init__" in files:
            importlib.import_module(patch.modules)
        elif "*" in patch.modules:
            defined = f"def {patch.path.rpartition('.')[2]}("
            wanted = patch.path.partition(".")[0].strip("*")
            for name in fnmatch.filter(files, patch.modules):
                if defined in (text := files[name].read_text(encoding="utf-8")) and wanted in text:
                    importlib.import_module(name)


def run_probes(handle, library):
    """The labels that are switched, and why each other is not."""
    log = handle._log
    for junction in list(_routing.ROUTER.junctions.values()):
        if junction.pair.label.startswith(library) and log in _routing.ROUTER.logs_of(junction.place):
            junction.objection(())
    failed = {label: reason for label, reason in log.unreached.items() if label.startswith(library)}
    return [label for label in log.switched if label.startswith(library) and label not in failed], failed
