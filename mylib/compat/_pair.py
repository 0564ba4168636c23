"""A function of another library, and mylib's replacement for it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Arguments = dict[str, Any]
Side = Callable[[Arguments], Any]


class Declined(Exception):
    """Raised by a replacement for a call that it does not cover. The original runs, and the report gives the reason."""


# What bad arguments raise. Other exceptions steer the program, as torch.utils.checkpoint's do, and must pass.
REFUSALS = (Declined, RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)


def reason_of(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return first_line if isinstance(error, Declined) else f"{type(error).__name__}: {first_line}"


class NotSwitchedError(RuntimeError):
    """Raised under `accelerate(strict=True)` by a call that would be left to the original."""


def run_with(function: Callable[..., Any], original: Side, arguments: Arguments) -> Any:
    """Calls a replacement, or a correction's reference, as a client has written it."""
    return function(lambda **changed: original({**arguments, **changed}), **arguments)


class Correction(NamedTuple):
    """A plain fault of the original, which mylib does not share. `check=True` reports it apart from differences."""

    fault: str
    """For the report, as in "sums of uint8 masks wrap at 256"."""
    applies: Callable[[Arguments], object]
    """Whether a call, given by its arguments, meets the fault. It is asked only once the two results have differed."""
    reference: Callable[..., Any] | None = None
    """`reference(original, **arguments)` gives the right result without mylib, and mylib's must agree with it. With
    None, any difference in a call that meets the fault is put down to it."""


@dataclasses.dataclass(eq=False)
class Pair:
    label: str
    """Its line among what is switched."""
    name: str
    """Under which its calls are counted."""
    ours: Side
    original: Side
    probes: Callable[[Any], Iterable[Arguments]] | None = None
    """Tiny calls on which the two sides must agree before ours is used. It is given a `Sample`."""
    flips: float = 0.0
    is_safe: Callable[[Arguments], bool] | None = None
    """False if the original may crash the process, so that a check must not run it."""
    eager_only: bool = False
    export_only: bool = False
    keeps_halves: bool = False
    corrects: Sequence[Correction] = ()
    compared_as: Callable[[Any, Arguments], Any] | None = None
    is_kernel: bool = False
    """It sits in the dispatcher, below what records a model. What ours refuses is an error, not the original's job."""


class _ThreadState(threading.local):
    unswitched = False


THREAD = _ThreadState()


@contextlib.contextmanager
def unswitched() -> Iterator[None]:
    """Meanwhile, every function that this thread calls is the original."""
    before, THREAD.unswitched = THREAD.unswitched, True
    try:
        yield
    finally:
        THREAD.unswitched = before
