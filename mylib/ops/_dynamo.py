"""Has torch.compile treat a small array or tensor as it treats a Python number: one graph for each value."""

from typing import Any

from mylib import _torch

_MOST_ELEMENTS = 64  # each is compared on every call


def as_constant(value: Any) -> Any:
    """In code that Dynamo traces, `value.tolist()`; or None if that is computed from the graph's inputs."""
    constant = None
    if _can_pin():
        _torch.comptime(_pin)  # sets `constant`
    return constant


@_torch.constant_under_compile
def _can_pin() -> bool:
    return _torch.has(
        "comptime", "install_guard", "GuardBuilder", "ConstantVariable", "CallMethodItemSource", "GetItemSource"
    )


def _pin(context: Any) -> None:
    translator = _torch.translator_of(context)
    facts = context.get_local("value").as_proxy().node.meta
    fake, graph_input = facts["example_value"], facts.get("grapharg")
    if fake.numel() > _MOST_ELEMENTS or _torch.version_of(fake):
        return
    with _torch.disable_current_modes():
        if graph_input is None:
            values = None if fake.constant is None else fake.constant.tolist()
        elif translator.export and not graph_input.pass_arg_as_tensor:  # an exported program checks no guards
            values = None
        else:
            values = graph_input.example.tolist()
            _guard(graph_input.source, values)
    translator.symbolic_locals["constant"] = _torch.ConstantVariable.create(values)


def _guard(source: Any, values: Any) -> None:
    if isinstance(values, list):
        for index, item in enumerate(values):
            _guard(_torch.GetItemSource(source, index), item)
    else:
        _torch.install_guard(_torch.CallMethodItemSource(source).make_guard(_torch.GuardBuilder.EQUALS_MATCH))
