"""A recurrent layer built from a step network."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import _torch
from .._torch import (
    are_transforms_active,
    constant_under_compile,
    get_proxy_mode,
    is_forward_mode_on,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from ._helper import LayerHelper
from ._inference import SHAPES_ONLY, fixed_size
from ._scan import Scan
from ._settings import Place
from ._step_cache import StepRequest, Traces
from ._step_trace import StepCall, StepError, StepKeepsTensor, check_result
from ._tracing import TRACE_LOCK
from ._variable import Variable
from ._weights import weights_of

_RUNNING: contextvars.ContextVar[tuple["Recurrent", ...]] = contextvars.ContextVar("running", default=())


class Recurrent(nn.Module):
    """Runs ``step(x_t, state) -> (y_t, state)`` along the first dimension: ``outputs, state = layer(sequence, state)``.

    Each of these may be a tensor or a tuple. The step's trace serves any length and batch size, and its backward
    graph is run in reverse. Results and gradients are those of a Python loop.

    Args:
        step: a module that does not branch on tensor values and updates no buffer.
        reverse: go from the last element to the first. The outputs stay in the order of the sequence.
        recompute: keep only the states for the backward pass, which then runs each step again.
        compile: compile the step's forward and backward graph with Inductor.
    """

    def __init__(self, step: nn.Module, reverse: bool = False, recompute: bool = False, compile: bool = False) -> None:
        super().__init__()
        if not isinstance(step, nn.Module):
            raise TypeError(f"Recurrent: step must be an nn.Module, got {type(step).__name__}")
        self.step = step
        self.reverse, self.recompute = reverse, recompute
        self.compile_step = compile  # nn.Module has a method named compile
        self._graphs: Traces = {}
        self._counters: set[Place] = set()

    def extra_repr(self) -> str:
        return f"reverse={self.reverse}, recompute={self.recompute}, compile={self.compile_step}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_graphs": {}}

    def forward(self, sequence: Any, state: Any) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():
            if not _graph_may_break():
                _check_arguments(sequence, state)
                return self._unrolled(sequence, state)
            return torch.compiler.disable(self._run)(sequence, state)
        proxy = next((leaf for leaf in tree_leaves((sequence, state)) if isinstance(leaf, fx.Proxy)), None)
        if isinstance(proxy, Variable):
            return _declare(self, sequence, state, None)
        if proxy is not None:
            path = proxy.tracer.path_of_module(self)  # type: ignore[attr-defined]
            if not path:
                raise TypeError("Recurrent stays one node under torch.fx: trace a module that contains it")
            return proxy.tracer.create_proxy("call_module", path, (sequence, state), {})  # type: ignore[return-value]
        return self._run(sequence, state)

    def _run(self, sequence: Any, state: Any) -> tuple[Any, Any]:
        if self in _RUNNING.get() or self in self.step.modules():
            raise StepError("Recurrent: the step contains its own Recurrent, so it would never end")
        tensors = _check_arguments(sequence, state)
        token = _RUNNING.set((*_RUNNING.get(), self))
        try:
            if SHAPES_ONLY.get():
                return self._shapes(sequence, state)
            return self._unrolled(sequence, state) if _is_transformed(tensors) else self._scanned(sequence, state)
        finally:
            _RUNNING.reset(token)

    def _shapes(self, sequence: Any, state: Any) -> tuple[Any, Any]:
        """Results of the right shapes from one step on zeros."""
        length = tree_leaves(sequence)[0].shape[0]
        y, state = check_result(self.step(tree_map(lambda s: s.new_zeros(s.shape[1:]), sequence), state), state)
        return tree_map_only(Tensor, lambda t: t.expand(length, *t.shape).contiguous(), y), state

    def _unrolled(self, sequence: Any, state: Any) -> tuple[Any, Any]:
        """The Python loop, for tracers and transforms that must see every operator, and for Python's random numbers."""
        sequences, spec = tree_flatten(sequence)
        length = sequences[0].shape[0]
        if (
            not torch.compiler.is_dynamo_compiling()
            and fixed_size(length) is None
            and not torch.compiler.is_compiling()
        ):
            raise StepError("Recurrent is unrolled in this graph, so the sequence needs a fixed length, got None")
        if length == 0:
            return self._shapes(sequence, state)[0], state
        steps = list(zip(*[s.unbind() for s in sequences], strict=True))
        outputs = []
        for x in steps[::-1] if self.reverse else steps:
            y, state = check_result(self.step(tree_unflatten(list(x), spec), state), state)
            outputs.append(y)
        outputs = outputs[::-1] if self.reverse else outputs
        return tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *outputs), state

    def _scanned(self, sequence: Any, state: Any) -> tuple[Any, Any]:
        try:
            return self._replayed(sequence, state)
        except StepKeepsTensor:
            if not len(tree_leaves(sequence)[0]):
                return self._unrolled(sequence, state)
        # A step that sets itself up on its first call, with lazy parameters or a cached grid, needs real data for that.
        return self._first_step_apart(self._unrolled, sequence, state)

    def _replayed(self, sequence: Any, state: Any) -> tuple[Any, Any]:
        (sequences, input_spec), (states, state_spec) = tree_flatten(sequence), tree_flatten(state)
        length = len(sequences[0])
        with TRACE_LOCK:
            weights = weights_of(self.step)
            if lazy := [name for name, weight in weights.items() if nn.parameter.is_lazy(weight)]:
                raise StepKeepsTensor(f"Recurrent: the step leaves its lazy {lazy[0]!r} without a shape")
            arguments = [*weights.values(), *sequences, *states]
            needs_grad = [torch.is_grad_enabled() and tensor.requires_grad for tensor in arguments]
            slices = [s[0] if length else s.new_empty(s.shape[1:]) for s in sequences]
            one_step = [*weights.values(), *slices, *states]
            call = StepCall(self.step, [*weights], input_spec, state_spec)
            request = StepRequest(call, one_step, needs_grad, self.compile_step, self._counters)
            # With no step to run, the outputs' shapes are read from the trace.
            graphs = request.graphs_in(self._graphs, allow_symbols=length > 0)
        if graphs is None:
            return self._unrolled(sequence, state)
        new_states = graphs.results[graphs.output_count :]
        if length > 1 and any(new.dtype != old.dtype for new, old in zip(new_states, states, strict=True)):
            return self._first_step_apart(self._replayed, sequence, state)  # autocast changes the state's dtype
        for index in graphs.unused_weights:  # a kept result, such as a pruned weight, may have a freed graph behind it
            arguments[index] = arguments[index].detach()
        keep = "nothing" if not any(needs_grad) else "states" if self.recompute else "all"
        results = Scan.apply(graphs, self.reverse, keep, *arguments)
        stacked = iter(results)
        outputs = tree_map_only(Tensor, lambda _: next(stacked), graphs.output)
        return outputs, tree_unflatten(list(stacked), state_spec) if length else state

    def _first_step_apart(self, run_first: Callable[..., Any], sequence: Any, state: Any) -> tuple[Any, Any]:
        head, tail = (slice(-1, None), slice(-1)) if self.reverse else (slice(1), slice(1, None))
        first, state = run_first(tree_map(lambda s: s[head], sequence), state)
        rest, state = self._replayed(tree_map(lambda s: s[tail], sequence), state)
        parts = (rest, first) if self.reverse else (first, rest)
        return tree_map(lambda *ys: None if ys[0] is None else torch.cat(ys), *parts), state


def recurrent(
    step: nn.Module,
    sequence: Any,
    state: Any,
    *,
    reverse: bool = False,
    recompute: bool = False,
    compile: bool = False,
    name: str | None = None,
) -> tuple[Any, Any]:
    """``Recurrent`` as a layer of a program: returns ``(outputs, state)``.

    ``step`` may be a module of another program. Its parameters join this one as ``<name>.step.*``.
    """
    return _declare(Recurrent(step, reverse, recompute, compile), sequence, state, name)


def _declare(layer: Recurrent, sequence: Any, state: Any, name: str | None) -> tuple[Any, Any]:
    variables = [leaf for leaf in tree_leaves((sequence, state)) if not isinstance(leaf, Tensor)]
    with LayerHelper("recurrent", variables, name=name) as helper:
        return helper.finish(helper.call_module(layer, sequence, state))


def _check_arguments(sequence: Any, state: Any) -> list[Tensor]:
    sequences, states = tree_leaves(sequence), tree_leaves(state)
    for argument, leaves in (("sequence", sequences), ("state", states)):
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                raise TypeError(f"Recurrent: {argument} must be a tensor or a tuple of them, got {type(leaf).__name__}")
    if not sequences or any(s.dim() == 0 for s in sequences):
        raise StepError(f"Recurrent: sequence needs a first dimension, got shapes {[list(s.shape) for s in sequences]}")
    if any(s.shape[0] != sequences[0].shape[0] for s in sequences):
        lengths = [fixed_size(s.shape[0]) for s in sequences]
        raise StepError(f"Recurrent: the inputs must have equal lengths, got {lengths}")
    return sequences + states


@constant_under_compile
def _graph_may_break() -> bool:
    translator = _torch.InstructionTranslator.current_tx()
    return not (translator.one_graph or translator.export or getattr(translator, "error_on_graph_break", False))


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    return (
        any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors)
        or get_proxy_mode() is not None
        or torch.jit.is_tracing()
        or are_transforms_active()
        or is_forward_mode_on()
    )
