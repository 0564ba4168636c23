"""torch's private names are gathered in mylib/_torch.py, and losing one costs only the feature that needs it."""

import ast
import subprocess
import sys

import pytest
import torch
from support import PROJECT_ROOT

from mylib import _torch

PACKAGE = PROJECT_ROOT / "mylib"
SOURCES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "_torch.py"}
# These belong to the libraries that the switch serves, and not to torch.
OF_CLIENTS = {
    *("_PYCOCOTOOLS_AVAILABLE", "_should_use_numba_sparse", "_shared_state", "_focal_classification_cost"),
    *("_validate_iou_threshold", "_prepare_predictions_for_nms", "_sort_for_nms"),
    *("_class_map_dtype", "_semantic_target_shape"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_private_path(dotted):
    parts = dotted.split(".")
    unstable = "experimental" in parts or parts[1:3] == ["jit", "annotations"]
    return parts[0] == "torch" and (unstable or any(map(is_private, parts)))


def own_names(trees):
    """The functions, classes and attributes that the package defines, and those of Python's named tuples."""
    names = {"_asdict", "_fields", "_replace"}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def private_names_in(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from filter(is_private_path, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            yield from filter(is_private_path, (f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield from filter(is_private_path, [node.value])
        elif isinstance(node, ast.Attribute) and not hasattr(torch.ops.mylib, node.attr):
            dotted = ast.unparse(node)
            if node.attr not in own and (is_private(node.attr) or is_private_path(dotted.partition("._")[0])):
                yield dotted


def test_no_other_module_spells_a_private_name():
    own = own_names(SOURCES.values()) | OF_CLIENTS
    assert [f"{path.name}: {name}" for path, tree in SOURCES.items() for name in private_names_in(tree, own)] == []


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "torch._C.DispatchKey",
        "torch.jit.annotations.BroadcastingList2",
        "operator._schema",
        "import_module('torch.onnx._internal')",
    ],
)
def test_a_private_name_is_seen(code):
    assert list(private_names_in(ast.parse(code), own_names(SOURCES.values())))


def test_this_torch_has_every_name():
    assert [name for name in _torch._PLACES if not _torch.has(name)] == []


def test_a_replaced_name_keeps_meaning_the_original(monkeypatch):
    monkeypatch.setitem(_torch._PLACES, "spare", "torch:spare")
    monkeypatch.setattr(torch, "spare", "original", raising=False)
    _torch.replace("spare", "replacement")
    assert _torch.has("spare") and (_torch.spare, torch.spare) == ("original", "replacement")


def test_a_lost_name_is_reported_when_it_is_used(monkeypatch):
    monkeypatch.setitem(_torch._PLACES, "gone", "torch.utils:_gone")
    assert not _torch.has("gone") and not isinstance(1, _torch.gone)
    with pytest.raises(NotImplementedError, match=r"needs torch\.utils\._gone"):
        _torch.gone()


@pytest.mark.subprocess
def test_operators_run_on_a_torch_that_has_lost_the_optional_names():
    script = """
import sys, torch
del torch.jit.annotations
sys.modules["torch.jit.annotations"] = None
del torch.utils._pytree._register_namedtuple, torch._C._get_value_trace, torch._C._functorch.is_legacy_batchedtensor
from mylib import _torch, ops
assert not _torch.has("register_namedtuple")
x = torch.ones(1, 1, 4, 4, requires_grad=True)
ops.reduce_max(ops.roi_align(x, [torch.tensor([[0.0, 0, 2, 2]])], 2)).backward()
print(x.grad.sum().item())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=PROJECT_ROOT, stdout=subprocess.PIPE, check=True)
    assert float(result.stdout) == pytest.approx(1)
