"""The peak memory of a call, for tests that bound it."""

import ctypes
import os

import pytest

from benchmarks import timing

_PR_SET_THP_DISABLE = 41


def peak_bytes(call, device: str) -> int:
    """Without huge pages: where earlier tests left the heap marked for them, each small block would count as 2 MB."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("AddressSanitizer holds memory of its own")
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        return timing.peak_bytes(call, device)
    finally:
        prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)
