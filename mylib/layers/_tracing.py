"""Fake tensors and ATen-level tracing, shared by programs and Recurrent."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._torch import (
    DimDynamic,
    FakeTensorMode,
    ShapeEnv,
    TorchDispatchMode,
    disable_current_modes,
    enable_python_dispatcher,
    guard_or_false,
    make_fx,
    schema_of,
    tree_leaves,
    unsafe_view,
)

aten = torch.ops.aten

# Tracing patches nn.Module and swaps fake tensors into the user's modules, so one thread traces at a time.
TRACE_LOCK = threading.RLock()


class _AnyConvolutionBackend(FakeTensorMode):
    """Choosing a backend by size would tie a graph to large batches, though the graph only names `convolution`."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (aten.convolution.default, aten.convolution_backward.default):
            return super().dispatch(func, types, args, kwargs)
        with self.shape_env.suppress_guards():
            result = super().dispatch(func, types, args, kwargs)
        if func is aten.convolution.default:  # the conditions that hold for any backend
            input, weight, *_, transposed, _, groups = args
            channels = weight.shape[0] if transposed else weight.shape[1] * groups
            if guard_or_false(input.shape[1] != channels) or any(guard_or_false(n < 1) for n in result.shape[2:]):
                raise ValueError(f"a convolution with weights {[*weight.shape]} cannot take {[*input.shape]}")
        return result


class _DifferentiableLSTM(TorchFunctionMode):
    """If its input needs no gradient, torch traces an LSTM as oneDNN's inference kernel, even when its weights do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trains = func is torch.lstm and any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(args))
        if trains and not args[0].requires_grad:
            args = (args[0].detach().requires_grad_(), *args[1:])
        return func(*args, **(kwargs or {}))


class FakeWorld:
    """Tensors without data, whose sizes may be symbols."""

    def __init__(self) -> None:
        self.shape_env = ShapeEnv()
        self.mode = _AnyConvolutionBackend(shape_env=self.shape_env, allow_non_fake_inputs=True)

    def free_size(self, name: str, example: int) -> torch.SymInt | int:
        """A symbol that takes the branches which ``example`` takes; torch keeps 0 and 1 as plain numbers."""
        source = _torch.LocalSource(name)
        symbol = self.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=example, source=source)

    def like(self, tensor: Tensor, requires_grad: bool = False, *, shape: Sequence[Any] | None = None) -> Tensor:
        """A contiguous fake of ``tensor``; or, given a ``shape``, one of that shape with the tensor's layout."""
        options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device, "requires_grad": requires_grad}
        order = None if shape is None else dimension_order(tensor)
        shape = tensor.shape if shape is None else shape
        with self.active():
            if order is None:
                return torch.empty(shape, **options)
            return torch.empty_strided(shape, dense_strides(shape, order), **options)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Runs torch on fake tensors with autograd on, whatever modes and hooks the caller has set."""

        def silence(record: logging.LogRecord) -> bool:
            return False

        log = logging.getLogger(FakeTensorMode.__module__)  # logs a traceback for each error that it also raises
        with (
            TRACE_LOCK,
            disable_current_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            _without_nan_checks(),
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
            enable_python_dispatcher(),
            _DifferentiableLSTM(),
            self.mode,
        ):
            log.addFilter(silence)
            try:
                yield
            finally:
                log.removeFilter(silence)

    def trace(self, function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor]) -> fx.GraphModule:
        """The ATen graph of ``function``. It mutates nothing, except by a final ``copy_`` into an input."""
        self.shape_env.pending_fresh_unbacked_symbols.clear()  # data-dependent sizes of earlier, untraced runs
        with self.active():
            module = make_fx(lambda *tensors: list(function(*tensors)))(*inputs)
            if any(map(_mutates, module.graph.nodes)):
                mutating = module
                with torch.no_grad(), without_autocast(inputs):
                    functional = torch.func.functionalize(lambda *tensors: mutating(*tensors))
                    module = make_fx(functional)(*[tensor.detach() for tensor in inputs])
        for node in list(module.graph.nodes):
            if node.target in (aten.detach.default, aten.alias.default):
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)
            elif node.target in (aten.view.default, unsafe_view):
                node.target = aten.reshape.default  # real strides may differ from the traced ones
        # Unused random draws stay, so that later ones get the numbers that they get in eager mode.
        module.graph.eliminate_dead_code(lambda node: is_random(node) or node.is_impure())
        module.recompile()
        return module


def _without_nan_checks() -> contextlib.AbstractContextManager[Any]:
    """Anomaly detection reads the gradients' values."""
    if not torch.is_anomaly_enabled():
        return contextlib.nullcontext()
    return torch.autograd.set_detect_anomaly(True, check_nan=False)


def dimension_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions of a gapless copy from the outermost in memory to the innermost, or None if it is contiguous."""
    if tensor.is_contiguous():
        return None
    copy = torch.empty_like(tensor, device="meta")
    strides, sizes = copy.stride(), copy.shape
    return None if copy.is_contiguous() else tuple(sorted(range(copy.dim()), key=lambda d: (-strides[d], -sizes[d])))


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


def _mutates(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    return schema is not None and schema.is_mutable


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class NoRedraws(TorchDispatchMode):
    """For a traced backward pass. A checkpoint rewinds the generator to draw again, which a graph does not record."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() and torch.Tag.nondeterministic_seeded in func.tags:
            raise ValueError("a checkpoint around random numbers would give wrong gradients; remove it")
        return func(*args, **(kwargs or {}))


def ancestors(nodes: Iterable[fx.Node], stop_at: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """``nodes`` and all that they are computed from, short of ``stop_at``."""
    boundary = set(stop_at)
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and node not in boundary:
            found.add(node)
            pending += node.all_input_nodes
    return found


def subgraph(graph: fx.Graph, inputs: Sequence[fx.Node], outputs: Any, also: Iterable[fx.Node] = ()) -> fx.Graph:
    """The part of ``graph`` that leads from ``inputs`` to ``outputs`` (any nesting of nodes) and to ``also``."""
    wanted = list(also)
    fx.node.map_arg(outputs, wanted.append)
    needed = ancestors(wanted, stop_at=inputs)
    part = fx.Graph()
    copies = {node: part.placeholder(str(node.target) if node.op == "placeholder" else node.name) for node in inputs}
    for node in graph.nodes:
        if node in needed:
            copies[node] = part.node_copy(node, copies.__getitem__)
            copies[node].meta = {"val": node.meta["val"]} if "val" in node.meta else {}
    part.output(fx.node.map_arg(outputs, copies.__getitem__))
    return part


def autocast_state(tensors: Iterable[Tensor]) -> tuple[tuple[str, torch.dtype], ...]:
    """The device types of ``tensors`` on which autocast is on, each with its dtype."""
    kinds = sorted({tensor.device.type for tensor in tensors})
    enabled = (kind for kind in kinds if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)


@contextlib.contextmanager
def without_autocast(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For traced graphs, which hold their casts already, and for backward passes."""
    with contextlib.ExitStack() as stack:
        for kind, _ in autocast_state(tensors):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
