"""Runs trials in a child process, so that a crash or a hang is reported with the number that repeats it."""

import multiprocessing
import os
import resource
import signal
from collections import Counter
from collections.abc import Iterator

from records import Record, all_records

from fuzz.trial import make_trial, run_trial

SECONDS_PER_CALL = 120  # on the clock, since a deadlock takes no processor time
SECONDS_PER_REFERENCE = 60  # of processor time
CAUSES_OF_DEATH = {-signal.SIGALRM: "it hung", -signal.SIGPROF: "the operator returned, but its reference is too slow"}
DATA_LIMIT = 4 << 30


def outcomes(record: Record, numbers: range) -> Iterator[tuple[int, str, str]]:
    """(number, outcome, what went wrong) for each trial. Call it before this process has used torch's threads."""
    context = multiprocessing.get_context("fork")
    while numbers:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_run_trials, args=(record, numbers, sender))
        child.start()
        sender.close()
        try:
            while numbers:
                yield numbers[0], *receiver.recv()
                numbers = numbers[1:]
        except EOFError:
            child.join()
            code = child.exitcode
            yield numbers[0], "fault", CAUSES_OF_DEATH.get(code, f"the process died with exit code {code}")
            numbers = numbers[1:]
        child.join()


def _run_trials(record: Record, numbers: range, sender) -> None:
    if "asan" not in os.environ.get("LD_PRELOAD", ""):  # ASan maps terabytes, and has a limit of its own
        resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT, DATA_LIMIT))
    for number in numbers:
        _set_timers(call=SECONDS_PER_CALL)
        trial = None
        try:
            trial = make_trial(record, number)
            sender.send((run_trial(trial, lambda: _set_timers(reference=SECONDS_PER_REFERENCE)), ""))
        except Exception as error:
            sender.send(("fault", f"{trial}\n  {type(error).__name__}: {' '.join(str(error).split())[:400]}"))


def _set_timers(call: float = 0, reference: float = 0) -> None:
    signal.setitimer(signal.ITIMER_REAL, call)
    signal.setitimer(signal.ITIMER_PROF, reference)


def fuzz(name: str, numbers: range) -> tuple[Counter, list[str]]:
    """How many trials of one operator had each outcome, and a report of each fault."""
    counts, faults = Counter(), []
    for number, outcome, cause in outcomes(all_records()[name], numbers):
        counts[outcome] += 1
        if outcome == "fault":
            faults.append(f"python -m fuzz {name} --replay {number}\n  {cause}")
    return counts, faults
