"""Recurrent, against a Python loop."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from mylib import _torch
from mylib import layers as L


class Step(nn.Module):
    """A step given as a function of (self, x, state), with the named parts as its own."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, state):
        return self.function(self, x, state)


class GRU(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.cell, self.dropout, self.head = nn.GRUCell(3, 4), nn.Dropout(dropout), nn.Linear(4, 2)

    def forward(self, x, h):
        h = self.cell(self.dropout(x), h)
        return self.head(self.dropout(h)), h


def loop(step, reverse=False):
    def run(sequence, state):
        outputs = dict.fromkeys(range(len(tree_leaves(sequence)[0])))
        for t in reversed(outputs) if reverse else outputs:
            outputs[t], state = step(tree_map(lambda s, t=t: s[t], sequence), state)
        return tree_map(lambda *ys: torch.stack(ys), *outputs.values()), state

    return run


def outcome(run, step, *inputs, pick=lambda results: results):
    """Results, gradients, and the next random number."""
    torch.manual_seed(1)
    results = run(*inputs)
    loss = sum(tensor.float().sin().sum() for tensor in tree_leaves(pick(results)))
    sources = [tensor for tensor in (*step.parameters(), *tree_leaves(inputs)) if tensor.requires_grad]
    torch.rand(1)
    return results, torch.autograd.grad(loss, sources, allow_unused=True), torch.rand(1)


def assert_equals_loop(layer, *inputs, run=None, **options):
    expected = outcome(loop(layer.step, layer.reverse), layer.step, *inputs, **options)
    assert_close(outcome(layer if run is None else run, layer.step, *inputs, **options), expected)


def gru_inputs(length=5, requires_grad=True):
    return torch.randn(length, 2, 3, requires_grad=requires_grad), torch.randn(2, 4, requires_grad=requires_grad)


@pytest.fixture(scope="module")
def shared_layer():
    return L.Recurrent(GRU(dropout=0.3))


@given(st.integers(1, 9), st.lists(st.booleans(), min_size=5, max_size=5), st.sampled_from([0, 1, slice(2)]))
def test_it_equals_the_loop(shared_layer, length, flags, used):
    shared_layer.reverse, shared_layer.recompute, training, x_needs_grad, h_needs_grad = flags
    x, h = gru_inputs(length, requires_grad=False)
    inputs = x.requires_grad_(x_needs_grad), h.requires_grad_(h_needs_grad)
    assert_equals_loop(shared_layer.train(training), *inputs, pick=lambda results: results[used])


def lstm(self, x, state):
    (values, mask), (h, c, count) = x, state
    h, c = self.cell(values * mask[:, None], (h, c))
    return (h, h.argmax(1)), (h, c, count + 1)


def in_place(self, x, h):
    h = h * 1
    h += self.linear(x).relu_()
    return h, h


def delay(self, x, state):
    return state[2] * 2, (self.linear(x), state[0], state[1])


STEPS = {
    "tuples": lambda: (
        Step(lstm, cell=nn.LSTMCell(3, 4)),
        (torch.randn(5, 2, 3, requires_grad=True), torch.rand(5, 2) > 0.3),
        (torch.zeros(2, 4), torch.zeros(2, 4), torch.tensor(0)),
    ),
    "in place": lambda: (Step(in_place, linear=nn.Linear(3, 4)), *gru_inputs()),
    "delay line": lambda: (Step(delay, linear=nn.Linear(3, 4)), torch.randn(6, 2, 3), (torch.ones(2, 4),) * 3),
    "no parameters": lambda: (Step(lambda _, x, h: (x, h)), *gru_inputs()),
    "no state": lambda: (Step(lambda s, x, h: (s.linear(x), h), linear=nn.Linear(3, 4)), torch.randn(4, 3), ()),
    "detached state": lambda: (Step(lambda s, x, h: s.gru(x, h.detach()), gru=GRU()), *gru_inputs()),
    "parameter as result": lambda: (
        Step(lambda s, x, h: (h * x, s.p), p=nn.Parameter(torch.randn(3))),
        *[torch.randn(4, 3), torch.randn(3)],
    ),
    "unused draw": lambda: (Step(lambda _, x, h: ((torch.rand(3), x * torch.rand(3))[1], h)), *gru_inputs()),
    "selection": lambda: (Step(lambda _, x, h: (x[x > 0].sum(), h * x[x < 0].exp().sum())), *gru_inputs()),
    "frozen norm": lambda: (
        Step(lambda s, x, h: (h, s.norm(h) * x.sum()), norm=nn.BatchNorm1d(4).eval()),
        *gru_inputs(),
    ),
    "keys in another order": lambda: (
        Step(lambda _, x, h: (x, ({"b": h[0]["a"], "a": h[0]["b"] * x},))),
        torch.randn(4, 3, requires_grad=True),
        ({"a": torch.randn(3), "b": torch.randn(3)},),
    ),
    "pruned": lambda: (Step(in_place, linear=prune.l1_unstructured(nn.Linear(3, 4), "weight", 0.5)), *gru_inputs()),
    "strided": lambda: (GRU(), torch.randn(3, 2, 5, requires_grad=True).permute(2, 1, 0), torch.ones(1).expand(2, 4)),
}


@pytest.mark.parametrize("case", STEPS)
def test_steps_of_every_kind(case):
    step, sequence, state = STEPS[case]()
    layer = L.Recurrent(step)
    for layer.recompute in (False, True):
        assert_equals_loop(layer, sequence, state)


def test_dropout_draws_in_the_order_of_memory_as_in_the_loop():
    def convolve(self, x, h):
        h = self.dropout(self.conv(self.dropout(x)) + self.dropout(h))
        return h, h

    step = Step(convolve, conv=nn.Conv2d(3, 3, 3, padding=1), dropout=nn.Dropout()).to(
        memory_format=torch.channels_last
    )
    layer, h = L.Recurrent(step.double()), torch.randn(2, 4, 4, 3).double().permute(0, 3, 1, 2).requires_grad_()
    for length in (2, 3):
        assert_equals_loop(layer, torch.randn(2, length, 4, 4, 3).double().permute(1, 0, 4, 2, 3).requires_grad_(), h)
    assert len(layer._graphs) == 1


def test_shared_submodules_and_weights():
    a, b = nn.Linear(4, 4), nn.Linear(4, 4)
    weight = b.weight = a.weight
    assert_equals_loop(L.Recurrent(Step(lambda s, x, h: (x, s.a(s.b(s.c(h)))), a=a, b=b, c=a)), *gru_inputs())
    assert a.weight is b.weight is weight


def test_an_unused_output_does_not_poison_gradients():
    step = Step(lambda s, x, h: ((0 * h).sqrt(), s.cell(x, h)), cell=nn.GRUCell(3, 4))
    assert_equals_loop(L.Recurrent(step), *gru_inputs(), pick=lambda results: results[1])


def test_a_step_may_contain_another_recurrent():
    def outer(inner):
        return Step(lambda s, x, h: inner(x, h.tanh()), gru=gru)

    gru = GRU(dropout=0.2)
    inputs = torch.randn(4, 3, 2, 3, requires_grad=True), torch.randn(2, 4)
    expected = outcome(loop(outer(loop(gru, reverse=True))), gru, *inputs)
    layer = L.Recurrent(outer(L.Recurrent(gru, reverse=True)))
    for layer.recompute in (False, True):
        assert_close(outcome(layer, gru, *inputs), expected)


def test_a_new_length_traces_nothing_but_a_new_setting_does():
    def counting(self, x, h):
        self.calls += 1
        return self.gru(x, h)

    layer = L.Recurrent(Step(counting, gru=GRU(dropout=0.5), calls=0))
    assert_equals_loop(layer, *gru_inputs(2))
    calls = layer.step.calls
    for length in (1, 7, 50):
        layer(*gru_inputs(length))[0].sum().backward()
    assert layer.step.calls == calls
    layer.step.gru.dropout.p = 0.1
    layer.step.gru.head.weight = nn.Parameter(torch.randn(2, 4))
    assert_equals_loop(layer, *gru_inputs())


CHANGES = {
    "list": ([1.0], lambda k: k[0], lambda s: s.k.insert(0, 0.5)),
    "dict": ({"t": [1.0]}, lambda k: k["t"][0], lambda s: s.k.update(t=[0.5])),
    "configuration": (SimpleNamespace(t=1.0), lambda k: k.t, lambda s: setattr(s.k, "t", 0.5)),
    "numpy scalar": (np.float32(1), float, lambda s: setattr(s, "k", np.float32(0.5))),
    "numpy array": (np.ones(2), lambda k: float(k[1]), lambda s: s.k.fill(0.5)),
    "tensor in a list": ([torch.ones(4)], lambda k: k[0], lambda s: s.k.insert(0, s.k.pop() / 2)),
    "hook": (1.0, float, lambda s: s.cell.register_forward_hook(lambda module, args, h: h / 2)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_changed_setting_takes_effect_wherever_it_is_kept(case):
    value, read, change = CHANGES[case]
    step = Step(lambda s, x, h: (x, s.cell(x, h) * read(s.k)), cell=nn.GRUCell(3, 4), k=copy.deepcopy(value))
    layer = L.Recurrent(step)
    for _ in range(2):
        assert_equals_loop(layer, *gru_inputs())
    change(step)
    assert_equals_loop(layer, *gru_inputs())
    assert len(layer._graphs) == 2


def with_one_mask(self, x, h):
    if self.kept is None:
        self.kept = torch.rand_like(h)
    return x, self.cell(x, h * self.kept)


def with_last_state(self, x, h):
    self.kept = self.cell(x, h)
    return x, self.kept


def with_lazy_weights(self, x, h):
    return self.lazy(h), self.cell(x, h)


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("function", [with_one_mask, with_last_state, with_lazy_weights])
def test_a_step_may_give_itself_tensors_on_its_first_call(function, length):
    def make():
        torch.manual_seed(2)
        lazy = nn.LazyLinear(2) if function is with_lazy_weights else None
        return Step(function, cell=nn.GRUCell(3, 4), kept=None, lazy=lazy)

    layer, twin, inputs = L.Recurrent(make(), reverse=True), make(), gru_inputs(length)
    for _ in range(2):
        assert_close(outcome(layer, layer.step, *inputs), outcome(loop(twin, reverse=True), twin, *inputs))
    assert layer.step.kept is None or type(layer.step.kept) is torch.Tensor


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot trace a generator")
def test_recompute_replays_a_generator_of_the_step():
    generator = torch.Generator()
    step = Step(lambda s, x, h: (x, s.cell(x, h) * torch.rand(4, generator=generator)), cell=nn.GRUCell(3, 4))
    inputs, found = gru_inputs(), []
    for run in (L.Recurrent(step, recompute=True), loop(step)):
        generator.manual_seed(0)
        found.append((outcome(run, step, *inputs), generator.get_state()))
    assert_close(*found)


def test_anomaly_detection_and_vectorised_jacobians():
    layer, inputs = L.Recurrent(GRU()), gru_inputs()
    with torch.autograd.set_detect_anomaly(True):
        assert_equals_loop(layer, *inputs)
        assert torch.is_anomaly_check_nan_enabled()
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(layer, inputs, vectorize=True), jacobian(loop(layer.step), inputs))


def test_gradients_that_nobody_needs_are_not_computed():
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func in (torch.ops.aten.mm.default, torch.ops.aten.addmm_.default)
            return func(*args, **(kwargs or {}))

    def products(needs_grad):
        outputs, _ = layer(*gru_inputs(10, needs_grad))
        with Products() as mode:
            outputs.sum().backward()
        return mode.count

    layer = L.Recurrent(GRU())
    assert products(needs_grad=True) == 60
    layer.step.cell.requires_grad_(False)
    assert products(needs_grad=False) == 10


def test_recompute_keeps_only_the_states():
    layer, (x, h), saved = L.Recurrent(GRU(), recompute=True), gru_inputs(20), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x, h)
    assert sum(t.numel() for t in saved) == sum(t.numel() for t in (x, h, *layer.parameters())) + 20 * h.numel()


def test_length_zero_gives_empty_outputs_and_the_given_state():
    layer, (x, h) = L.Recurrent(GRU()), gru_inputs(0)
    outputs, state = layer(x, h)
    assert outputs.shape == (0, 2, 2)
    assert state is h
    outputs.sum().backward()
    assert not layer.step.head.weight.grad.any()


def test_second_derivatives_and_function_transforms():
    def curvature(run):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(run(x, h)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, h, *layer.parameters()])

    layer, (x, h) = L.Recurrent(GRU(dropout=0.2)), gru_inputs()
    assert_close(curvature(layer), curvature(loop(layer.step)))
    layer.eval()
    assert_close(torch.func.jacrev(layer)(x, h), torch.func.jacrev(loop(layer.step))(x, h))


def test_inference_mode_then_training_then_copies():
    layer, inputs = L.Recurrent(GRU()), gru_inputs()
    with torch.inference_mode():
        assert_close(layer(*inputs), loop(layer.step)(*inputs))
    for form in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_equals_loop(form, *inputs)


@pytest.mark.parametrize("reverse", [False, True])
def test_autocast_may_change_the_dtype_of_the_state(reverse):
    step = Step(lambda s, x, h: (s.a(x), torch.tanh(s.a(x) + s.b(h))), a=nn.Linear(3, 4), b=nn.Linear(4, 4))
    layer, inputs = L.Recurrent(step, reverse=reverse), gru_inputs()
    got, expected = (outcome(torch.autocast("cpu")(run), step, *inputs) for run in (layer, loop(step, reverse)))
    assert got[0][1].dtype == torch.bfloat16
    assert_close(got[0], expected[0])
    assert_close(got[1], expected[1], rtol=0.03, atol=0.03)  # sums of five bfloat16 terms


@pytest.mark.inductor
def test_compiled_steps_are_compiled_once_each(monkeypatch):
    compiled, inductor = [], _torch.inductor_compile
    monkeypatch.setattr(_torch, "inductor_compile", lambda *args: compiled.append(args) or inductor(*args))
    layer = L.Recurrent(GRU(dropout=0.3), compile=True)
    for length, layer.recompute in [(3, False), (1, False), (8, True)]:
        assert_equals_loop(layer, *gru_inputs(length))
    assert len(compiled) == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_outer_compile_unrolls_only_for_a_full_graph(fullgraph):
    def backend(module, inputs):
        cells.extend(node for node in module.graph.nodes if "gru_cell" in str(node.target))
        return module

    torch.compiler.reset()
    layer, cells = L.Recurrent(GRU(), reverse=True), []
    run = torch.compile(lambda x, h: layer(x + 0, h), backend=backend, fullgraph=fullgraph)
    assert_equals_loop(layer, *gru_inputs(3), run=run)
    assert len(cells) == (3 if fullgraph else 0)


def test_a_program_as_the_step_of_another():
    with L.Program() as inner:
        x, h = L.data("x", [None, 3]), L.data("h", [None, 4])
        h = L.fc([x, h], 4, act="tanh", name="cell")
    step = inner.module(2 * h, h)
    with L.Program() as program:
        state = L.data("state", [None, 4])
        outputs, last = L.recurrent(step, L.data("fixed", [3, None, 3]), state, reverse=True, name="rnn")
        free, _ = L.Recurrent(step)(L.data("free", [None, None, 3]), state)
        loss, free_loss = L.mean(outputs) + L.mean(last), L.mean(free)
    assert (outputs.shape, free.shape) == ((3, None, 4), (None, None, 4))
    x, h = gru_inputs(3, requires_grad=False)
    expected = sum(result.mean() for result in loop(step, reverse=True)(x, h))
    gradients = torch.autograd.grad(expected, list(step.parameters()))
    names = [f"rnn.step.{name}" for name, _ in step.named_parameters()]
    assert_close(program.backward(loss)(h, x), (expected, dict(zip(names, gradients, strict=True))))
    model = program.module(loss)
    for form in (model, pickle.loads(pickle.dumps(model)), torch.export.export(model, (h, x)).module()):
        assert_close(form(h, x), expected)
    assert_close(program.module(free)(h, x), loop(step)(x, h)[0])
    with pytest.raises(ValueError, match="fixed length"):
        program.backward(free_loss)


def with_buffer(function):
    step = Step(function)
    step.register_buffer("total", torch.zeros(()))
    return step


OUTSIDE = torch.ones(4, requires_grad=True)
BAD_STEPS = [
    (Step(lambda _, x, h: (x, h if x.sum() > 0 else -h)), "cannot be traced"),
    (Step(lambda _, x, h: (torch.from_numpy(x.detach().numpy()), h)), "cannot be traced"),
    (Step(lambda s, x, h: (x, s.norm(h)), norm=nn.BatchNorm1d(4)), "updates its buffer 'norm"),
    (with_buffer(lambda s, x, h: (s.total.add_(1) * x, h)), "updates its buffer 'total'"),
    (with_buffer(lambda s, x, h: (setattr(s, "total", s.total + 1) or x, h)), "updates its buffer 'total'"),
    (Step(lambda _, x, h: (x, h[:1])), r"turns \[\[2, 4\]\] into \[\[1, 4\]\]"),
    (Step(lambda _, x, h: (x, (h, h))), "state must keep its shape"),
    (Step(lambda _, x, h: (x[x > 0], h)), "must not depend on the data"),
    (Step(lambda _, x, h: h), "must return a pair.*one tensor"),
    (Step(lambda s, x, h: (setattr(s, "t", s.t + 1) or x * s.t, h), t=0), r"changes and uses \['t'\]"),
    (
        Step(lambda s, x, h: (x, setattr(s, "m", h if s.m is None else s.m + h) or s.m), m=None),
        "updates its buffer 'm'",
    ),
    (Step(lambda _, x, h: (x, h * OUTSIDE)), "not one of its own"),
    (Step(lambda _, x, h: (x, checkpoint(nn.Dropout(), h, use_reentrant=False))), "checkpoint around random numbers"),
]


@pytest.mark.parametrize(("step", "message"), BAD_STEPS)
def test_bad_steps_are_named_and_left_untouched(step, message):
    before = copy.deepcopy(step.state_dict())
    with pytest.raises(ValueError, match=message):
        L.Recurrent(step)(*gru_inputs())
    assert_close(step.state_dict(), before)


def test_a_step_that_contains_its_own_recurrent():
    as_child = L.Recurrent(Step(lambda s, x, h: s.layer(x, h)))
    as_child.step.layer = as_child
    by_closure = L.Recurrent(Step(lambda _, x, h: by_closure(x, h)))
    for layer in (as_child, by_closure):
        with pytest.raises(ValueError, match="contains its own Recurrent"):
            layer(*gru_inputs())


def test_bad_arguments_are_named():
    layer, (x, h) = L.Recurrent(GRU()), gru_inputs()
    with pytest.raises(ValueError, match=r"equal lengths, got \[5, 4\]"):
        layer((x, x[1:]), h)
    with pytest.raises(ValueError, match="needs a first dimension"):
        layer(x.sum(), h)
    with pytest.raises(TypeError, match="state must be a tensor"):
        layer(x, None)
    with pytest.raises(TypeError, match=r"step must be an nn.Module"):
        L.Recurrent(torch.add)


@pytest.mark.parametrize("recompute", [False, True])
def test_one_trace_serves_every_batch_size(recompute):
    layer = L.Recurrent(GRU(dropout=0.3), recompute=recompute)
    for batch in (5, 4, 3, *range(2, 40, 5), 5):  # 3 and 4 are sizes of the features too
        assert_equals_loop(layer, torch.randn(3, batch, 3, requires_grad=True), torch.randn(batch, 4))
    assert len(layer._graphs) == 2  # the first size has a quicker one to itself
    for batch in (1, 0):
        assert_equals_loop(layer, torch.randn(3, batch, 3, requires_grad=True), torch.randn(batch, 4))
    assert layer(torch.randn(0, 9, 3), torch.randn(9, 4))[0].shape == (0, 9, 2)


USES_OF_THE_BATCH_SIZE = {
    "a factor": lambda _, x, h: (x.reshape(x.shape[0] * 3) / x.shape[0], h * x.shape[0] ** -0.5),
    "a branch": lambda _, x, h: (x * 2 if x.shape[0] > 4 else x, h + x.mean()),
    "a Python number": lambda _, x, h: (x * len(x), h + sum(x.unbind()).sum()),
    "a factory": lambda _, x, h: (torch.cat([x, torch.ones(x.shape[0], 1)], 1), h + torch.arange(x.shape[0])[:, None]),
    "an unused output": lambda _, x, h: (x.repeat(2, 1), (h.T.contiguous() * x.sum()).T),
}


@pytest.mark.parametrize("use", USES_OF_THE_BATCH_SIZE)
def test_a_step_may_use_the_batch_size(use):
    layer = L.Recurrent(Step(USES_OF_THE_BATCH_SIZE[use]))
    for batch in (2, 3, 4, 6):
        inputs = torch.randn(3, batch, 3, requires_grad=True), torch.randn(4, batch).T.requires_grad_()
        assert_equals_loop(layer, *inputs)
        assert_equals_loop(layer, *inputs, pick=lambda results: results[1])


@pytest.mark.inductor
def test_a_compiled_step_serves_every_batch_size():
    layer = L.Recurrent(
        Step(lambda s, x, h: (h, (h * s.gain + x).tanh()), gain=nn.Parameter(torch.randn(3))), compile=True
    )
    for batch, stance in [(2, "default"), (5, "default"), (7, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_equals_loop(layer, torch.randn(3, batch, 3), torch.randn(batch, 3))


def one_lstm_step(self, x, state):
    y, state = self.lstm(x[None], state)
    return y[0], state


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch gives a traced LSTM's state the wrong shape")
@pytest.mark.parametrize("x_needs_grad", [False, True])
def test_a_step_with_an_lstm_trains(x_needs_grad):
    layer = L.Recurrent(Step(one_lstm_step, lstm=nn.LSTM(3, 4, num_layers=2)))
    for batch in (2, 5, 6):
        state = torch.zeros(2, batch, 4), torch.zeros(2, batch, 4)
        assert_equals_loop(layer, torch.randn(3, batch, 3, requires_grad=x_needs_grad), state)
