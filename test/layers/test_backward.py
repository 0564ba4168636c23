"""The backward graph, against eager autograd."""

import copy
import pickle
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mylib import layers as L

aten = torch.ops.aten


def eager(program, loss, **data):
    module = program.module(loss)
    value = module(**data)
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(value, list(parameters.values()), allow_unused=True)
    return value, {name: g for name, g in zip(parameters, gradients, strict=True) if g is not None}


def count(step, operator):
    return len(step.graph.find_nodes(op="call_function", target=operator))


def network():
    torch.manual_seed(0)
    with L.Program() as program:
        image, label = L.data("image", [None, 2, None, None]), L.data("label", [None], dtype=torch.int64)
        features = L.conv2d(image, 3, 3, padding=1, act="tanh", name="conv").flatten(2).mean(2)
        hidden = L.fc(features, 3, act="gelu", param_attr="shared", name="hidden")
        again = L.fc(hidden, 3, param_attr="shared", name="again")
        loss = L.mean(L.cross_entropy(L.fc([again * hidden, hidden], 4, act="softmax", name="head"), label))
    return program, loss, hidden


def batch(size=3, height=6, width=5):
    return {"image": torch.randn(size, 2, height, width), "label": torch.randint(4, (size,))}


@pytest.fixture(scope="module")
def built():
    program, loss, _ = network()
    return program, loss, program.backward(loss)


@settings(max_examples=12)
@given(st.integers(0, 5), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_results_equal_autograd_at_any_size(built, size, height, width, channels_last):
    program, loss, step = built
    data = batch(size, height, width)
    if channels_last:
        data["image"] = data["image"].contiguous(memory_format=torch.channels_last)
    assert_close(step(**data), eager(program, loss, **data), equal_nan=True)


def test_one_graph_serves_all_ordinary_sizes(built, monkeypatch):
    program, loss, step = built
    monkeypatch.setattr(step, "_trace", None)
    for sizes in [(2, 5, 5), (3, 8, 31), (17, 200, 120)]:
        data = batch(*sizes)
        expected = eager(program, loss, **data)
        assert_close(step(**data), expected)
        assert_close(step.graph_module(*program.module(loss).parameters(), *data.values())[0], expected[0])


def test_a_free_size_of_one_broadcasts():
    with L.Program() as program:
        loss = L.mean(L.fc(L.data("a", [None, 2]), 2) * L.fc(L.data("b", [None, 2]), 2))
    data = {"a": torch.randn(1, 2), "b": torch.randn(4, 2)}
    assert_close(program.backward(loss)(**data), eager(program, loss, **data))


def test_no_grad_on_parameters_removes_their_work(built):
    program, loss, full = built
    step, data = program.backward(loss, no_grad=["conv.weight", "conv.bias", "head.bias"]), batch()
    assert (count(full, aten.convolution_backward.default), count(step, aten.convolution_backward.default)) == (1, 0)
    assert count(step, aten.tanh_backward.default) == 0
    expected = {name: g for name, g in full(**data)[1].items() if name[:4] != "conv" and name != "head.bias"}
    assert_close(step(**data)[1], expected)


def test_no_grad_on_a_variable_stops_every_path_through_it():
    program, loss, hidden = network()
    data, p = batch(), dict(program.named_parameters())
    value = program.module(hidden)(data["image"]).detach()
    again = value @ p["shared"].T + p["again.bias"]
    logits = (again * value) @ p["head.weight_0"].T + value @ p["head.weight_1"].T + p["head.bias"]
    torch.nn.functional.cross_entropy(logits, data["label"]).backward()
    for entry in (hidden, "hidden"):
        step = program.backward(loss, no_grad=[entry])
        assert count(step, aten.gelu_backward.default) == 0
        assert_close(step(**data)[1], {name: w.grad for name, w in p.items() if w.grad is not None})


def test_it_follows_the_parameters_and_autocast():
    program, loss, _ = network()
    step, data = program.backward(loss), batch()
    with torch.autocast("cpu"):
        got = step(**data)
        assert_close(got[0], program.module(loss)(**data))
    assert not torch.equal(got[0], step(**data)[0])
    program.module(loss).double()
    data["image"] = data["image"].double()
    with torch.inference_mode():
        got = step(**data)
    assert_close(got, eager(program, loss, **data))


def test_gradients_share_no_memory():
    a, b = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(3))
    with L.Program() as program:
        loss = (L.data("x", [3]) + a + b).square().sum()
    first, second = program.backward(loss)(torch.ones(3))[1].values()
    first.zero_()
    assert second.tolist() == [6, 6, 6]


def test_it_pickles_and_copies_along_with_a_module(built):
    program, loss, step = built
    pair, data = (program.module(loss), step), batch()
    for model, twin in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
        assert_close(twin(**data), step(**data))
        model.head.bias.data[0] += 1
        assert_close(twin(**data)[0], model(**data))
        assert twin(**data)[0] != step(**data)[0]
    with pytest.raises(TypeError, match="its modules and backward graphs can"):
        copy.deepcopy(program)


def test_it_builds_under_anomaly_detection(built):
    program, loss, step = built
    data = batch()
    with torch.autograd.set_detect_anomaly(True):
        assert_close(program.backward(loss)(**data), step(**data))


def test_a_checkpoint_around_dropout_is_refused():
    class Checkpointed(torch.nn.Dropout):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    with L.Program() as program:
        loss = L.mean(L.apply(Checkpointed(), L.fc(L.data("x", [None, 2]), 2)))
    with pytest.raises(ValueError, match="checkpoint around random numbers"):
        program.backward(loss)


def test_it_prints_and_draws(built, tmp_path):
    step = built[2]
    assert all(word in str(step) for word in ("conv_weight", "image", "convolution_backward"))
    step.draw(tmp_path / "graph.svg")
    step.draw(tmp_path / "graph.dot")
    assert "grad conv.weight" in "".join(ElementTree.parse(tmp_path / "graph.svg").getroot().itertext())
    assert '"image" -> "convolution"' in (tmp_path / "graph.dot").read_text()
    with pytest.raises(ValueError, match=r"\.svg or \.dot"):
        step.draw(tmp_path / "graph.png")


def test_bad_requests_are_named():
    program, loss, hidden = network()
    with pytest.raises(ValueError, match=r"scalar, got float32\[None, 3\]"):
        program.backward(hidden)
    with pytest.raises(ValueError, match=r"unknown parameter or variable 'conv.wieght'"):
        program.backward(loss, no_grad=["conv.wieght"])
    for no_grad in ("head", [name for name, _ in program.named_parameters()]):
        with pytest.raises(ValueError, match="nothing trainable"):
            program.backward(loss, no_grad=no_grad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": torch.ones(3, 5, 6, 6)}, r"image must have shape \[None, 2, None, None\], got \[3, 5, 6, 6\]"),
        ({"label": torch.ones(3)}, "label must have dtype torch.int64"),
        ({"label": torch.ones(4, dtype=torch.int64)}, r"do not fit the program .*label=int64\[4\]"),
        ({"label": [1, 2, 3]}, "label must be a tensor"),
        ({"lable": torch.ones(3)}, r"takes the data \(image, label\)"),
    ],
)
def test_bad_data_is_named(built, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        built[2](**{**batch(), **change})


def test_tracing_leaves_onednn_on_for_other_threads():
    seen = []
    convolution = torch.nn.Conv2d(3, 4, 3)
    convolution.register_forward_hook(lambda *_: seen.append(torch.backends.mkldnn.enabled))
    with L.Program() as program:
        loss = L.mean(L.apply(convolution, L.data("x", [None, 3, None, None])))
    seen.clear()
    program.backward(loss)
    assert seen and all(seen)
