"""How functions are found, switched, probed and checked, on a small library that the tests make up."""

import copy
import importlib
import inspect
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import toy_library
from support.toy_library import core, switch, switch_scale
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mylib
from mylib import _torch
from mylib.compat import DifferenceWarning, OutOfReachWarning
from mylib.compat.checking._setting import converted, kinds_in
from mylib.compat.clients import Correction, replaces, require


@pytest.fixture(autouse=True)
def library(tmp_path):
    with toy_library.installed_in(tmp_path):
        yield


def test_a_library_is_switched_when_it_is_imported_and_not_after_undo():
    switch_scale()
    finders = list(sys.meta_path)
    with mylib.accelerate() as handle:
        assert "toy" not in sys.modules and "toy" in handle.report().partition("on import")[2]
        from toy.user import scale

        assert scale(torch.ones(1), by=3).item() == 3
        assert "toy: scale" in handle.report().partition("Switched to mylib")[2]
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


def test_calls_that_are_declined_or_refused_go_to_the_original():
    switch_scale()
    with mylib.accelerate() as handle:
        assert core().scale(torch.ones(1), -1).item() == -1
        assert core().scale(np.ones(1)) == 2
        assert core().scale(torch.ones(1, device="meta")).is_meta
        assert "mul" in torch.fx.symbolic_trace(lambda x: core().scale(x)).code
    assert not handle.calls
    left = handle.report().partition("Left to the original")[2]
    for line in ("scale, for a factor under 0: 1 call", "for an array", "tensors on meta", "is traced"):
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
    with pytest.warns(OutOfReachWarning, match="toy.core"), mylib.accelerate() as handle:
        assert core().scale(torch.ones(1)).item() == 2
    unreached, _, switched = handle.report().partition("Out of reach")[2].partition("Switched")
    assert not handle.calls and "toy" not in switched
    assert reason in unreached and "toy.core.absent: this version lacks it" in unreached


def test_a_probe_runs_once_for_each_setting():
    seen = []

    def helper(original, x, by):
        seen.append((len(x), x.dtype, torch.is_autocast_enabled("cpu")))
        return by * x

    switch("helper", helper)
    for _ in range(2):
        with mylib.accelerate():
            core().helper(torch.ones(1))
            with torch.autocast("cpu"):
                core().helper(torch.ones(1).bfloat16())
    plain, mixed = (torch.float32, False), (torch.bfloat16, True)
    probed = [(3, *plain)] * 2 + [(1, *plain)] + [(3, *mixed)] * 2 + [(1, *mixed)]  # its values, then its gradients
    assert seen == [*probed, (1, *plain), (1, *mixed)]


@pytest.mark.parametrize("wrong", [lambda x: 2 * x.float(), lambda x: 3 * x], ids=["dtype", "values"])
def test_a_probe_that_fails_in_one_dtype_costs_only_that(wrong):
    switch("through_helper", lambda original, x: wrong(x) if x.dtype == torch.bfloat16 else 2 * x)
    with mylib.accelerate() as handle, pytest.warns(OutOfReachWarning, match="for bfloat16, this version gives other"):
        for x in (torch.ones(1).bfloat16(), torch.ones(1)):
            assert_close(core().through_helper(x), 2 * x)
    assert handle.calls == {"through_helper": 1}


def test_a_probe_takes_the_devices_and_dtypes_of_the_call():
    def call(boxes, sizes, masks, scores):
        return {"targets": [{"boxes": boxes}], "sizes": sizes, "outputs": SimpleNamespace(masks=masks, scores=scores)}

    meta, binary = torch.empty(1, device="meta"), torch.ones(2)
    kinds = kinds_in(call(meta.half(), torch.ones(1).int(), meta.bool(), meta.byte()))
    probe = call(torch.rand(2), torch.ones(1).long(), binary, binary / 2) | {"other": binary}
    found = [(dtype, device.type) for _, dtype, device in kinds_in(converted(probe, kinds, cast=True))]
    assert found == [(torch.half, "meta"), (torch.int32, "cpu"), (torch.bool, "meta")] + [(torch.float32, "meta")] * 2


def test_both_sides_draw_the_same_random_numbers():
    def noisy(x):
        return x * torch.rand(2)

    expected = noisy(torch.ones(2)), torch.rand(1)
    torch.manual_seed(0)
    result, handle = checked(lambda x: noisy(x), noisy)
    result.sum().backward()
    assert_close((result, torch.rand(1)), expected)
    assert "Differences (0 in 2 compared calls)" in handle.report()


def failing(error):
    def fail(x):
        raise error

    return fail


@pytest.mark.parametrize(
    "fault", [failing(AttributeError("slip")), lambda x: torch.slip, failing(AssertionError("slip"))]
)
def test_a_fault_of_mylibs_is_raised(fault):
    with pytest.raises((AttributeError, AssertionError), match="slip"):
        checked(fault, lambda x: x)


@pytest.mark.parametrize("fault", [lambda x: x.view(7), lambda x: x.tolist().dim(), lambda x: {}["key"]])
def test_an_argument_that_was_not_foreseen_is_warned_of(fault):
    with pytest.warns(RuntimeWarning, match="mylib failed in place of apply"):
        assert checked(fault, lambda x: 5)[0] == 5


@pytest.mark.filterwarnings("error")
def test_bad_input_has_the_librarys_own_error():
    with pytest.raises(ZeroDivisionError):
        checked(failing(AttributeError()), lambda x: 1 / 0)


@pytest.mark.filterwarnings("error")
def test_what_an_operator_refuses_goes_quietly_to_the_original():
    result, handle = checked(lambda x: mylib.ops.nms(x, x, 0.5), lambda x: 5)
    assert result == 5 and "apply, on ValueError: nms: " in handle.report()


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
    assert "toy.core" not in handle.report() and not handle.differences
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


def checked(ours, theirs, dtype=torch.float32, **options):
    """`ours` in place of `theirs`, past the probe."""
    switch("apply", lambda original, x, function: ours(x) if function is theirs else original(), keeps=["*"], **options)
    with mylib.accelerate(check=True) as handle:
        return core().apply(torch.ones(2, dtype=dtype, requires_grad=True), theirs), handle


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


def long_sum(x):
    """In 16 bits it stalls at 256."""
    return sum([x] * 400)


@pytest.mark.parametrize(
    ("ours", "is_right"),
    [(long_sum, True), (lambda x: 400 * x, True), (lambda x: 330 * x, False), (lambda x: 400 * x.float(), False)],
)
@pytest.mark.filterwarnings("ignore::mylib.compat.DifferenceWarning")
def test_in_16_bits_mylib_may_round_as_the_original_does_or_be_more_exact(ours, is_right):
    result, handle = checked(ours, lambda x: long_sum(x), torch.bfloat16)
    result.sum().backward()
    assert bool(handle.differences) != is_right


def test_gradients_are_compared_under_the_autocast_of_their_call():
    weight = torch.full((2, 2), 1.003)
    with torch.autocast("cpu"):
        result, handle = checked(lambda x: x @ weight, lambda x: x[None].mm(weight)[0])
    result.sum().backward()
    assert "Differences (0 in 2 compared calls)" in handle.report()


def one_more(original, x, function):
    return original(x=x + 1)


@pytest.mark.parametrize(
    ("corrects", "corrected"),
    [
        ([Correction("short", lambda call: len(call["x"]) == 2)], True),
        ([Correction("other", bool, lambda original, **_: original()), Correction("short", bool, one_more)], True),
        ([Correction("short", lambda call: len(call["x"]) == 3)], False),
        ([Correction("short", bool, lambda original, x, function: x + 2)], False),
    ],
)
@pytest.mark.filterwarnings("ignore::mylib.compat.DifferenceWarning")
def test_a_listed_correction_is_no_difference(corrects, corrected):
    _, handle = checked(lambda x: x + 1, lambda x: x, corrects=corrects)
    assert (handle.corrections, len(handle.differences)) == (({"apply, short": 1}, 0) if corrected else ({}, 1))
    assert ("Corrections of the original:\n  apply, short: 1 call" in handle.report()) == corrected


def test_results_that_are_equally_right_are_compared_in_one_form():
    _, handle = checked(lambda x: [2, 1], lambda x: [1, 2], compared_as=lambda result, call: sorted(result))
    assert "Differences (0 in 1 compared calls)" in handle.report()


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
