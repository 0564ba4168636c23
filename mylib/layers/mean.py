"""The mean of a variable."""

from ._helper import LayerHelper
from ._variable import Variable


def mean(input: Variable, *, name: str | None = None) -> Variable:
    """The mean of all elements, as a scalar."""
    with LayerHelper("mean", [input], name=name) as helper:
        return helper.finish(input.mean())
