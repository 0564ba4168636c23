"""Operators with planted faults, for the fuzzer to find."""

import contextlib
import dataclasses
import os
import signal

import torch
from fuzz import campaign
from fuzz.trial import make_trial, run_trial
from records import all_records, map_tensors, tensors_in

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
        if fault == "torch's error":
            boxes[len(boxes)]
        return kept + 1

    ops.nms = nms
    return campaign.fuzz("nms", range(100))


def causes_of_an_endless_loop() -> list[str]:
    """What the fuzzer reports of one in the reference, and of one in nms. Run it in a process of its own."""

    def nms(**arguments):
        while True:
            pass

    record = all_records()["nms"]
    trials = (make_trial(record, number) for number in range(1000))
    number = next(n for n, trial in enumerate(trials) if trial.kind == "valid" and trial.function is ops.nms)
    campaign.SECONDS_PER_REFERENCE = 0.2
    (slow,) = campaign.outcomes(dataclasses.replace(record, reference=nms), range(number, number + 1))
    ops.nms, campaign.SECONDS_PER_CALL = nms, 0.2
    (hung,) = campaign.outcomes(record, range(number, number + 1))
    return [slow[2], hung[2]]


def with_gradients_of(value: float, trial):
    """The trial, with an operator whose every gradient is `value`."""

    def planted(tensor):
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: torch.full_like(gradient, value))
        return tensor

    def function(**arguments):
        return trial.function(**map_tensors(planted, arguments, trial.record.differentiable))

    return dataclasses.replace(trial, function=function)


def unnoticed_gradients(name: str, value: float, how_many: int) -> list[int]:
    """Of trials with hostile values and some finite gradient other than 0, those that pass with planted gradients."""
    record, unnoticed, number = all_records()[name], [], -1
    while how_many:
        number += 1
        trial = make_trial(record, number)
        if trial.kind != "hostile values" or run_trial(trial) != "matched":
            continue
        gradients = record.expected(trial.arguments)[-len(tensors_in(trial.arguments, record.differentiable)) :]
        if any(gradient.nan_to_num(0, 0, 0).any() for gradient in gradients):
            how_many -= 1
            with contextlib.suppress(AssertionError):
                run_trial(with_gradients_of(value, trial))
                unnoticed.append(number)
    return unnoticed
