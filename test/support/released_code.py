"""Writes the table of the code that the switch knows as released. `make released-code` runs it.

    python -m support.released_code [FOLDER ...]

It covers the installed libraries, and those in each folder of older releases.
"""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import mylib
from mylib.compat import _routing, clients
from mylib.compat.checking._probe import Sample
from mylib.compat.patching import _releases
from mylib.compat.patching._source import digest
from mylib.compat.patching._walk import Distrusted, Walk
from support.probes import import_patched_modules


def bypassed_code(library):
    """The name of each definition that the library's switched functions bypass, by its digest."""
    junctions = [junction for junction in _routing.ROUTER.junctions.values() if _routing.ROUTER.logs_of(junction.place)]
    walks = [
        walk for junction in junctions if junction.pair.label.startswith(f"{library}.") for walk in _walks_of(junction)
    ]
    if unimported := {name for walk in walks for name in walk.unimported if name.partition(".")[0] == library}:
        for name in unimported:
            importlib.import_module(name)
        return bypassed_code(library)
    found = (entry for walk in walks for entry in walk.definitions if not entry[0].doubt)
    return {digest(name, binding): f"{source.module}.{name}" for source, name, binding in found}


def assert_the_table_has(library):
    """Under `accelerate`. A release that the table does not list has nothing to be held to, be it of a dependency."""

    def is_listed(owner):
        listed = [version for name, version in _releases.table() if name == owner]
        return not listed or version_of(owner) in listed

    if is_listed(library):
        unknown = (name for found, name in bypassed_code(library).items() if not _releases.is_released(found))
        missing = sorted(name for name in unknown if is_listed(name.partition(".")[0]))
        assert not missing, f"run `make released-code`: the table lacks {missing}"


def _walks_of(junction):
    if junction.trust is None:
        return []
    junction.trust.walks.clear()  # of whatever else has run
    if junction.objection(()):
        return []
    for arguments in junction.pair.probes(Sample()):
        junction.trust.objection_to(arguments)
    _follow_instances(junction.trust)
    return list(junction.trust.walks.values())


def _follow_instances(trust):
    """A probe's `self` may be a mere namespace. A real one is of the class or a subclass, and holds what it makes."""
    if not isinstance(trust.owner, type) or "self" not in trust.on_arguments:
        return
    kinds = [trust.owner]
    for kind in kinds:
        kinds += [subclass for subclass in kind.__subclasses__() if subclass.__module__ == trust.owner.__module__]
    pending, done = [(kind, trust.on_arguments["self"]) for kind in kinds], set()
    for kind, chains in pending:
        if (kind, chains) not in done:
            done.add((kind, chains))
            walk = trust.of_class(kind, chains)
            held = {rest for name, rest in walk.on_instance.items() if name not in walk.methods}
            pending += [(part, rest) for part in _made_by(kind) for rest in held]


def _made_by(kind):
    walk = Walk(())
    try:
        walk.members(kind, [("__init__",)])
    except Distrusted:
        return []
    return walk.classes


def version_of(library):
    return _releases.install_of(library).version


def _in_this_process(libraries):
    mylib.compat.provide("mmcv")
    for library in libraries:
        import_patched_modules(library)
    with mylib.accelerate(export=True):
        return [(library, version_of(library), list(bypassed_code(library))) for library in libraries]


def _in_a_process(folder):
    is_there = (lambda name: os.path.isdir(os.path.join(folder, name))) if folder else importlib.util.find_spec
    paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", __spec__.name, "--print", *filter(is_there, clients.LIBRARIES)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)
    return json.loads(printed.splitlines()[-1])


def main(folders):
    blocks, seen = [_releases.TABLE.read_text().splitlines()[0]], set()
    for folder in ["", *folders]:
        for library, version, digests in _in_a_process(folder):
            blocks.append("\n".join([f"{library} {version}", *textwrap.wrap(" ".join(sorted({*digests} - seen)), 120)]))
            seen.update(digests)
    _releases.TABLE.write_text("\n\n".join(blocks) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--print"]:
        print(json.dumps(_in_this_process(sys.argv[2:])))
    else:
        main(sys.argv[1:])
