"""Traces one step of a Recurrent, forward and backward, and checks that it can be repeated."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch import TreeSpec, tree_leaves, tree_unflatten
from ._python_random import PythonRandomError, refusing_python_draws
from ._step_sizes import StepSizes
from ._tracing import NoRedraws, aten, dimension_order, first_line, without_autocast
from ._weights import call_with, keeping_no_fakes


class StepError(ValueError):
    """A step breaks one of Recurrent's rules."""


class StepKeepsTensor(StepError):
    """A step gives itself a new tensor, which a trace without data cannot do for it."""


@dataclasses.dataclass
class StepCall:
    """A step as a function of flat lists: its weights (every tensor that it holds), the inputs and the state."""

    step: nn.Module
    weight_names: list[str]
    input_spec: TreeSpec
    state_spec: TreeSpec

    def split(self, flat: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        weights_end = len(self.weight_names)
        inputs_end = weights_end + self.input_spec.num_leaves
        return flat[:weights_end], flat[weights_end:inputs_end], flat[inputs_end:]

    def __call__(self, weights: dict[str, Tensor], x: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Any, Any]:
        arguments = tree_unflatten(x, self.input_spec), tree_unflatten(state, self.state_spec)
        y, new_state = check_result(call_with(self.step, weights, arguments), arguments[1])
        return y, tree_leaves(new_state)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def check_result(result: Any, state: Any) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:  # torch 2.9 cannot compile `tuple | list`
        got = (
            "one tensor; wrap a cell so that it returns (h, h)" if isinstance(result, Tensor) else type(result).__name__
        )
        raise StepError(f"Recurrent: the step must return a pair (output, state), got {got}")
    new_state = _ordered_as(result[1], state)
    before, after = tree_leaves(state), tree_leaves(new_state)
    for leaf in tensors_in(result[0]) + after:
        if not isinstance(leaf, Tensor):
            raise StepError(f"Recurrent: the step must return tensors or tuples of them, got {type(leaf).__name__}")
    if len(before) != len(after) or any(a.shape != b.shape for a, b in zip(before, after, strict=True)):
        given, returned = [list(t.shape) for t in before], [list(t.shape) for t in after]
        raise StepError(f"Recurrent: the state must keep its shape, but the step turns {given} into {returned}")
    return result[0], new_state


def _ordered_as(new: Any, old: Any) -> Any:
    """States are matched leaf by leaf, so their dicts must list the keys in one order."""
    if isinstance(new, dict) and isinstance(old, dict):
        if set(new) != set(old):
            raise StepError(f"Recurrent: the state must keep its keys, but the step turns {[*old]} into {[*new]}")
        return type(new)({key: _ordered_as(new[key], old[key]) for key in old})
    if isinstance(new, (tuple, list)) and isinstance(old, (tuple, list)) and len(new) == len(old):
        items = [_ordered_as(a, b) for a, b in zip(new, old, strict=True)]
        if any(item is not given for item, given in zip(items, new, strict=True)):
            return type(new)(*items) if hasattr(new, "_fields") else type(new)(items)
    return new


@dataclasses.dataclass
class StepTrace:
    """``module`` maps (weights, inputs, state, gradients of the results) to (results, gradients of the arguments).

    The results are the outputs, then the new state. A gradient that is not needed, or is always zero, is None.
    """

    module: fx.GraphModule
    output: Any  # y_t, of fake tensors
    results: list[Tensor]
    sizes: StepSizes
    layouts: list[tuple[int, ...] | None]  # the arguments' orders of dimensions


def trace_step(call: StepCall, arguments: Sequence[Tensor], needs_grad: Sequence[bool], sizes: StepSizes) -> StepTrace:
    try:
        return _trace_step(call, arguments, list(needs_grad), sizes)
    except (StepError, PythonRandomError):
        raise
    except Exception as error:
        shapes = [list(tensor.shape) for tensor in arguments[len(call.weight_names) :]]
        raise StepError(
            f"Recurrent: the step ({type(call.step).__name__}) cannot be traced on arguments of shapes {shapes}; "
            f"it must fit them and not branch on tensor values or leave torch. Tracing: {first_line(error)}"
        ) from error


def _trace_step(call: StepCall, arguments: Sequence[Tensor], needs_grad: list[bool], sizes: StepSizes) -> StepTrace:
    world, remaining, weight_count = sizes.world, iter(sizes.traced), len(call.weight_names)
    shapes = [t.shape if i < weight_count else [next(remaining) for _ in t.shape] for i, t in enumerate(arguments)]
    first_state = len(arguments) - call.state_spec.num_leaves
    reassigned: set[str] = set()

    def fake_arguments() -> list[Tensor]:
        return [world.like(t, needed, shape=s) for t, needed, s in zip(arguments, needs_grad, shapes, strict=True)]

    def forward(flat: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        given, x, state = call.split(flat)
        weights = dict(zip(call.weight_names, given, strict=True))
        # The copies let the step work in place on its arguments; they are dropped from the graph below.
        with keeping_no_fakes(call.step) as kept:
            y, state = call(weights, [t.clone() for t in x], [t.clone() for t in state])
        if kept:
            raise StepKeepsTensor(f"Recurrent: the step stores new tensors, {kept}; carry them in the state instead")
        reassigned.update(name for name, t in zip(call.weight_names, given, strict=True) if weights[name] is not t)
        return y, [*tensors_in(y), *map(_laid_out_as, state, flat[first_state:])]

    # A state needs a gradient as soon as it takes up something that does, which may take several steps.
    output = None
    while True:
        with world.active(), refusing_python_draws(call.step) if output is None else contextlib.nullcontext():
            output, results = forward(fake_arguments())
        new_state = results[len(results) - call.state_spec.num_leaves :]
        grown = [
            i for i, t in enumerate(new_state, first_state) if t.requires_grad and any(needs_grad) and not needs_grad[i]
        ]
        grown = [i for i in grown if arguments[i].is_floating_point() or arguments[i].is_complex()]
        if not grown:
            break
        for index in grown:
            needs_grad[index] = True
    if not all(sizes.determine(size) for result in results for size in result.shape):
        raise StepError("Recurrent: the shape of the step's output must not depend on the data")

    def forward_and_backward(*flat: Tensor) -> list[Tensor | None]:
        primals, cotangents = flat[: len(arguments)], flat[len(arguments) :]
        _, results = forward(primals)
        pairs = [(result, g) for result, g in zip(results, cotangents, strict=True) if result.requires_grad]
        gradients: list[Tensor | None] = [None] * len(primals)
        wanted = [index for index, needed in enumerate(needs_grad) if needed]
        if pairs and wanted:
            with without_autocast(primals), NoRedraws():
                roots, seeds = zip(*pairs, strict=True)
                found = torch.autograd.grad(roots, [primals[i] for i in wanted], seeds, allow_unused=True)
            for index, gradient in zip(wanted, found, strict=True):
                gradients[index] = gradient.contiguous() if gradient is not None and index >= first_state else gradient
        return [*results, *gradients]

    module = world.trace(forward_and_backward, [*fake_arguments(), *map(world.like, results)])
    placeholders = module.graph.find_nodes(op="placeholder")
    _check_weights(call, module, placeholders, reassigned)
    for node in placeholders:
        for copy in [user for user in node.users if user.target is aten.clone.default]:
            copy.replace_all_uses_with(node)
            module.graph.erase_node(copy)
    return StepTrace(module, output, results, sizes, [*map(dimension_order, arguments)])


def _laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    """The same graph runs at every step, so the state must come back in the layout in which it went in."""
    if model.is_contiguous():
        return tensor.contiguous()
    order = sorted(range(model.dim()), key=model.stride, reverse=True)
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(model.dim())])


def _check_weights(call: StepCall, module: fx.GraphModule, inputs: list[fx.Node], reassigned: set[str]) -> None:
    buffers = dict(call.step.named_buffers())
    for name, node in zip(call.weight_names, inputs, strict=False):
        written = any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)
        if written or (name in reassigned and (node.users or name in buffers)):
            raise StepError(
                f"Recurrent: the step updates its buffer {name!r}; carry that value in the state instead "
                "(put a batch norm in eval mode, or use a group norm)"
            )
    for node in module.graph.find_nodes(op="get_attr"):
        constant = getattr(module, str(node.target))
        if getattr(constant, "requires_grad", False):
            raise StepError(
                f"Recurrent: the step uses a tensor of shape {list(constant.shape)} that needs a gradient but is not "
                "one of its own; make it a parameter or attribute of the step, or pass it in the state "
                "(and in place of a checkpoint inside the step, use recompute=True)"
            )
