"""The regression loss."""

from ._helper import LayerHelper, declared_shape
from ._shape_checks import shaped_like
from ._variable import Variable


def square_error_cost(input: Variable, label: Variable, *, name: str | None = None) -> Variable:
    """``(input - label)²`` for each element. The shapes must be equal, and no gradient reaches ``label``."""
    with LayerHelper("square_error_cost", [input, label], name=name) as helper:
        if declared_shape(input) != declared_shape(label):
            raise ValueError(f"label must have the input's shape {declared_shape(input)}, got {declared_shape(label)}")
        target = helper.call(shaped_like, label.detach(), input, helper.name)  # free sizes could still broadcast
        return helper.finish(input.sub(target).square())
