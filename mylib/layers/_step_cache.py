"""Decides when a Recurrent traces its step again.

The first sizes get a trace of their own, which is the quickest to make and to run. When others come, those that
differ become symbols, and that trace serves all later ones. torch still treats the sizes 0 and 1 apart.
"""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ._python_random import PythonRandomError
from ._settings import Place, settings_of
from ._step_graphs import StepGraphs
from ._step_sizes import StepSizes
from ._step_trace import StepCall, StepError, StepTrace, trace_step
from ._tracing import autocast_state, dimension_order

_MAX_TRACES = 32

# By (all that a trace has built in but the sizes, the sizes that it saw, whether it has symbols), the latest used last.
# None stands for a step that must run as a Python loop.
Traces = dict[tuple[Any, tuple[int, ...], bool], StepGraphs | None]


class StepRequest:
    """One call's search for its graphs. ``arguments`` are the weights, one step's inputs and the state."""

    def __init__(
        self,
        call: StepCall,
        arguments: Sequence[Tensor],
        needs_grad: Sequence[bool],
        compile: bool,
        counters: set[Place],
    ) -> None:
        self._call, self._arguments, self._needs_grad = call, arguments, needs_grad
        self._compile, self._counters = compile, counters
        weights, x, state = call.split(arguments)
        self._sizes = tuple(size for tensor in (*x, *state) for size in tensor.shape)
        types = [(tensor.dim(), dimension_order(tensor), tensor.dtype, tensor.device) for tensor in arguments]
        self._signature = (*call.weight_names, *(weight.shape for weight in weights), call.input_spec, call.state_spec)
        self._signature += (*types, *needs_grad, autocast_state(arguments), compile)

    def graphs_in(self, traces: Traces, *, allow_symbols: bool) -> StepGraphs | None:
        kind = self._kind()
        key = kind, self._sizes, False
        relatives = {} if key in traces or not allow_symbols else {k: g for k, g in traces.items() if k[0] == kind}
        key = next(
            (k for k, graphs in relatives.items() if graphs is None or (k[2] and graphs.sizes.serve(self._sizes))), key
        )
        if key in traces:
            graphs = traces.pop(key)
        else:
            graphs = self._new_graphs([graphs for graphs in relatives.values() if graphs])
            key = self._kind(), self._sizes, graphs is not None and graphs.sizes.has_symbols
            if len(traces) >= _MAX_TRACES:
                del traces[next(iter(traces))]
        traces[key] = graphs
        return graphs

    def _kind(self) -> tuple[Any, ...]:
        return self._signature, settings_of(self._call.step, self._counters)

    def _new_graphs(self, relatives: Sequence[StepGraphs]) -> StepGraphs | None:
        free = {
            position
            for position, size in enumerate(self._sizes)
            if size > 1 and any(other.sizes.example[position] != size for other in relatives)
        }
        try:
            if free and not any(other.needs_plain_sizes for other in relatives):
                with contextlib.suppress(StepError):  # not every step takes symbols
                    graphs = StepGraphs(self._call, self._trace(free), self._compile)
                    graphs.needs_plain_sizes = graphs.sizes.all_got_fixed()
                    return graphs
            graphs = StepGraphs(self._call, self._trace(()), self._compile)
        except PythonRandomError:
            return None
        graphs.needs_plain_sizes = bool(free)
        return graphs

    def _trace(self, free: Collection[int]) -> StepTrace:
        def once() -> StepTrace:
            return trace_step(self._call, self._arguments, self._needs_grad, StepSizes(self._sizes, free))

        before = settings_of(self._call.step, set())
        trace = once()
        # An attribute that the step itself changes, such as a count of calls, is no setting if nothing depends on it.
        changed = {place for place, _ in before ^ settings_of(self._call.step, set())}
        if changed and once().module.code != trace.module.code:
            names = sorted(f"{path}.{name}".lstrip(".") for path, name in changed)
            raise StepError(f"Recurrent: the step changes and uses {names}; carry such a value in the state instead")
        self._counters |= changed
        return trace
