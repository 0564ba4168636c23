"""Cuts a traced step into the graphs that the loop runs: once per call, forward per step, backward per step."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import _torch
from .._torch import tree_leaves
from ._eager_tuning import same_layout, tune
from ._step_sizes import sizes_of
from ._step_trace import StepCall, StepTrace
from ._tracing import ancestors, aten, dense_strides, is_random, subgraph

Graph = Callable[..., Sequence[Any]]


class StepGraphs:
    """The graphs of one step, for the shapes that ``sizes`` serve.

    Attributes:
        forward: (invariants, inputs, state) -> (outputs, new state, what the backward pass needs).
        needs_plain_sizes: the step was found not to work with symbols for its sizes.
    """

    def __init__(self, call: StepCall, trace: StepTrace, compile: bool) -> None:
        self.call, self.results, self.compile = call, trace.results, compile
        self.output = trace.output
        self.output_count = len(trace.results) - call.state_spec.num_leaves
        self._module, graph = trace.module, trace.module.graph
        inputs, outputs = graph.find_nodes(op="placeholder"), tree_leaves(graph.output_node().args)
        count = len(trace.results)
        arguments, self._cotangents = inputs[: len(inputs) - count], inputs[len(inputs) - count :]
        results, self._gradients = outputs[:count], outputs[count:]
        weights, x, state = call.split(arguments)
        self._layouts, self.sizes, self.needs_plain_sizes = trace.layouts, trace.sizes, False
        self.sizes.hoist(graph)
        self._cotangent_shapes = {n: [*map(self.sizes.in_graph, n.meta["val"].shape)] for n in self._cotangents}

        varying = _descendants(graph, [*x, *state, *self._cotangents, *filter(is_random, graph.nodes)])
        backward_only = _descendants(graph, self._cotangents)
        draws = [node for node in graph.nodes if is_random(node) and node not in backward_only]
        forward = ancestors([*results, *draws]) & varying
        forward |= {user for node in forward for user in node.users if user.target is operator.getitem}
        backward = ancestors(filter(None, self._gradients), stop_at=forward) & varying
        invariants = [n for n in graph.nodes if n not in varying and (n in outputs or varying.intersection(n.users))]
        invariants = [node for node in invariants if node.op != "output"]
        result_sizes = [size for size in tree_leaves([*self._cotangent_shapes.values()]) if isinstance(size, fx.Node)]
        invariants = list(dict.fromkeys([*invariants, *result_sizes]))
        saved = [
            node
            for node in graph.nodes
            if node in forward and node.op != "placeholder" and (backward.intersection(node.users))
        ]
        self.is_random = bool(draws)
        self.generators = _generators(self._module)
        self.unused_weights = [index for index, node in enumerate(weights) if not node.users]
        depends_on_data = any(isinstance(node.meta.get("val"), torch.SymInt) for node in graph.nodes)
        self._has_free_sizes = self.sizes.has_symbols or depends_on_data
        self._backward_inputs = [*invariants, *x, *state, *saved]
        self._backwards: dict[tuple[bool, ...], tuple[Graph, list[bool], list[bool]]] = {}
        self._prologue = fx.GraphModule(
            self._module, subgraph(graph, [*weights, *self.sizes.inputs], invariants)
        ).forward
        self.forward = self._runnable(subgraph(graph, [*invariants, *x, *state], [*results, *saved], also=draws))

    def invariants(self, weights: Sequence[Tensor], sequences: Sequence[Tensor], state: Sequence[Tensor]) -> Any:
        """The values that are the same at every step."""
        return self._prologue(*weights, *self.sizes.values(sizes_of(sequences, state)))

    def as_traced(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Weights, sequences and state, detached and in the layouts that the graphs were traced for."""
        conformed = []
        for tensor, order in zip((argument.detach() for argument in arguments), self._layouts, strict=True):
            if order is not None and len(order) < tensor.dim():  # a sequence
                order = (0, *(dim + 1 for dim in order))
            if order is None:
                tensor = tensor.contiguous()
            elif tensor.stride() != (strides := dense_strides(tensor.shape, order)):
                tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
            conformed.append(tensor)
        return conformed

    def backward(self, has_gradient: tuple[bool, ...]) -> tuple[Graph, list[bool], list[bool]]:
        """The backward graph for the results that have a gradient, without the work that only the others need.

        Returns:
            The graph, (invariants, inputs, state, saved values, results' gradients) -> arguments' gradients; which
            results' gradients it takes; and which arguments' gradients it returns.
        """
        if has_gradient not in self._backwards:
            self._backwards[has_gradient] = self._build_backward(list(has_gradient))
        return self._backwards[has_gradient]

    def _build_backward(self, takes: list[bool]) -> tuple[Graph, list[bool], list[bool]]:
        joint = self._module.graph
        while True:  # a gradient that reaches the state is an input of the step before
            taken = [node for node, is_taken in zip(self._cotangents, takes, strict=True) if is_taken]
            live = _descendants(joint, taken)
            gives = [gradient in live for gradient in self._gradients]
            reached = [False] * self.output_count + list(self.call.split(gives)[2])
            if all(map(operator.ge, takes, reached)):
                break
            takes = list(map(operator.or_, takes, reached))

        zero = _descendants(joint, self._cotangents) - live
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in joint.nodes:
            if node in zero and node.op == "placeholder":
                value = node.meta["val"]
                options = {"dtype": value.dtype, "device": value.device}
                shape = fx.node.map_arg(self._cotangent_shapes[node], copies.__getitem__)
                copies[node] = graph.call_function(aten.zeros.default, (shape,), options)
            elif term := _only_live_term(node, live, zero):
                copies[node] = copies[term]
            elif node.op != "output":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        inputs = [copies[node] for node in (*self._backward_inputs, *taken)]
        outputs = [copies[node] for node in self._gradients if node in live]
        return self._runnable(subgraph(graph, inputs, outputs), sum(self.call.split(gives)[0])), takes, gives

    def _runnable(self, graph: fx.Graph, weight_gradients: int = 0) -> Graph:
        if not self.compile:
            tune(graph, weight_gradients)
            return fx.GraphModule(self._module, graph).forward
        for node in graph.nodes:
            node.meta = {}  # the compiler has fake tensors of its own
        module = fx.GraphModule(self._module, graph)
        options: dict[str, Any] = {"fallback_random": True}  # the random numbers of eager mode
        if self._has_free_sizes:
            return torch.compile(module, fullgraph=True, dynamic=True, options=options)
        return _CompiledOnFirstCall(functools.partial(_inductor, module, options))


def _inductor(module: fx.GraphModule, options: dict[str, Any], arguments: Sequence[Tensor]) -> Graph:
    # Each example gets memory of its own: two arguments that are one tensor now need not be at the next step.
    examples = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in arguments]
    return _torch.inductor_compile(module, examples, options)


class _CompiledOnFirstCall:
    def __init__(self, build: Callable[[Sequence[Tensor]], Graph]) -> None:
        self._build = build
        self._compiled: Graph | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Any]:
        if self._compiled is None:
            self._compiled = self._build(arguments)
        return self._compiled(*arguments)


def _generators(module: fx.GraphModule) -> list[torch.Generator]:
    """Those that the step names, beside torch's default ones."""
    constants = [getattr(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr")]
    return [constant for constant in constants if isinstance(constant, torch.Generator)]


def _descendants(graph: fx.Graph, sources: Sequence[fx.Node]) -> set[fx.Node]:
    found = set(sources)
    for node in graph.nodes:
        if node.op != "output" and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _only_live_term(node: fx.Node, live: set[fx.Node], zero: set[fx.Node]) -> fx.Node | None:
    """For a sum of two gradients of which one is zero, the other."""
    if node.target is not aten.add.Tensor or node.kwargs or not zero.intersection(node.all_input_nodes):
        return None
    return next((term for term in node.all_input_nodes if term in live and same_layout(term, node)), None)
