"""The inputs of a program."""

import keyword
from collections.abc import Sequence

import torch

from ._helper import check_int
from ._program import active_recorder
from ._variable import Variable


def data(name: str, shape: Sequence[int | None], dtype: torch.dtype | None = None) -> Variable:
    """Declares an input.

    Args:
        name: the argument's name in the program's modules and backward graphs.
        shape: its sizes, with None for any size.
        dtype: torch's default dtype if None.
    """
    recorder = active_recorder("data")
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name in ("self", "torch"):
        raise ValueError(f"data: name must be usable as an argument's name, got {name!r}")
    if any(node.target == name for node in recorder.graph.find_nodes(op="placeholder")):
        raise ValueError(f"data: {name!r} is declared already")
    if not isinstance(shape, list | tuple):
        raise TypeError(f"data {name!r}: shape must be a list of sizes and None, got {shape!r}")
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"data {name!r}: dtype must be a torch.dtype, got {dtype!r}")
    role = f"data {name!r}: each size in {list(shape)} that is not None"
    sizes = tuple(None if size is None or isinstance(size, Variable) else check_int(role, size, 0) for size in shape)
    node = recorder.graph.placeholder(name)
    node.meta.update(shape=sizes, dtype=dtype or torch.get_default_dtype())
    recorder.set_name(node, name)
    recorder.inference.add(node)
    return Variable(node, recorder)
