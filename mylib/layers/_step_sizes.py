"""The sizes of a step's inputs and state, of which some may be symbols, so that one trace serves every batch size."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ._tracing import FakeWorld


def sizes_of(sequences: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[int, ...]:
    """The sizes that one step sees, in one row."""
    return tuple(size for shape in (*(s.shape[1:] for s in sequences), *(t.shape for t in state)) for size in shape)


class StepSizes:
    """``example`` with a symbol at each position in ``free``. Equal sizes share theirs."""

    def __init__(self, example: Sequence[int], free: Collection[int]) -> None:
        self.world, self.example = FakeWorld(), example
        position_of = {example[position]: position for position in sorted(free)}
        symbols: dict[int, Any] = {size: self.world.free_size(f"size_{size}", size) for size in position_of}
        self.traced = [symbols[size] if position in free else size for position, size in enumerate(example)]
        self._positions = {symbols[size].node.expr: position for size, position in position_of.items()}
        self._nodes: dict[Any, fx.Node] = {}
        self.inputs: list[fx.Node] = []

    @property
    def has_symbols(self) -> bool:
        return bool(self._positions)

    def determine(self, size: Any) -> bool:
        """Whether ``size`` follows from these sizes, and not from data."""
        return isinstance(size, int) or size.node.expr.free_symbols <= self._positions.keys()

    def all_got_fixed(self) -> bool:
        """Whether the traced code has read each symbol as a Python number."""
        return all(isinstance(size, int) or size.node.expr.is_number for size in self.traced)

    def serve(self, sizes: Sequence[int]) -> bool:
        """Whether the finished trace is right for ``sizes``."""
        return self.world.shape_env.evaluate_guards_expression(self._guards, sizes)

    @functools.cached_property
    def _guards(self) -> Any:
        guards = self.world.shape_env.produce_guards_expression(self.traced, ignore_static=False)
        return compile(guards or "True", "guards", "eval")

    def values(self, sizes: Sequence[int]) -> list[int]:
        """The arguments for ``inputs``."""
        return [sizes[position] for position in self._positions.values()]

    def hoist(self, graph: fx.Graph) -> None:
        """Computes sizes from new ``inputs``, once for the whole loop, where the graph read them from its tensors."""
        for index, symbol in enumerate(self._positions):
            with graph.inserting_before(None):
                self._nodes[symbol] = graph.placeholder(f"free_size_{index}")
        self.inputs = list(self._nodes.values())
        for node in list(graph.nodes):
            if isinstance(size := node.meta.get("val"), torch.SymInt) and self.determine(size):
                node.replace_all_uses_with(self.in_graph(size))
                graph.erase_node(node)

    def in_graph(self, size: Any) -> Any:
        """A number, or the hoisted node that gives it."""
        if isinstance(size, int):
            return size
        if (formula := size.node.expr) not in self._nodes:
            last = self.inputs[0]  # each was put before the others
            with last.graph.inserting_after(last):
                function = _evaluator(formula, list(self._positions))
                self._nodes[formula] = last.graph.call_function(function, tuple(self.inputs))
        return self._nodes[formula]


def _evaluator(formula: Any, symbols: Sequence[Any]) -> Callable[..., int]:
    @functools.lru_cache
    def derived_size(*values: int) -> int:
        return int(formula.subs(dict(zip(symbols, values, strict=True))))

    return derived_size
