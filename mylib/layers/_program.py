"""Programs: a declared network, from which modules and backward graphs are cut."""

import functools
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import fx, nn

from .._torch import buffer_table, has_compatible_shallow_copy_type, tree_leaves, tree_map
from ._backward import BackwardGraph
from ._shape_checks import of_rank
from ._tracing import ancestors, subgraph
from ._variable import Recorder, Variable, describe


class _OpenPrograms(threading.local):
    def __init__(self) -> None:
        self.stack: list[Program] = []


_open = _OpenPrograms()


def active_recorder(layer: str) -> Recorder:
    if not _open.stack:
        raise RuntimeError(f"{layer} needs an active program: call it inside `with mylib.layers.Program():`")
    return _open.stack[-1]._recorder


class _ProgramModule(fx.GraphModule):
    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """``to()`` converts parameters in place but replaces buffers, which the program's other modules share."""
        shared = dict(buffer_table(self))
        super()._apply(fn, recurse)
        for name, old in shared.items():
            new = buffer_table(self)[name]
            if old is not None and new is not None and has_compatible_shallow_copy_type(old, new):
                old.data = new
                buffer_table(self)[name] = old
        return self


class Program:
    """A network, declared by calling layers inside ``with Program() as program:``."""

    def __init__(self) -> None:
        self._recorder = Recorder()

    def __enter__(self) -> "Program":
        _open.stack.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.stack.pop()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Program cannot be pickled or copied; its modules and backward graphs can")

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Each parameter once, in the order of declaration."""
        seen = set()
        for name, parameter in self._parameters_by_name():
            if parameter not in seen:
                seen.add(parameter)
                yield name, parameter

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters, for an optimiser."""
        return (parameter for _, parameter in self.named_parameters())

    def module(self, *outputs: Any) -> fx.GraphModule:
        """A module that computes ``outputs``: a variable, several, or tuples, lists and dicts of them.

        Its arguments are the data that it needs, in the order of declaration. It shares the program's parameters.
        """
        variables = tree_leaves(outputs)
        if not variables:
            raise ValueError("module needs at least one variable to compute, got none")
        data = self._data_behind([self._node_of(variable, "each output") for variable in variables])
        nodes = tree_map(lambda variable: variable.node, outputs[0] if len(outputs) == 1 else outputs)
        graph = subgraph(self._recorder.graph, data, nodes)
        inputs = graph.find_nodes(op="placeholder")
        for node, declared in reversed(list(zip(inputs, data, strict=True))):
            with graph.inserting_after(inputs[-1]):
                checked = graph.call_function(of_rank, (node, node.target, len(declared.meta["shape"])))
            node.replace_all_uses_with(checked, functools.partial(operator.is_not, checked))
        return _ProgramModule(self._recorder.attributes, graph, "ProgramModule")

    def backward(self, loss: Variable, no_grad: Iterable[str | Variable | nn.Parameter] = ()) -> BackwardGraph:
        """Forward and backward of a scalar ``loss`` as one graph, built from shapes alone.

        Args:
            loss: a floating-point variable of one element.
            no_grad: parameters and variables, or their names. No gradient is computed for them or through them.
        """
        loss_node = self._node_of(loss, "loss")
        if any(not isinstance(size, int) or size != 1 for size in loss.shape) or not loss.dtype.is_floating_point:
            raise ValueError(f"loss must be a floating-point scalar, got {describe(loss)}; reduce it with mean")
        frozen, stopped = self._resolve([no_grad] if isinstance(no_grad, str | Variable | nn.Parameter) else no_grad)

        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in self._recorder.graph.nodes:
            copy = graph.node_copy(node, copies.__getitem__)
            is_stopped = node in stopped or node.meta.get("stands_in_for") in stopped
            copies[node] = graph.call_method("detach", (copy,)) if is_stopped else copy
        data = self._data_behind([loss_node])
        inputs = [node for node in graph.nodes if node.op == "placeholder" and node.target in {d.target for d in data}]
        forward = fx.GraphModule(self._recorder.attributes, subgraph(graph, inputs, copies[loss_node]))
        used = set(forward.parameters()) - frozen
        trainable = {name: p for name, p in self.named_parameters() if p.requires_grad and p in used}
        return BackwardGraph(forward, data, trainable, self._recorder.inference.examples)

    def _parameters_by_name(self) -> Iterator[tuple[str, nn.Parameter]]:
        for name, attribute in self._recorder.attributes.items():
            if isinstance(attribute, nn.Module):
                yield from attribute.named_parameters(name, remove_duplicate=False)
            elif isinstance(attribute, nn.Parameter):
                yield name, attribute

    def _node_of(self, variable: Any, role: str) -> fx.Node:
        if not isinstance(variable, Variable):
            raise TypeError(f"{role} must be a variable, got {type(variable).__name__}")
        if variable.tracer is not self._recorder:
            raise ValueError(f"{role} must belong to this program, got {variable!r} of another")
        return variable.node

    def _data_behind(self, nodes: list[fx.Node]) -> list[fx.Node]:
        needed = ancestors(nodes)
        return [node for node in self._recorder.graph.nodes if node.op == "placeholder" and node in needed]

    def _resolve(self, no_grad: Iterable[Any]) -> tuple[set[nn.Parameter], set[fx.Node]]:
        parameters = dict(self._parameters_by_name())
        frozen, stopped = set(), set()
        for entry in no_grad:
            if isinstance(entry, nn.Parameter) and entry in set(parameters.values()):
                frozen.add(entry)
            elif not isinstance(entry, str):
                stopped.add(self._node_of(entry, "an entry of no_grad that is no name or parameter of the program"))
            elif entry in parameters:
                frozen.add(parameters[entry])
            elif named := [node for node in self._recorder.graph.nodes if node.meta.get("name") == entry]:
                stopped.update(named)
            else:
                raise ValueError(
                    f"no_grad: unknown parameter or variable {entry!r}; the parameters are {[*parameters]}"
                )
        return frozen, stopped
