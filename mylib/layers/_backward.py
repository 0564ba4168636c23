"""A program's forward and backward pass as one graph."""

import collections
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .._torch import rename
from ._drawing import draw
from ._inference import FreeDimension, fake_data
from ._python_random import PythonRandomError, refusing_python_draws
from ._tracing import TRACE_LOCK, FakeWorld, NoRedraws, autocast_state, first_line, without_autocast
from ._variable import describe
from ._weights import call_with, keeping_no_fakes

_MAX_VARIANTS = 32


class _Variant(NamedTuple):
    """A traced graph, and the conditions under which it is right."""

    module: fx.GraphModule
    gradient_names: list[str]
    setting: tuple[Any, ...]
    world: FakeWorld
    size_guards: Any
    draws_in_python: bool  # the graph then shows one outcome, and is not run


class BackwardGraph:
    """What ``Program.backward`` returns. Called with the data, it gives the loss and the gradients by parameter name.

    Attributes:
        graph_module: the ``fx.GraphModule``. It takes the parameters, the buffers and the data, and returns the loss
            and the gradients.
    """

    def __init__(
        self,
        forward: fx.GraphModule,
        data: Sequence[fx.Node],
        trainable: Mapping[str, nn.Parameter],
        examples: Mapping[FreeDimension, int],
    ) -> None:
        self._forward, self._data, self._trainable, self._examples = forward, data, trainable, examples
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(str(node.target), kind) for node in data])
        device = next(iter(self._state().values()), torch.empty(0)).device
        self._general = self._trace(examples, [torch.empty(0, dtype=n.meta["dtype"], device=device) for n in data])
        # torch traces some cases apart (sizes 0 and 1, another dtype, eval mode); each gets a graph on first use.
        self._special: collections.deque[_Variant] = collections.deque(maxlen=_MAX_VARIANTS)
        self.graph_module = self._general.module

    def __reduce__(self) -> tuple[Any, ...]:
        """Traced graphs hold fake tensors, so a copy traces its own."""
        declared = [(node.target, node.meta["shape"], node.meta["dtype"]) for node in self._data]
        return _redeclared, (self._forward, declared, self._trainable, self._examples)

    @property
    def graph(self) -> fx.Graph:
        """The fx graph of ``graph_module``."""
        return self.graph_module.graph

    def __str__(self) -> str:
        return self.graph_module.print_readable(print_output=False)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Draws the graph into an ``.svg`` file, or a ``.dot`` file for Graphviz."""
        draw(self.graph, ["loss", *(f"grad {name}" for name in self._general.gradient_names)], path)

    def __call__(self, /, *args: Tensor, **kwargs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        try:
            data = list(self.__signature__.bind(*args, **kwargs).arguments.values())
        except TypeError as error:
            raise TypeError(f"the backward graph takes the data {self.__signature__}: {error}") from None
        state = list(self._state().values())
        for node, tensor in zip(self._data, data, strict=True):
            _check_data(node, tensor, state)
        variant = self._variant_for(data)
        if variant.draws_in_python:
            with TRACE_LOCK, torch.inference_mode(False), torch.enable_grad():
                loss, found = self._by_autograd(state, [tensor.clone() for tensor in data])
            return loss.detach(), dict(zip(found, _unshared([*found.values()]), strict=True))
        with torch.no_grad(), without_autocast(data):
            loss, *gradients = variant.module(*state, *(tensor.contiguous() for tensor in data))
            return loss, dict(zip(variant.gradient_names, _unshared(gradients), strict=True))

    def _state(self) -> dict[str, Tensor]:
        return dict([*self._forward.named_parameters(), *self._forward.named_buffers()])

    def _state_names(self) -> list[str]:
        names_by_id = {id(parameter): name for name, parameter in self._trainable.items()}
        return [names_by_id.get(id(tensor), name) for name, tensor in self._state().items()]

    def _by_autograd(self, state: Sequence[Tensor], data: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        loss = call_with(self._forward, dict(zip(self._state(), state, strict=True)), data)
        if not loss.requires_grad:
            raise ValueError("the loss depends on nothing trainable: no gradient reaches a trainable parameter")
        by_name = dict(zip(self._state_names(), state, strict=True))
        with without_autocast([*state, *data]), NoRedraws():
            gradients = torch.autograd.grad(loss, [by_name[name] for name in self._trainable], allow_unused=True)
        return loss, {name: g for name, g in zip(self._trainable, gradients, strict=True) if g is not None}

    def _setting(self, data: Sequence[Tensor]) -> tuple[Any, ...]:
        types = [(tensor.dtype, tensor.device) for tensor in (*self._state().values(), *data)]
        return *types, autocast_state(data), *(module.training for module in self._forward.modules())

    def _free_sizes(self, data: Sequence[Tensor]) -> dict[FreeDimension, int]:
        return {
            (str(node.target), dim): tensor.shape[dim]
            for node, tensor in zip(self._data, data, strict=True)
            for dim, declared in enumerate(node.meta["shape"])
            if declared is None
        }

    def _variant_for(self, data: Sequence[Tensor]) -> _Variant:
        setting, sizes = self._setting(data), self._free_sizes(data)
        for variant in (self._general, *self._special):
            holds = variant.world.shape_env.evaluate_guards_expression
            if variant.setting == setting and holds(variant.size_guards, list(sizes.values())):
                return variant
        try:
            variant = self._trace(sizes, data)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            given = ", ".join(f"{node.target}={describe(t)}" for node, t in zip(self._data, data, strict=True))
            raise ValueError(f"the data do not fit the program ({given}): {first_line(error)}") from error
        self._special.appendleft(variant)
        return variant

    def _trace(self, examples: Mapping[FreeDimension, int], like: Sequence[Tensor]) -> _Variant:
        world = FakeWorld()
        state = self._state()
        trainable = {id(parameter) for parameter in self._trainable.values()}
        fake_state = [world.like(tensor, id(tensor) in trainable) for tensor in state.values()]
        data = [
            fake_data(world, node, examples, dtype=tensor.dtype, device=tensor.device)
            for node, tensor in zip(self._data, like, strict=True)
        ]
        gradient_names: list[str] = []

        def forward_and_backward(*inputs: Tensor) -> list[Tensor]:
            loss, gradients = self._by_autograd(inputs[: len(state)], inputs[len(state) :])
            gradient_names.extend(gradients)
            return [loss, *gradients.values()]

        draws_in_python = False
        try:
            with TRACE_LOCK, keeping_no_fakes(self._forward), refusing_python_draws(self._forward):
                module = world.trace(forward_and_backward, [*fake_state, *data])
        except PythonRandomError:
            draws_in_python = True
        _name_inputs(module, [*self._state_names(), *self.__signature__.parameters])
        symbols: list[Any] = list(self._free_sizes(data).values())
        guards = world.shape_env.produce_guards_expression(symbols, ignore_static=False)
        return _Variant(
            module,
            gradient_names,
            self._setting(like),
            world,
            compile(guards or "True", "guards", "eval"),
            draws_in_python,
        )


def _redeclared(forward: fx.GraphModule, declared: Sequence[Any], *rest: Any) -> BackwardGraph:
    graph = fx.Graph()
    for name, shape, dtype in declared:
        graph.placeholder(name).meta.update(shape=shape, dtype=dtype)
    return BackwardGraph(forward, list(graph.nodes), *rest)


def _name_inputs(module: fx.GraphModule, names: Sequence[str]) -> None:
    for node, name in zip(module.graph.find_nodes(op="placeholder"), names, strict=True):
        rename(node, name.replace(".", "_"))
        node.target = node.name
    module.recompile()


def _check_data(node: fx.Node, tensor: Any, state: Sequence[Tensor]) -> None:
    shape, dtype = node.meta["shape"], node.meta["dtype"]
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{node.target} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{node.target} must have shape {list(shape)}, got {list(tensor.shape)}")
    # Floating-point data may follow the parameters, after a module's .double() for one.
    converted = dtype.is_floating_point and tensor.is_floating_point() and any(t.dtype == tensor.dtype for t in state)
    if tensor.dtype != dtype and not converted:
        raise ValueError(f"{node.target} must have dtype {dtype}, got {tensor.dtype}")


def _unshared(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors that can each be clipped or scaled in place; autograd may give two parameters the same one."""
    seen = set()
    dense = [gradient.contiguous() for gradient in gradients]
    for index, gradient in enumerate(dense):
        address = gradient.untyped_storage().data_ptr()
        if address in seen:
            dense[index] = gradient.clone()
        seen.add(address)
    return dense
