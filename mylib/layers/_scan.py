"""The loop of a Recurrent as one autograd node: the forward graph at every step, then the backward one in reverse."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from .._torch import AutoDispatchBelowADInplaceOrView, is_batched_tensor, is_legacy_batched_tensor
from ._eager_tuning import Product
from ._step_graphs import StepGraphs
from ._step_trace import tensors_in
from ._tracing import autocast_state, without_autocast


class _RandomState:
    """The state of the generators that ``tensors`` draw from by default, and of ``generators``."""

    def __init__(self, tensors: Sequence[Tensor], generators: Sequence[torch.Generator]) -> None:
        self._tensors, self._generators = tensors, generators
        self._own = [generator.get_state() for generator in generators]
        self._cpu, self._devices = torch.get_rng_state(), get_device_states(*tensors)

    def _restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for generator, state in zip(self._generators, self._own, strict=True):
            generator.set_state(state)
        if self._devices[0]:
            kind = next(tensor.device.type for tensor in self._tensors if not tensor.is_cpu)
            set_device_states(*self._devices, device_type=kind)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        now = _RandomState(self._tensors, self._generators)
        self._restore()
        try:
            yield
        finally:
            now._restore()


@contextlib.contextmanager
def _running(graphs: StepGraphs, arguments: Sequence[Tensor]) -> Iterator[None]:
    """Spares each operator of an uncompiled graph its way through autograd and the tracking of views."""
    untracked = contextlib.nullcontext if graphs.compile else AutoDispatchBelowADInplaceOrView
    with without_autocast(arguments), untracked():
        yield


def _steps(sequences: Sequence[Tensor], reverse: bool) -> list[tuple[Tensor, ...]]:
    """The slices of ``sequences`` for each step, in the order in which the steps run."""
    steps = list(zip(*(sequence.unbind() for sequence in sequences), strict=True))
    return steps[::-1] if reverse else steps


def _stacked(steps: Sequence[Sequence[Tensor]], reverse: bool) -> list[Tensor]:
    return [torch.stack(column) for column in zip(*(steps[::-1] if reverse else steps), strict=True)]


class Scan(torch.autograd.Function):
    """(weights, sequences, state) -> (output sequences, last state), all flat."""

    @staticmethod
    def forward(ctx: Any, graphs: StepGraphs, reverse: bool, keep: str, *arguments: Tensor) -> tuple[Tensor, ...]:
        """``keep`` says what is stored for the backward pass: "all", "states" or "nothing"."""
        weights, sequences, state = graphs.call.split(graphs.as_traced(arguments))
        outputs_end, state_end = graphs.output_count, len(graphs.results)
        tape: list[Any] = []
        outputs: list[Sequence[Tensor]] = []
        ctx.random_states = []
        ctx.autocast = autocast_state(arguments)
        with _running(graphs, arguments):
            invariants = graphs.invariants(weights, sequences, state)
            for x in _steps(sequences, reverse):
                if graphs.is_random and (keep == "states" or not outputs):
                    ctx.random_states.append(_RandomState(arguments, graphs.generators))
                results = graphs.forward(*invariants, *x, *state)
                if keep != "nothing":
                    tape += state
                    if keep == "all":
                        tape += results[state_end:]
                outputs.append(results[:outputs_end])
                state = results[outputs_end:state_end]

        if outputs:
            stacked = _stacked(outputs, reverse)
        else:
            stacked = [torch.empty(0, *y.shape, dtype=y.dtype, device=y.device) for y in graphs.results[:outputs_end]]
        returned = (*stacked, *(tensor.clone() for tensor in state))
        ctx.graphs, ctx.reverse, ctx.keep, ctx.argument_count = graphs, reverse, keep, len(arguments)
        ctx.sizes = {index: value for index, value in enumerate(tape) if not isinstance(value, Tensor)}
        if keep != "nothing":
            ctx.save_for_backward(*arguments, *(value if isinstance(value, Tensor) else None for value in tape))
        ctx.set_materialize_grads(False)
        constant = [
            tensor
            for index, (tensor, traced) in enumerate(zip(returned, graphs.results, strict=True))
            if not traced.requires_grad and (outputs or index < outputs_end)
        ]
        ctx.mark_non_differentiable(*constant)
        return returned

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        arguments, tape = saved[: ctx.argument_count], list(saved[ctx.argument_count :])
        for index, size in ctx.sizes.items():
            tape[index] = size
        if not len(ctx.graphs.call.split(arguments)[1][0]):
            gradients: Sequence[Tensor | None] = [torch.zeros_like(argument) for argument in arguments]
        elif (create_graph := torch.is_grad_enabled()) or any(map(_is_batched, cotangents)):
            with torch.enable_grad():
                gradients = _backward_by_autograd(ctx, arguments, cotangents, create_graph)
        else:
            gradients = _backward(ctx, ctx.graphs.as_traced(arguments), tape, cotangents)
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *(g if is_needed else None for g, is_needed in zip(gradients, needed, strict=True))


def _backward(ctx: Any, arguments: Sequence[Tensor], tape: list[Any], cotangents: Sequence[Any]) -> list[Tensor | None]:
    graphs: StepGraphs = ctx.graphs
    backward, takes, gives = graphs.backward(tuple(cotangent is not None for cotangent in cotangents))
    if not any(gives):
        return [None] * len(arguments)
    weights, sequences, state = graphs.call.split(arguments)
    weights_given, inputs_given, state_given = graphs.call.split(gives)
    weights_end, inputs_end = sum(weights_given), sum(weights_given) + sum(inputs_given)
    length, outputs_end = len(sequences[0]), graphs.output_count

    # The graph takes the gradients of some states, and gives those of some of these; the others are zero.
    carried = [index for index in range(outputs_end, len(takes)) if takes[index]]
    traced = [graphs.results[index] for index in carried]
    zeros = [
        torch.zeros(state[i - outputs_end].shape, dtype=t.dtype, device=t.device)
        for i, t in zip(carried, traced, strict=True)
    ]
    carry = [z if cotangents[i] is None else cotangents[i].contiguous() for i, z in zip(carried, zeros, strict=True)]
    position = itertools.count(inputs_end)
    sources = [next(position) if state_given[index - outputs_end] else None for index in carried]

    invariants = graphs.invariants(weights, sequences, state)
    inputs = _steps(sequences, ctx.reverse)
    output_gradients = _steps([g.contiguous() for g in cotangents[:outputs_end] if g is not None], ctx.reverse)
    output_gradients = output_gradients or [()] * length
    stride = len(tape) // length
    totals = [  # half-precision gradients are summed in float32
        torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
        for weight in itertools.compress(weights, weights_given)
    ]
    input_gradients = []
    with _running(graphs, arguments):
        for t in reversed(range(length)):
            values = [*invariants, *inputs[t], *tape[t * stride : (t + 1) * stride]]
            if ctx.keep == "states":
                with ctx.random_states[t].replayed() if graphs.is_random else contextlib.nullcontext():
                    values += graphs.forward(*values)[len(takes) :]
            gradients = backward(*values, *output_gradients[t], *carry)
            for total, gradient in zip(totals, gradients, strict=False):
                if isinstance(gradient, Product):
                    total.addmm_(*gradient)
                else:
                    total.add_(gradient)
            input_gradients.append(gradients[weights_end:inputs_end])
            carry = [zero if source is None else gradients[source] for source, zero in zip(sources, zeros, strict=True)]
    state_gradients = [gradient.clone() for gradient in gradients[inputs_end:]]  # they may be untracked views
    found = iter([*totals, *_stacked(input_gradients, not ctx.reverse), *state_gradients])
    return [next(found) if is_given else None for is_given in gives]


def _is_batched(cotangent: Tensor | None) -> bool:
    """As in a vectorised Jacobian, whose gradients cannot be summed in place."""
    return cotangent is not None and (is_legacy_batched_tensor(cotangent) or is_batched_tensor(cotangent))


def _backward_by_autograd(
    ctx: Any, arguments: Sequence[Tensor], cotangents: Sequence[Any], create_graph: bool
) -> list[Tensor | None]:
    """Runs the step again under autograd, with the same random numbers."""
    call = ctx.graphs.call
    arguments = [argument.view_as(argument) for argument in arguments]  # one tensor may be two arguments
    weights, sequences, state = call.split(arguments)
    outputs = []
    with contextlib.ExitStack() as stack:
        if ctx.random_states:
            stack.enter_context(ctx.random_states[0].replayed())
        for kind, dtype in ctx.autocast:
            stack.enter_context(torch.autocast(kind, dtype))
        for x in _steps(sequences, ctx.reverse):
            named = dict(zip(call.weight_names, weights, strict=True))
            y, state = call(named, [t.clone() for t in x], [t.clone() for t in state])
            outputs.append(tensors_in(y))
    results = [*_stacked(outputs, ctx.reverse), *state]
    pairs = [(r, g) for r, g in zip(results, cotangents, strict=True) if g is not None and r.requires_grad]
    if not pairs:
        return [None] * len(arguments)
    roots, seeds = zip(*pairs, strict=True)
    wanted = [argument for argument in arguments if argument.requires_grad]
    found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if argument.requires_grad else None for argument in arguments]
