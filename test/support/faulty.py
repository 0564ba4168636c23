"""An nms with a planted fault, for the fuzzer to find."""

import os
import signal

from fuzz.campaign import fuzz

from mylib import ops


def fuzz_faulty_nms(fault: str):
    """Replaces `mylib.ops.nms` for good, so run it in a process of its own."""
    sound = ops.nms

    def nms(boxes, **others):
        kept = sound(boxes, **others)
        if boxes.isfinite().all():
            return kept
        if fault == "vague error":
            raise RuntimeError("oops")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return kept + 1

    ops.nms = nms
    return fuzz("nms", range(100))
