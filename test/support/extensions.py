"""Keeps `mylib.compat.provide` from outliving a test."""

import contextlib
import sys


@contextlib.contextmanager
def restoring_imports(*packages):
    """Afterwards Python's importers are as before, and these packages are not loaded."""
    importers = list(sys.meta_path)
    try:
        yield
    finally:
        sys.meta_path = importers
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
