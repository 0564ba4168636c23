"""A program written against a release keeps working: nothing is removed, and arguments are only added last."""

import json

import pytest
import torch

from released import RELEASES, surface

VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    return json.loads((request.param / "surface.json").read_text())


def takes_every_old_call(old: list[dict], new: list[dict]) -> bool:
    def by_position(parameters):
        return [parameter["name"] for parameter in parameters if parameter["kind"].startswith("POSITIONAL")]

    before, after = ({parameter["name"]: parameter for parameter in parameters} for parameters in (old, new))
    kept = all(name in after and (after[name] | parameter) == after[name] for name, parameter in before.items())
    optional = all("default" in after[name] or after[name]["kind"] in VARIADIC for name in after.keys() - before.keys())
    return kept and optional and by_position(new)[: len(by_position(old))] == by_position(old)


def test_python_names_and_signatures(released):
    now = surface.python_names()
    assert released["python"].keys() - now.keys() == set()
    functions = {name: parameters for name, parameters in released["python"].items() if parameters is not None}
    assert [name for name, old in functions.items() if not takes_every_old_call(old, now[name])] == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, c=2: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, b=2: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda x, b=1: 0, False),
    ],
)
def test_a_changed_signature_is_seen(new, fits):
    assert takes_every_old_call(surface.parameters_of(lambda a, b=1: 0), surface.parameters_of(new)) == fits


def test_schemas(released):
    now = surface.schemas()
    for name, text in released["schemas"].items():
        (old_arguments, old_results), (arguments, results) = (s.split(") -> ") for s in (text, now[name]))
        assert results == old_results and f"{arguments},".startswith(f"{old_arguments},"), name
        added = torch._C.parse_schema(now[name]).arguments[len(torch._C.parse_schema(text).arguments) :]
        assert all(argument.has_default_value() for argument in added), name


def test_headers(released):
    now = surface.headers()
    assert released["headers"].keys() - now.keys() == set()
    for header, functions in released["headers"].items():
        for name, old in functions.items():
            new = now[header][name]
            assert new[: len(old)] == old and all("=" in parameter for parameter in new[len(old) :]), name


def test_every_released_operator_is_still_a_layer(released):
    from mylib import layers

    names = {name.removeprefix("mylib::") for name in released["schemas"] if "::_" not in name}
    assert names and all(callable(getattr(layers, name)) for name in names)
