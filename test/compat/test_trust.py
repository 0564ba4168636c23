"""A replacement runs only while all the code that it bypasses is the library's own."""

import functools
import shutil
import sys
import warnings
from unittest import mock

import pytest
import torch
from support import toy_library
from support.released_code import bypassed_code
from support.toy_library import core, switch
from support.yolo import ultralytics_module

import mylib
from mylib.compat import OutOfReachWarning
from mylib.compat.patching import _releases

pytestmark = pytest.mark.filterwarnings("ignore::mylib.compat.OutOfReachWarning")
ONE = torch.ones(())


@pytest.fixture(autouse=True)
def site(tmp_path):
    with toy_library.installed_in(tmp_path) as folder:
        yield folder


def parts():
    return sys.modules["toy.parts"]


def triple(x, *rest, **options):
    return 3 * x


def twice(original, x):
    return x + x


def wrapped(function):
    return functools.wraps(function)(lambda *args: 1.5 * function(*args))


CHANGES = {
    "a global": ("through_helper", lambda patch: patch.setattr(core(), "helper", triple)),
    "a wrapper": ("through_helper", lambda patch: patch.setattr(core(), "helper", wrapped(core().helper))),
    "a mock": ("through_helper", lambda patch: patch.setattr(core(), "helper", mock.Mock(side_effect=triple))),
    "a partial": (
        "through_helper",
        lambda patch: patch.setattr(core(), "helper", functools.partial(core().helper, by=3)),
    ),
    "its code": ("through_helper", lambda patch: patch.setattr(core().helper, "__code__", triple.__code__)),
    "a default": ("through_helper", lambda patch: patch.setattr(core().helper, "__defaults__", (3,))),
    "an imported name": ("through_an_import", lambda patch: patch.setattr(core(), "double", triple)),
    "a callee's callee": ("through_an_import", lambda patch: patch.setattr(parts(), "add", triple)),
    "a module's function": ("through_a_module", lambda patch: patch.setattr(parts(), "double", triple)),
    "a local import": ("through_a_local_import", lambda patch: patch.setattr(parts(), "double", triple)),
    "a static method": ("through_a_class", lambda patch: patch.setattr(core().Tools, "static", triple)),
    "a class": ("through_a_class", lambda patch: patch.setattr(core(), "Tools", mock.Mock(static=triple))),
    "a constant": ("through_a_constant", lambda patch: patch.setattr(core(), "FACTOR", 3)),
    "torch's function": (
        "through_torch",
        lambda patch: patch.setattr(torch.nn.functional, "softplus", lambda x, **_: 2 * x),
    ),
    "what is declared": ("through_a_table", lambda patch: patch.setattr(parts(), "add", triple)),
}


@pytest.mark.parametrize("is_first", [False, True], ids=["later", "before the first use"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_is_replaced_in_memory_runs(change, is_first):
    name, apply = CHANGES[change]
    switch(name, twice, bypasses=["toy.parts.double"] if name == "through_a_table" else [])
    function, handle = getattr(core(), name), mylib.accelerate()
    if not is_first:
        assert function(ONE) == 2
    with pytest.MonkeyPatch.context() as patch:
        apply(patch)
        with pytest.warns(OutOfReachWarning, match=name):
            assert function(ONE) == 3
    assert handle.calls[name] == (not is_first)
    assert function(ONE) == 2
    assert handle.calls[name] == 1 + (not is_first)


@pytest.mark.parametrize(("name", "held"), [("through_helper", "helper"), ("through_an_import", "double")])
def test_another_function_of_the_library_is_a_replacement_too(name, held):
    switch(name, twice)
    setattr(core(), held, core().scale)
    with mylib.accelerate() as handle:
        getattr(core(), name)(ONE)
    assert not handle.calls and f"toy.core.{held} has been replaced" in handle.report()


@pytest.mark.parametrize("other", [lambda: core().double, lambda: torch.neg, lambda: torch.nn.functional.relu])
def test_a_decorated_method_is_not_any_function(other):
    switch("through_a_class", twice)
    core().Tools.static = staticmethod(other())
    with mylib.accelerate() as handle:
        core().through_a_class(ONE)
    assert "toy.core.Tools.static has been replaced" in handle.report()


def test_the_functions_inside_stay_switched():
    switch("through_helper", twice)
    switch("helper", lambda original, x, by: x * by)
    with mylib.accelerate() as handle:
        assert core().through_helper(ONE) == 2
    core().helper = wrapped(core().helper)
    with mylib.accelerate() as later:
        assert core().through_helper(ONE) == 3
    assert (handle.calls, later.calls) == ({"through_helper": 1}, {"helper": 1})


def test_a_users_function_in_the_targets_place_is_left_as_it_is():
    switch("through_helper", twice)
    core().through_helper = own = lambda x: 2 * x if x.dim() else 3 * x  # the probe would pass
    with mylib.accelerate() as handle:
        assert own(ONE) == 3
    assert "toy.core.through_helper: it has been replaced" in handle.report()


def test_the_targets_own_defaults_may_be_changed():
    toy_library.switch_scale()
    scale = core().scale
    with mylib.accelerate():
        scale.__defaults__ = (3.0,)
        assert scale(ONE) == 3
    with mylib.accelerate():
        assert scale(ONE) == 3


@pytest.mark.parametrize("keeps", ["helper", "*"])
def test_what_a_replacement_keeps_may_be_the_users(keeps):
    switch("through_helper", lambda original, x: core().helper(x), keeps=[keeps])
    core().helper = triple
    with mylib.accelerate(strict=True):
        assert core().through_helper(ONE) == 3


class Tripler(torch.nn.Module):
    def forward(self, x):
        return 3 * x


INSTANCES = {
    "a subclass": lambda loss, patch: patch.setattr(
        loss, "__class__", type("Own", (type(loss),), {"step": lambda _, x: 3 * x})
    ),
    "an instance's method": lambda loss, patch: patch.setattr(loss, "step", triple),
    "a class's method": lambda loss, patch: patch.setattr(core().Loss, "step", staticmethod(triple)),
    "a method added to a subclass": lambda loss, patch: patch.setattr(
        core().Variant, "step", staticmethod(triple), raising=False
    ),
    "a base's method": lambda loss, patch: patch.setattr(core().Base, "finish", lambda _, x: 1.5 * x),
    "a held module": lambda loss, patch: patch.setattr(loss, "doubler", Tripler()),
    "a held function": lambda loss, patch: patch.setattr(loss, "doubler", triple),
    "a held module's forward": lambda loss, patch: patch.setattr(loss.doubler, "forward", triple),
    "a held module's callee": lambda loss, patch: patch.setattr(parts(), "add", triple),
    "a hook": lambda loss, patch: loss.doubler.register_forward_hook(lambda _, x, y: 1.5 * y),
    "an item of a list": lambda loss, patch: loss.after.append(lambda x: 1.5 * x),
}


@pytest.mark.parametrize("change", INSTANCES)
def test_what_an_instance_holds_or_overrides_runs(change, monkeypatch):
    switch("Loss.compute", lambda original, self, x: x + x)
    loss, handle = (
        type("Harmless", (core().Variant,), {"other": triple})() if "sub" not in change else core().Variant(),
        mylib.accelerate(),
    )
    assert loss.compute(ONE) == 2
    INSTANCES[change](loss, monkeypatch)
    assert loss.compute(ONE) == 3
    assert handle.calls == {"Loss.compute": 1}


def test_a_function_that_is_passed_in_must_be_the_librarys():
    switch("apply", lambda original, x, function: function(x))
    with mylib.accelerate() as handle:
        assert [core().apply(ONE, function) for function in (core().double, triple)] == [2, 3]
    assert handle.calls == {"apply": 1} and "triple is not the library's own" in handle.report()


@pytest.mark.parametrize("place", ["module", "class", "instance", "instance's class"])
def test_compiled_code_runs_what_is_replaced_later(place):
    switch("through_an_import", twice)
    switch("through_a_class", twice)
    switch("Loss.compute", lambda original, self, x: x + x)
    loss = core().Loss()
    function, change = {
        "module": (core().through_an_import, (parts(), "add", triple)),
        "class": (core().through_a_class, (core().Tools, "static", triple)),
        "instance": (loss.compute, (loss, "step", triple)),
        "instance's class": (loss.compute, (core().Loss, "step", lambda self, x: 3 * x)),
    }[place]
    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(x), backend="eager", fullgraph=True)
    with mylib.accelerate(strict=True):
        assert compiled(ONE) == 2
    with mylib.accelerate():
        assert compiled(ONE) == 2
        setattr(*change)
        assert compiled(ONE) == 3


def edit(site, name, old, new):
    path = site / "toy" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def as_a_clone(site):
    shutil.rmtree(site / "toy-2.0.dist-info")


def from_a_folder(site):
    (site / "toy-2.0.dist-info/direct_url.json").write_text("{}")


def too_old(site):
    (site / "toy-2.0.dist-info/METADATA").write_text("Name: toy\nVersion: 1.9\n")


def switched_now():
    toy_library.forget()
    _releases._install_in.cache_clear()
    with mylib.accelerate() as handle:
        assert core().through_helper(ONE) == core().through_an_import(ONE) == 2
    return set(handle.calls), handle.report()


@pytest.fixture
def both():
    switch("through_helper", twice)
    switch("through_an_import", twice)
    return {"through_helper", "through_an_import"}


@pytest.fixture
def in_the_table(both, monkeypatch):
    core()
    with mylib.accelerate():
        table = _releases.table() | {("toy", "2.0"): frozenset(bypassed_code("toy"))}
    monkeypatch.setattr(_releases, "table", lambda: table)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda site: edit(site, "core.py", "FACTOR = 2", "FACTOR = 4"), "toy/core.py has been edited"),
        (as_a_clone, "not the code of a covered release"),
        (from_a_folder, "not the code of a covered release"),
        (too_old, "toy 1.9 is older than 1.10"),
    ],
)
def test_code_that_nothing_vouches_for_runs(site, both, change, reason):
    assert switched_now()[0] == both
    change(site)
    switched, report = switched_now()
    assert not switched and reason in report


@pytest.mark.parametrize("install", [lambda site: None, as_a_clone, from_a_folder, too_old])
@pytest.mark.parametrize(
    ("file", "old", "new", "left"),
    [
        ("core.py", '"""Its docstring."""', '"""Another."""  # and a comment\n', None),
        ("core.py", "def helper(x, by=2)", "def helper(\n    x: int,\n    by=2,\n) -> int", None),
        ("core.py", "return by * x", "return by * x.clamp(max=1e6)", "through_helper"),
        ("parts.py", "return x + y", "return (x + y).clamp(max=1e6)", "through_an_import"),
        ("core.py", "FACTOR = 2", "def double(x): return 2 * x", "through_an_import"),
        ("core.py", "FACTOR = 2", "from toy.parts import double as helper", "through_helper"),
    ],
)
def test_an_edit_costs_only_what_bypasses_it(site, both, in_the_table, install, file, old, new, left):
    """No probe could see these edits."""
    install(site)
    edit(site, file, old, new)
    if " as helper" in new:
        edit(site, "core.py", "class Variant", f"{new}\nclass Variant")
    assert switched_now()[0] == both - {left}


def test_an_edit_that_was_taken_back_after_the_import_still_counts(site, both):
    edit(site, "core.py", "return by * x", "return by * x.clamp(max=1e6)")
    core()
    edit(site, "core.py", "return by * x.clamp(max=1e6)", "return by * x")
    with mylib.accelerate() as handle:
        core().through_helper(ONE)
    assert not handle.calls


def test_an_edited_module_that_only_the_call_imports(site):
    switch("through_a_late_import", twice)
    edit(site, "late.py", "return x + y", "return (x + y).clamp(max=100)")
    with mylib.accelerate():
        assert core().through_a_late_import(1000 * ONE) == 100


def test_there_is_one_warning_for_each_function(both):
    core().helper = triple
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with mylib.accelerate():
                core().through_helper(ONE), core().through_helper(ONE), core().through_an_import(ONE)
    expected = "mylib leaves toy.core.through_helper to the original: toy.core.helper has been replaced"
    assert [str(warning.message) for warning in caught] == [expected]


def test_torchvisions_batched_nms_calls_the_users_nms(monkeypatch):
    boxes = pytest.importorskip("torchvision.ops.boxes")
    arguments = torch.tensor([[0.0, 0, 4, 4]] * 3), torch.tensor([0.9, 0.8, 0.7]), torch.zeros(3), 0.5
    handle = mylib.accelerate()
    assert len(boxes.batched_nms(*arguments)) == 1
    monkeypatch.setattr(boxes, "nms", lambda boxes, scores, threshold: scores.argsort(descending=True))
    assert len(boxes.batched_nms(*arguments)) == 3
    assert handle.calls == {"torchvision.ops.batched_nms": 1}


def test_ultralytics_calls_the_users_nms(monkeypatch):
    suppress = ultralytics_module("utils.nms").non_max_suppression
    head = torch.tensor([[9.0, 9, 4, 4, 0.9]] * 3).T[None]
    with mylib.accelerate(strict=True):
        assert len(suppress(head.clone())[0]) == 1
    monkeypatch.setattr("torchvision.ops.nms", lambda boxes, scores, threshold: scores.argsort(descending=True))
    with mylib.accelerate():
        assert len(suppress(head.clone())[0]) == 3
