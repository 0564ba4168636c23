"""The peak memory of a call, for tests that bound it."""

import ctypes
import os

import pytest

from scenes import memory

_PR_SET_THP_DISABLE = 41

needs_glibc = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")


def peak_bytes(call, device: str) -> int:
    """Without huge pages: where earlier tests left the heap marked for them, each small block would count as 2 MB."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("AddressSanitizer holds memory of its own")
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        return memory.peak_bytes(call, device)
    finally:
        prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)
