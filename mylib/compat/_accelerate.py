"""`accelerate` and its handle."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Iterator

from torch import nn

from mylib._library import build_info
from mylib.compat import _routing, _torchvision, _transformers
from mylib.compat._patches import Patch, Undo, Unreachable

_MAX_LISTED = 20


@dataclasses.dataclass
class _Installed:
    undo: Undo
    holders: int = 0


_lock = threading.RLock()
_installed: dict[object, _Installed] = {}
_handles: list["Acceleration"] = []


class Acceleration:
    """What `accelerate` returns. The switch stays in force until `undo()` or the end of a `with` block.

    Attributes:
        calls: how often mylib has run in place of each function.
        differences: with `check=True`, the first 1,000 calls whose two results differed.
    """

    def __init__(self, model: nn.Module | None, check: bool, cuda: bool) -> None:
        self._log = _routing.Log(check)
        self.calls, self.differences = self._log.calls, self._log.differences
        self._devices = ("cpu", "cuda") if cuda and build_info["cuda"] else ("cpu",)
        self._held: list[Patch] = []
        self._notes = ["quantised tensors, and tensors on other devices"]
        if "cuda" not in self._devices:
            self._notes.append(f"CUDA tensors: {'mylib was built without CUDA' if cuda else 'pass cuda=True'}")
        with _lock:
            _handles.append(self)
            try:
                for patch in self._patches(model):
                    self._hold(patch)
            except BaseException:
                self.undo()
                raise
            self._switched = Counter(patch.name for patch in self._held)
            _publish()

    def _patches(self, model: nn.Module | None) -> Iterator[Patch]:
        yield from _torchvision.patches(self._devices, self._notes)
        if model is not None:
            yield from _transformers.patches(model, self._notes)

    def _hold(self, patch: Patch) -> None:
        if patch.place not in _installed:
            try:
                _installed[patch.place] = _Installed(patch.install())
            except Unreachable as reason:
                self._notes.append(f"{patch.name}: {reason}")
                return
        _installed[patch.place].holders += 1
        self._held.append(patch)

    def undo(self) -> None:
        """Gives back what this call switched, except what another call of `accelerate` still holds."""
        with _lock:
            if self in _handles:
                _handles.remove(self)
            while self._held:
                place = self._held.pop().place
                _installed[place].holders -= 1
                if not _installed[place].holders:
                    _installed.pop(place).undo()
            _publish()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def report(self) -> str:
        """What is switched, what is out of reach and, with `check=True`, what differed."""
        switched = [name + (f" ({count} modules)" if count > 1 else "") for name, count in self._switched.items()]
        sections = {
            f"Switched to mylib{'' if self in _handles else ' (undone since)'}": switched,
            "Out of reach": list(dict.fromkeys(self._notes)),
            "Calls": [f"{name}: {count}" for name, count in self.calls.items()],
        }
        if self._log.check:
            found = list(map(str, self.differences[:_MAX_LISTED]))
            sections[f"Differences ({self._log.difference_count} in {self._log.compared} compared calls)"] = found
            sections["Not compared"] = [f"{reason}: {count} calls" for reason, count in self._log.skipped.items()]
        return "\n".join(
            line for title, lines in sections.items() for line in (f"{title}:", *(f"  {x}" for x in lines or ["none"]))
        )


def _publish() -> None:
    _routing.ROUTER.logs = tuple(handle._log for handle in _handles)
    _routing.ROUTER.devices = tuple({device for handle in _handles for device in handle._devices})


def accelerate(model: nn.Module | None = None, *, check: bool = False, cuda: bool = False) -> Acceleration:
    """Runs torchvision's NMS, RoI pooling and deformable convolution on mylib, in the whole process.

    Args:
        model: a Hugging Face transformers model, whose deformable attention is switched too.
        check: also run the original on every call, and warn of and record any difference.
        cuda: also switch CUDA tensors.

    Returns:
        A handle with `undo()` and `report()`, which is also a context manager. Dropping it changes nothing.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"accelerate: model must be an nn.Module or None, got {type(model).__name__}")
    return Acceleration(model, check, cuda)


def undo_all() -> None:
    """Undoes every call of `accelerate`, those whose handle was dropped included."""
    with _lock:
        for handle in reversed(_handles.copy()):
            handle.undo()
