"""The changes that are in force, and who needs each. A change is undone when the last of its holders lets go."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from mylib.compat.patching._redirect import Undo

LOCK = threading.RLock()


class _Installed(NamedTuple):
    undo: Undo
    holders: set[object]


_installed: dict[object, _Installed] = {}


def hold(place: object, holder: object, install: Callable[[], Undo]) -> None:
    """Installs a change, unless one is in force at that place."""
    with LOCK:
        if place not in _installed:
            _installed[place] = _Installed(install(), {holder})
        _installed[place].holders.add(holder)


def holds(place: object, holder: object) -> bool:
    installed = _installed.get(place)
    return installed is not None and holder in installed.holders


def release(holder: object) -> None:
    with LOCK:
        for place, installed in reversed(list(_installed.items())):
            installed.holders.discard(holder)
            if not installed.holders and _installed.pop(place, None) is not None:
                installed.undo()


_living: set[int] = set()


def hold_for_the_life_of(owner: object, place: object) -> None:
    """Keeps a change in force for a backward pass that is still to come. The holder is `id(owner)`."""
    if (installed := _installed.get(place)) is not None:
        installed.holders.add(id(owner))
        if id(owner) not in _living:
            _living.add(id(owner))
            weakref.finalize(owner, _bury, id(owner)).atexit = False


def _bury(holder: int) -> None:
    _living.discard(holder)
    release(holder)
