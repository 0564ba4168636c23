"""Declaring a program, and the modules cut from it."""

import copy
import inspect
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import torchscript
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from mylib import layers as L


@pytest.fixture
def program():
    with L.Program() as program:
        yield program


def classifier():
    with L.Program() as program:
        image = L.data("image", [None, 3, None, None])
        label = L.data("label", [None], dtype=torch.int64)
        features = L.conv2d(image, 4, 3, stride=2, padding=1, act="relu", name="conv").mean((2, 3))
        logits = L.fc(features, 5, name="head")
        loss = L.mean(L.cross_entropy(logits, label))
    return program, logits, loss


def test_shapes_and_dtypes_are_known_line_by_line(program):
    x = L.data("x", [None, 3, 9, None], dtype=torch.float64)
    y = L.conv2d(x, 4, 3, stride=2)
    assert (y.shape, y.dtype, y.dim(), y.size(1)) == ((None, 4, 4, None), torch.float64, 4, 4)
    assert repr(y) == "Variable('conv2d_0', float64[None, 4, 4, None])"
    assert str((y > 0).shape) == "(None, 4, 4, None)"
    assert (y > 0).dtype == torch.bool


def test_fc_gives_each_input_a_weight_and_sums(program):
    a, b = L.data("a", [None, 2, 3, 4]), L.data("b", [None, 2, 5])
    ones = L.ParamAttr(initializer=nn.init.ones_)
    model = program.module(L.fc([a, b], 6, num_flatten_dims=2, bias_attr=ones, act="tanh", name="fc"))
    a, b, p = torch.randn(7, 2, 3, 4), torch.randn(7, 2, 5), dict(model.named_parameters())
    assert set(p) == {"fc.weight_0", "fc.weight_1", "fc.bias"}
    assert_close(model(a, b), torch.tanh(a.reshape(7, 2, 12) @ p["fc.weight_0"].T + b @ p["fc.weight_1"].T + 1))


def test_conv2d_of_several_inputs_is_that_of_their_concatenation(program):
    a, b = L.data("a", [None, 2, None, None]), L.data("b", [None, 3, None, None])
    model = program.module(L.conv2d([a, b], 4, (3, 1), 2, (1, 0), param_attr=["u", "v"], bias_attr=False))
    a, b = torch.randn(2, 2, 7, 6), torch.randn(2, 3, 7, 6)
    assert_close(model(a, b), F.conv2d(torch.cat([a, b], 1), torch.cat([model.u, model.v], 1), None, 2, (1, 0)))


def test_one_name_is_one_parameter(program):
    x = L.data("x", [None, 3])
    y = L.fc(L.fc(x, 3, param_attr="w", bias_attr=False), 3, param_attr=L.ParamAttr("w"), bias_attr=False)
    L.fc(y, 2, param_attr=L.ParamAttr("fixed", trainable=False), bias_attr=False)
    assert {name: p.requires_grad for name, p in program.named_parameters()} == {"w": True, "fixed": False}
    model, x = program.module(y), torch.randn(4, 3)
    assert_close(model(x), x @ model.w.T @ model.w.T)


def test_variables_take_torch_functions_arithmetic_and_modules(program):
    norm, scale = nn.LayerNorm(6), torch.rand(6)

    def formula(x):
        left, right = x.chunk(2, dim=1)
        y = torch.cat([1 - left, right**2 / 3], 1).reshape(x.shape[0], -1)
        return {"y": scale * norm(y), "best": (y.max(dim=1).indices, -y.T[0])}

    model, x = program.module(formula(L.data("x", [None, 2, 3]))), torch.randn(5, 2, 3)
    assert_close(model(x), formula(x))
    assert set(model.parameters()) == set(norm.parameters())


def test_an_applied_module_stays_whole(program):
    block = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout())
    twin, lstm = copy.deepcopy(block), nn.LSTM(4, 2)
    outputs, _ = L.apply(lstm, L.apply(block, L.data("x", [None, 3]), name="block").expand(2, -1, -1))
    loss, x = L.mean(outputs), torch.randn(5, 3)
    model, step = program.module(loss), program.backward(loss)
    assert outputs.shape == (2, None, 2)
    for training in (True, False):
        model.train(training)
        torch.manual_seed(1)
        value, gradients = step(x)
        torch.manual_seed(1)
        expected = lstm(twin.train(training)(x).expand(2, -1, -1))[0].mean()
        assert_close((value, gradients["block.0.weight"]), (expected, *torch.autograd.grad(expected, twin[0].weight)))
        assert_close(block.state_dict(), twin.state_dict())
    assert_close(model(x), expected)


def test_declaring_leaves_no_fake_tensor_in_a_cache(program):
    class Cached(nn.Module):
        ramp = None

        def forward(self, x):
            if self.ramp is None:
                self.ramp = torch.arange(2.0)
            return x * self.ramp

    cached, x = Cached(), torch.randn(3, 2)
    loss = L.mean(L.apply(cached, L.fc(L.data("x", [None, 2]), 2)))
    step = program.backward(loss)
    assert cached.ramp is None
    assert_close(step(x)[0], program.module(loss)(x))


def test_constants_and_devices_follow_a_module(program):
    x, mixing = L.data("x", [None, 3]), torch.ones(2, 2)
    loss = L.mean(L.fc(x, 2) @ mixing + torch.ones(2, device=x.device))
    assert x.device.type == "cpu" and x.device == torch.device("cpu")
    step, model, x = program.backward(loss), program.module(loss).double(), torch.randn(4, 3).double()
    assert_close(step(x)[0], model(x))
    assert_close(program.module(loss)(x), model(x))
    assert mixing.dtype == torch.float32
    assert copy.deepcopy(model).to("meta")(x.to("meta")).is_meta


def test_numpy_numbers_named_padding_and_an_initializer_that_returns(program):
    x = L.data("x", [None, 1, 4, 5]) * np.float32(2) / np.sqrt(4)
    y = L.conv2d(x, np.int64(1), 3, padding="same", param_attr=L.ParamAttr(initializer=torch.ones_like))
    x = torch.randn(2, 1, 4, 5)
    assert_close(program.module(y.sum(np.int64(1)))(x), F.conv2d(x, torch.ones(1, 1, 3, 3), padding=1)[:, 0])


def test_a_free_size_can_match_one_derived_from_another(program):
    image, label = L.data("image", [None, 3, None, None]), L.data("label", [None, None, None], dtype=torch.int64)
    cost = L.cross_entropy(L.conv2d(image, 4, 3, stride=2), label)
    assert cost.shape == (None, None, None)
    data = torch.randn(2, 3, 9, 13), torch.randint(4, (2, 4, 6))
    assert_close(program.backward(L.mean(cost))(*data)[0], program.module(cost)(*data).mean())


@pytest.mark.parametrize("kept", [1, 2])
def test_cross_entropy_uses_the_logits_behind_a_softmax(program, kept):
    x, label = L.data("x", [None] * kept + [3]), L.data("label", [None] * kept, dtype=torch.int64)
    probabilities = L.fc(x, 4, num_flatten_dims=kept, act="softmax", param_attr="w", bias_attr=False)
    model = program.module(probabilities, L.cross_entropy(probabilities, label))
    x, label = 1e4 * torch.randn(*[5] * kept, 3), torch.randint(4, [5] * kept)
    logits = x @ model.w.T
    assert (logits.softmax(-1) == 0).any()
    assert_close(model(x, label), (logits.softmax(-1), -logits.log_softmax(-1).gather(-1, label[..., None])[..., 0]))


def test_no_gradient_reaches_the_label_of_a_squared_error(program):
    model = program.module(L.square_error_cost(L.data("x", [None, 2]), L.data("label", [None, 2])))
    x, label = torch.randn(3, 2, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    model(x, label).sum().backward()
    assert_close(x.grad, 2 * (x - label))
    assert label.grad is None


MISTAKES = {
    r"fc 'fc_0' on float32\[None, 3, None, 8\]: .*fixed sizes": lambda x, v: L.fc(x, 2),
    r"fc 'a' .*size must be at least 1, got 0": lambda x, v: L.fc(v, 0, name="a"),
    r"num_flatten_dims .* got 2": lambda x, v: L.fc(v, 2, num_flatten_dims=2),
    r"one floating-point dtype": lambda x, v: L.fc([v, v.double()], 2),
    r"terms of different shapes": lambda x, v: L.fc([v, v[:, :2].T @ v], 2),
    r"param_attr .* 2 inputs, got 1": lambda x, v: L.fc([v, v], 2, param_attr=["w"]),
    r"shared parameter 'w' is float32\[2, 4\]": lambda x, v: L.fc([v, v[:, :3]], 2, param_attr="w"),
    r"'w.b' clashes with 'w'": lambda x, v: L.fc(v, 2, param_attr="w", bias_attr="w.b"),
    r"got 'forward.weight'": lambda x, v: L.fc(v, 2, name="forward"),
    r"keyword.* got 'in.weight'": lambda x, v: L.fc(v, 2, name="in"),
    r"initializer .*\[2, 4\], got \[4, 2\]": lambda x, v: L.fc(v, 2, param_attr=L.ParamAttr("w", lambda w: w.T + 1)),
    r"apply 'apply_0' .*lazy module": lambda x, v: L.apply(nn.LazyLinear(2), v),
    r"act must be .* got 'rleu'": lambda x, v: L.fc(v, 2, act="rleu"),
    r"fc takes variables.*Tensor": lambda x, v: L.fc(torch.ones(2, 2), 2),
    r"conv2d .*\[N, C, H, W\]": lambda x, v: L.conv2d(v, 2, 3),
    r"groups must divide 3": lambda x, v: L.conv2d(x, 2, 3, groups=2),
    r"stride must be at least 1": lambda x, v: L.conv2d(x, 2, 3, stride=(1, 0)),
    r"conv2d 'conv2d_0' on float32\[None, 3, None, 8\]": lambda x, v: L.conv2d(x, 2, 11),
    r"square_error_cost .*\[None, 1\], got \[None\]": lambda x, v: L.square_error_cost(v[:, :1], v[:, 0]),
    r"cross_entropy .*label must be int64": lambda x, v: L.cross_entropy(v, v[:, 0].int()),
    r"matmul of float32\[None, 4\], float32\[5, 2\]": lambda x, v: v @ torch.ones(5, 2),
    r"in place": lambda x, v: v.unsqueeze_(0),
    r"no value": lambda x, v: bool(v.sum() > 0),
    r"no fixed length": lambda x, v: list(v),
    r"'x' is declared already": lambda x, v: L.data("x", [1]),
    r"argument's name, got 'a b'": lambda x, v: L.data("a b", [1]),
    r"at least 0, got -1": lambda x, v: L.data("y", [-1, 3]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_its_line_and_leaves_nothing_behind(program, message):
    x, v = L.data("x", [None, 3, None, 8]), L.data("v", [None, 4])
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message](x, v)
    assert not [p for p in program.parameters() if p.requires_grad]
    assert program.module(L.fc(v, 2))(torch.ones(3, 4)).shape == (3, 2)


def test_the_active_program_is_per_thread_and_nests(program):
    outer, errors = L.data("x", [2]), []

    def declare():
        with pytest.raises(RuntimeError, match="needs an active program") as caught:
            L.data("y", [2])
        errors.append(caught)

    thread = threading.Thread(target=declare)
    thread.start()
    thread.join()
    assert errors
    with L.Program():
        inner = L.data("x", [2])
        for mix in (lambda: inner + outer, lambda: L.mean(outer), lambda: program.module(inner)):
            with pytest.raises(ValueError, match="another"):
                mix()
    assert L.mean(outer).shape == ()


def test_modules_take_the_data_they_need_and_share_parameters():
    program, logits, loss = classifier()
    model, objective = program.module(logits), program.module(loss)
    assert list(inspect.signature(model.forward).parameters) == ["image"]
    assert list(inspect.signature(objective.forward).parameters) == ["image", "label"]
    image, label = torch.randn(4, 3, 8, 8), torch.full((4,), 2)
    optimizer = torch.optim.SGD(objective.parameters(), lr=1)
    for _ in range(5):
        optimizer.zero_grad()
        objective(image=image, label=label).backward()
        optimizer.step()
    assert model(image).argmax(1).tolist() == [2] * 4


def test_modules_compile_export_and_copy():
    program, logits, _ = classifier()
    model, image = program.module(logits), torch.randn(3, 3, 10, 8)
    exported = torch.export.export(model, (torch.randn(2, 3, 10, 8),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for form in (compiled, exported.module(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(form(image), model(image))


@pytest.mark.subprocess
def test_a_state_dict_loads_in_another_process(tmp_path):
    program, logits, _ = classifier()
    model, image = program.module(logits), torch.randn(2, 3, 8, 8)
    torch.save((model.state_dict(), image, model(image)), tmp_path / "saved.pt")
    script = f"""
import sys, torch
from mylib import layers as L
{inspect.getsource(classifier)}
program, logits, _ = classifier()
state, image, expected = torch.load(sys.argv[1])
program.module(logits).load_state_dict(state)
torch.testing.assert_close(program.module(logits)(image), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.pt"], check=True)


def regression():
    with L.Program() as program:
        x, y = L.data("x", [None, 1]), L.data("y", [None, 1])
        loss = L.mean(L.square_error_cost(L.fc(x, 1), y, name="cost"))
    return program, loss


COPIES = {
    "itself": lambda module: module,
    "pickled": lambda module: pickle.loads(pickle.dumps(module)),
    "scripted": torchscript.script,
    "compiled": lambda module: torch.compile(module, backend="eager"),
}


@pytest.mark.parametrize("form", COPIES)
def test_a_module_refuses_labels_that_would_broadcast(form):
    program, loss = regression()
    model, x = COPIES[form](program.module(loss)), torch.randn(64, 1)
    assert_close(model(x, 3 * x), program.backward(loss)(x, 3 * x)[0])
    with pytest.raises((ValueError, torch.jit.Error), match=r"y must have 2 dimensions.*\[64\]"):
        model(x, 3 * x[:, 0])
    for label in (x[:1], x.expand(64, 3)):
        with pytest.raises((ValueError, torch.jit.Error), match=r"cost: label must have the input's shape \[64, 1\]"):
            model(x, label)


def test_a_backward_graph_refuses_labels_that_would_broadcast():
    program, loss = regression()
    with pytest.raises(ValueError, match="label must have the input's shape"):
        program.backward(loss)(torch.randn(64, 1), torch.randn(1, 1))


def test_a_module_takes_other_sizes_than_declared(program):
    model = program.module(L.conv2d(L.data("image", [2, 3, 8, 8]), 4, 3))
    assert model(torch.randn(5, 3, 6, 9)).shape == (5, 4, 4, 7)
