"""How functions are found, switched, probed and checked, on a small library that the tests make up."""

import copy
import importlib
import inspect
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mylib
from mylib import _torch
from mylib.compat import DifferenceWarning, clients
from mylib.compat.clients import overrides, replaces, require
from mylib.compat.patching._patches import PATCHES

SOURCE = """
import torch

def scale(x, by=2.0):
    return x * by

def helper(x):
    return 2 * x

def through_helper(x):
    return helper(x)

def apply(x, function):
    return function(x)

def scale_(x):
    return x.mul_(2)

class Tools:
    @staticmethod
    def static(x):
        return 2 * x

    @classmethod
    def of_class(cls, x):
        return 2 * x

    @torch.no_grad()
    def decorated(self, x):
        return 2 * x
"""


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    files = {
        "toy/__init__.py": "",
        "toy/core.py": SOURCE,
        "toy/user.py": "from toy.core import scale",
        "client/toy.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(clients, "__path__", [*clients.__path__, str(tmp_path / "client")])
    monkeypatch.setattr(clients, "LIBRARIES", [*clients.LIBRARIES, "toy"])
    yield
    PATCHES[:] = [patch for patch in PATCHES if not patch.modules.startswith("toy")]
    for name in ("toy", "toy.core", "toy.user", "mylib.compat.clients.toy"):
        sys.modules.pop(name, None)


def core():
    return importlib.import_module("toy.core")


def probe(sample, owner):
    yield {"x": sample.randn(3).requires_grad_(), "self": None, "cls": owner, "function": torch.sin}


def switch(path, replacement, **options):
    replaces("toy.core", path, probe, name=path, **options)(replacement)


def switch_scale():
    def scale(original, x, by, newer=None):
        require(by > 0, "for a factor under 0")
        return torch.mul(x, by)

    switch("scale", scale)


def test_a_library_is_switched_when_it_is_imported_and_not_after_undo():
    switch_scale()
    finders = list(sys.meta_path)
    with mylib.accelerate() as handle:
        assert "toy" not in sys.modules and "toy" in handle.report().partition("on import")[2]
        from toy.user import scale

        assert scale(torch.ones(1), by=3).item() == 3
        assert "Switched to mylib" in handle.report().partition("toy.core.scale")[0]
        assert type(core().__loader__).__name__ == "SourceFileLoader"
        importlib.reload(core()).scale(torch.ones(1))
    scale(torch.ones(1))
    assert handle.calls == {"scale": 2}
    assert sys.meta_path == finders


def test_a_function_stays_itself():
    switch_scale()
    scale = core().scale

    def look():
        return inspect.signature(scale), inspect.getsource(scale), scale.__name__, pickle.dumps(scale)

    before, state = look(), (scale.__code__, scale.__kwdefaults__, dict(vars(scale)))
    with mylib.accelerate():
        assert look() == before
        for args, kwargs in (((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"newer": 1})):
            with pytest.raises(TypeError, match=r"scale\(\)"):
                scale(*args, **kwargs)
    assert (scale.__code__, scale.__kwdefaults__, vars(scale)) == state


def test_methods_of_every_kind():
    switch("Tools.static", lambda original, x: x + x)
    switch("*.of_class", lambda original, cls, x: x + x)
    switch("Tools.decorated", lambda original, self, x: x.detach() * 2)
    tools, members = core().Tools(), dict(vars(core().Tools))
    methods = tools.static, tools.of_class, tools.decorated
    with mylib.accelerate() as handle:
        assert [method(torch.ones(())) for method in methods] == [2, 2, 2]
    assert [method(torch.ones(())) for method in methods] == [2, 2, 2]
    assert list(handle.calls.values()) == [1, 1, 1]
    assert vars(core().Tools) == members


def test_overrides_sees_a_subclass_and_an_instance():
    tools = core().Tools()
    own = type("Own", (core().Tools,), {"static": lambda self: 0})()
    assert not overrides(tools, "toy", "static", "decorated", "absent") and not overrides(own, "toy", "decorated")
    tools.decorated = print
    assert overrides(own, "toy", "static") and overrides(tools, "toy", "decorated")


def test_calls_that_are_declined_or_refused_go_to_the_original():
    switch_scale()
    with mylib.accelerate() as handle:
        assert core().scale(torch.ones(1), -1).item() == -1
        assert core().scale(np.ones(1)) == 2
        assert core().scale(torch.ones(1, device="meta")).is_meta
        assert "mul" in torch.fx.symbolic_trace(lambda x: core().scale(x)).code
    assert not handle.calls
    left = handle.report().partition("Left to the original")[2]
    for line in ("scale, for a factor under 0: 1 calls", "on TypeError: mul()", "tensors on meta", "is traced"):
        assert line in left


class WrongSlope(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 100 * grad)


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        (lambda original, x: 2 * x, "this version takes (x, by), expected (x)"),
        (lambda original, x, by, needed: x, "this version takes (x, by), expected (x, by, needed)"),
        (lambda original, x, by: 2.01 * x, "other results on a probe (3 of 3 values differ"),
        (lambda original, x, by: 2 * x.double(), "float64 where the original gives torch.float32"),
        (lambda original, x, by: WrongSlope.apply(x), "other results on a probe (gradients[0]"),
        (lambda original, x, by: 1 / 0, "a probe fails with this version (ZeroDivisionError"),
        (lambda original, x, by: require(False, "it is never covered"), "it is never covered"),
    ],
)
def test_a_release_that_differs_keeps_its_own_code(replacement, reason):
    switch("scale", replacement)
    switch("absent", replacement)
    with mylib.accelerate() as handle:
        assert core().scale(torch.ones(1)).item() == 2
    switched, _, unreached = handle.report().partition("Out of reach")
    assert not handle.calls and "toy" not in switched
    assert reason in unreached and "toy.core.absent: this version lacks it" in unreached


def test_a_probe_runs_again_only_when_the_library_has_changed():
    calls = []
    switch("through_helper", lambda original, x: calls.append(len(x)) or 2 * x)

    def run():
        with mylib.accelerate():
            return core().through_helper(torch.ones(1)).item()

    assert run() == 2
    core().unrelated = 1
    assert run() == 2
    assert calls == [3, 3, 1, 1]  # the probe's values and its gradients
    core().helper = lambda x: 3 * x
    assert run() == 3


@pytest.mark.parametrize("setting", ["checkpoint", "inference", "fake", "compile", "vmap"])
def test_the_first_use_may_be_anywhere(setting):
    switch_scale()
    scale, x, state = core().scale, torch.ones(2, requires_grad=True), torch.get_rng_state()
    with mylib.accelerate(check=True) as handle:
        if setting == "checkpoint":
            checkpoint(lambda x: scale(x.exp()).exp(), x, use_reentrant=False).sum().backward()
        elif setting == "inference":
            with torch.inference_mode(), torch.autocast("cpu"):
                scale(x)
        elif setting == "fake":
            with _torch.FakeTensorMode():
                assert scale(torch.ones(2)).shape == (2,)
        elif setting == "vmap":
            assert torch.vmap(torch.func.grad(scale))(x).tolist() == [2, 2]
        else:
            compiled = torch.compile(lambda x: scale(x) + scale(x, -1.0), backend="eager", fullgraph=True)
            assert compiled(x).tolist() == [1, 1]
        scale(x)
    assert "toy" not in handle.report().partition("Out of reach")[2] and not handle.differences
    assert ("fake, or inside a torch.func" in handle.report()) == (setting in ("fake", "vmap"))
    assert torch.equal(torch.get_rng_state(), state)


def test_compiled_code_follows_the_switch_both_ways():
    switch("scale", lambda original, x, by: torch.multiply(x, by))
    scale, graphs = core().scale, []
    compiled = torch.compile(lambda x: scale(x), backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(torch.ones(1))
    with mylib.accelerate():
        compiled(torch.ones(1))
    compiled(torch.ones(1).double())
    assert ["multiply" in code for code in graphs] == [False, True, False]


def checked(ours, theirs):
    """`ours` in place of `theirs`, past the probe."""
    switch("apply", lambda original, x, function: ours(x) if function is theirs else original())
    with mylib.accelerate(check=True) as handle:
        return core().apply(torch.ones(2, requires_grad=True), theirs), handle


@pytest.mark.parametrize(
    ("ours", "theirs", "detail"),
    [
        (lambda x: [x], lambda x: [x, x], "1 items where the original gives 2"),
        (lambda x: (x, None), lambda x: (x, x), "[1]: NoneType where the original gives Tensor"),
        (lambda x: {"count": 3}, lambda x: {"count": 4}, "['count']: 3 where the original gives 4"),
        (lambda x: {"a": 3}, lambda x: {"b": 3}, "keys ['a'] where the original gives ['b']"),
        (lambda x: [0.5], lambda x: [0.51], "[0]: 0.5 where the original gives 0.51"),
        (lambda x: np.arange(2), lambda x: np.ones(2, int), "1 of 2 indices differ"),
        (lambda x: None, lambda x: [x.data.zero_(), None][1], "arguments['x']: 2 of 2 values differ, by up to 1"),
    ],
)
def test_check_sees_into_any_result(ours, theirs, detail):
    with pytest.warns(DifferenceWarning):
        _, handle = checked(ours, theirs)
    assert [difference.detail for difference in handle.differences] == [detail]


def test_check_accepts_any_equal_result():
    def result(x):
        return None, 3, "text", 0.1, {"boxes": [x + 1, np.ones(2)]}, x.shape

    assert "Differences (0 in 1 compared calls)" in checked(result, lambda x: result(x))[1].report()


def test_check_sees_a_gradient_inside_a_tuple():
    (_, doubled), handle = checked(lambda x: (x.sum(), WrongSlope.apply(x)), lambda x: (x.sum(), 2 * x))
    with pytest.warns(DifferenceWarning, match="by up to 98"):
        doubled.sum().backward()
    assert [difference.function for difference in handle.differences] == ["apply backward"]


def test_check_applies_a_function_that_works_in_place_once():
    replaces("toy.core", "scale_", lambda sample, owner: [{"x": sample.rand(2)}])(lambda original, x: x.add_(x))
    leaf = torch.ones(2, requires_grad=True)
    with mylib.accelerate(check=True) as handle:
        x = leaf + 0
        core().scale_(x).sum().backward()
    assert_close((x.detach(), leaf.grad), (torch.full((2,), 2.0),) * 2)
    assert "Differences (0 in 2 compared calls)" in handle.report()


def test_a_copy_of_a_handle_holds_nothing():
    switch_scale()
    handle = mylib.accelerate()
    for duplicate in (copy.deepcopy(handle), pickle.loads(pickle.dumps(handle))):
        duplicate.undo()
    core().scale(torch.ones(1))
    handle.undo()
    core().scale(torch.ones(1))
    assert handle.calls == {"scale": 1}
