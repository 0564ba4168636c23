"""Tells whether a file, or one definition in it, is unchanged from a release that mylib supports.

An installer's record vouches for a whole file. A clone has none, and the record of a package that was built from a
folder or a URL lists whatever was there. So for those, and for a file that was edited, each definition is looked up in
`released_code.txt`, which `make released-code` writes from the releases that the tests run.
"""

import base64
import functools
import hashlib
import importlib.metadata
import re
import sys
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_name("released_code.txt")
OLDEST: dict[str, str] = {}
"""For each library whose client is loaded, the oldest release that is covered."""


class _Install(NamedTuple):
    version: str
    record: str
    """Empty if it proves nothing."""


def doubt_about(module: str, path: Path, content: bytes) -> str | None:
    """Why the file may differ from that of a covered release, or None."""
    library = module.partition(".")[0]
    install = install_of(library)
    if install is None or not install.record:
        return "it is not the code of a covered release"
    if _numbers(install.version) < _numbers(OLDEST.get(library, "0")):
        return f"{library} {install.version} is older than {OLDEST[library]}, the oldest release that is covered"
    name = "/".join(path.parts[-(module.count(".") + 1 + (path.stem == "__init__")) :])
    checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return None if f"{name},sha256={checksum}," in install.record else f"{name} has been edited"


def is_released(digest: str) -> bool:
    return any(digest in digests for digests in table().values())


def is_an_earlier_release(library: str) -> bool:
    """Whether the tests run a later one. It may then lack a function that came later, which is no surprise."""
    version = getattr(sys.modules.get(library), "__version__", None)
    tested = [_numbers(version) for name, version in table() if name == library]
    return isinstance(version, str) and _numbers(version) < max(tested, default=())


@functools.cache
def table() -> dict[tuple[str, str], frozenset[str]]:
    """For each library and version, the digests that no release above it in the file has."""
    blocks = [block.split() for block in TABLE.read_text().split("\n\n") if not block.startswith("#")]
    return {(library, version): frozenset(digests) for library, version, *digests in blocks}


def install_of(library: str) -> _Install | None:
    folders = list(getattr(sys.modules.get(library), "__path__", ()))
    return _install_in(library, str(Path(folders[0]).parent)) if folders else None


@functools.cache
def _install_in(library: str, folder: str) -> _Install | None:
    """It looks beside the imported package, which may hide another copy. A distribution's name may be any."""
    for name in (library, None):
        for found in importlib.metadata.distributions(name=name, path=[folder]):
            if f"\n{library}/" in (record := "\n" + (found.read_text("RECORD") or "")):
                return _Install(found.version, "" if found.read_text("direct_url.json") else record)
    return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])))
