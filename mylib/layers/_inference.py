"""Shape and dtype inference for a graph that grows one node at a time."""

import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch import tree_leaves, version_of
from ._tracing import FakeWorld
from ._weights import call_with, keeping_no_fakes, weights_of

# Symbols take the branches of an example size. This one survives six halvings, divides by 3 and 5, and is
# unlikely to be one of the declared sizes.
_EXAMPLE_SIZE = 2880

# True while only the shapes of results matter, which lets Recurrent stop after one step.
SHAPES_ONLY = contextvars.ContextVar("shapes_only", default=False)

FreeDimension = tuple[str, int]  # the name of the data, and the dimension


def fixed_size(size: Any) -> int | None:
    """The value of a size, or None if it depends on the data."""
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else None
    return size


def fake_data(world: FakeWorld, node: fx.Node, examples: Mapping[FreeDimension, int], **options: Any) -> Tensor:
    """A fake tensor for a ``data`` node, with a symbol for each None."""
    name = str(node.target)
    sizes = [
        world.free_size(f"{name}_{dim}", examples.get((name, dim), _EXAMPLE_SIZE)) if size is None else size
        for dim, size in enumerate(node.meta["shape"])
    ]
    with world.active():
        return torch.empty(sizes, **{"dtype": node.meta["dtype"], **options})


def _call_without_effects(module: nn.Module, args: Sequence[Any]) -> Any:
    if any(map(nn.parameter.is_lazy, weights_of(module).values())):
        raise ValueError("a lazy module needs one call on real data before it joins a program")
    with keeping_no_fakes(module):
        return call_with(module, {name: torch.empty_like(buffer) for name, buffer in module.named_buffers()}, args)


class Inference:
    """Holds a fake value for each node of a graph."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.examples: dict[FreeDimension, int] = {}
        self._attributes = attributes
        self._world = FakeWorld()

    def add(self, node: fx.Node) -> Any:
        """Infers the value of a new node, or raises what its function raises."""
        try:
            self.values[node] = self._evaluate(node)
        except Exception:
            examples = self.examples
            # A None may have to equal a size derived from another, as a label map does after a strided layer.
            for matched in list(self._matching_examples(node)):
                try:
                    self._replay([*self.values, node], {**examples, **matched})
                except Exception:
                    continue
                return self.values[node]
            self._replay(list(self.values), examples)  # forgets what the failed call assumed or changed
            raise
        return self.values[node]

    def _replay(self, nodes: list[fx.Node], examples: dict[FreeDimension, int]) -> None:
        fresh = Inference(self._attributes)
        fresh.examples = examples
        for node in nodes:
            fresh.values[node] = fresh._evaluate(node)
        vars(self).update(vars(fresh))

    def _matching_examples(self, node: fx.Node) -> Iterator[dict[FreeDimension, int]]:
        """Example sizes under which the free dimensions of one argument line up with those of another."""
        declared = [
            ((str(data.target), dim), size.node.expr)
            for data, value in self.values.items()
            if data.op == "placeholder"
            for dim, size in enumerate(value.shape)
            if fixed_size(size) is None
        ]
        free_sizes = [
            [size.node for size in getattr(self.values[source], "shape", ()) if fixed_size(size) is None]
            for source in node.all_input_nodes
        ]
        for (ours, theirs), order in itertools.product(itertools.permutations(free_sizes, 2), (1, -1)):
            matched = {
                dimension: int(other.hint)
                for size, other in zip(ours[::order], theirs[::order], strict=False)
                for dimension, symbol in declared
                if symbol == size.expr and other.hint not in (None, size.hint)
            }
            if matched:
                yield matched

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return fake_data(self._world, node, self.examples)
        if node.op == "get_attr":
            return self._world.like(self._attributes[str(node.target)])
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = [version_of(tensor) for tensor in tensors]
        token = SHAPES_ONLY.set(True)
        try:
            with self._world.active(), torch.no_grad():
                if node.op == "call_method":
                    value = getattr(args[0], str(node.target))(*args[1:], **kwargs)
                elif isinstance(node.target, str):
                    value = _call_without_effects(self._attributes[node.target], args)
                else:
                    value = node.target(*args, **kwargs)
        finally:
            SHAPES_ONLY.reset(token)
        if versions != [version_of(tensor) for tensor in tensors]:
            raise ValueError("a variable cannot be changed in place; use the form that returns a new one")
        return value
