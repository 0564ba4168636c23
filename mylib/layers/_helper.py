"""What all layers share: inputs, names, parameters, the bias and the activation."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch import tree_leaves
from ._program import active_recorder
from ._variable import Variable, describe

Initializer = Callable[[Tensor], Any]
Inputs = Variable | Sequence[Variable]
Activation = str | Callable[[Any], Any] | None

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "elu": F.elu,
    "gelu": F.gelu,
    "leaky_relu": F.leaky_relu,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softmax": torch.softmax,
    "softplus": F.softplus,
    "tanh": torch.tanh,
}


@dataclasses.dataclass(frozen=True)
class ParamAttr:
    """How a layer makes one parameter.

    Args:
        name: its name in the program and in state dicts. Layers that give the same name share the parameter.
        initializer: fills the tensor in place, as the functions of ``torch.nn.init`` do, or returns a new one.
        trainable: False keeps the parameter out of training.
    """

    name: str | None = None
    initializer: Initializer | None = None
    trainable: bool = True


Attr = ParamAttr | str | None
Attrs = Attr | Sequence[Attr]


class LayerHelper:
    """The common part of a layer, used as ``with LayerHelper("kind", input, ...) as helper:``.

    An error inside the block is raised with the layer's name and input shapes, and leaves the program as it was.

    Args:
        kind: the layer's type, from which its name is made if none is given.
        input: one variable or several.
        name: names the result, and is the prefix of the parameters' names.
        param_attr: one ``ParamAttr`` or name for each input, or one for all.
        bias_attr: the same for the bias; False for no bias.
        act: the name of an activation, or a function of a variable.
    """

    def __init__(
        self,
        kind: str,
        input: Inputs,
        *,
        name: str | None = None,
        param_attr: Attrs = None,
        bias_attr: Attr | bool = None,
        act: Activation = None,
    ) -> None:
        self._recorder = active_recorder(kind)
        self.inputs: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
        if not self.inputs or not all(isinstance(x, Variable) for x in self.inputs):
            got = ", ".join(type(x).__name__ for x in self.inputs) or "none"
            raise TypeError(f"{kind} takes variables, which `data` and other layers give; got {got}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"{kind}: name must be a non-empty string, got {name!r}")
        self.name = name or self._recorder.unused_name(kind)
        self._title = f"{kind} {self.name!r} on {', '.join(map(describe, self.inputs))}"
        self._param_attr, self._bias_attr, self._act = param_attr, bias_attr, act
        if any(x.tracer is not self._recorder for x in self.inputs):
            raise ValueError(f"{self._title}: an input belongs to another program")

    def __enter__(self) -> "LayerHelper":
        recorder = self._recorder
        self._before = len(recorder.graph.nodes), set(recorder.attributes), set(recorder.names)
        recorder.names.add(self.name)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        node_count, attributes, self._recorder.names = self._before
        self._recorder.erase_after(node_count)
        for name in set(self._recorder.attributes) - attributes:
            del self._recorder.attributes[name]
        if type(error) in (TypeError, ValueError):
            error.args = (f"{self._title}: {error}",)

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point dtype that all inputs have."""
        dtypes = [x.dtype for x in self.inputs]
        if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
            raise ValueError(f"the inputs must have one floating-point dtype, got {', '.join(map(str, dtypes))}")
        return dtypes[0]

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records ``function`` as one node, without looking inside it."""
        return self._recorder.create_proxy("call_function", function, args, kwargs)

    def call_module(self, module: nn.Module, *args: Any) -> Any:
        """Records a call of ``module``, which joins the program under the layer's name."""
        name = next((name for name, known in self._recorder.attributes.items() if known is module), None)
        if name is None:
            self._recorder.register(name := self.name, module)
        return self._recorder.create_proxy("call_module", name, args, {})

    def parameter(self, attr: Attr, suffix: str, shape: Sequence[int], initializer: Initializer) -> nn.Parameter:
        """The parameter that ``attr`` names, or else ``<layer>.<suffix>``; it is made if it does not exist yet."""
        attr = _as_attr(attr)
        name = attr.name or f"{self.name}.{suffix}"
        shared = self._recorder.attributes.get(name)
        if not isinstance(shared, nn.Parameter):
            values = torch.zeros(tuple(shape), dtype=self.dtype)
            _initialize(values, attr.initializer or initializer)
            self._recorder.register(name, parameter := nn.Parameter(values, attr.trainable))
            return parameter
        if (shared.shape, shared.dtype) != (tuple(shape), self.dtype):
            raise ValueError(
                f"the shared parameter {name!r} is {describe(shared)}, but {self.dtype}{[*shape]} is needed"
            )
        if shared.requires_grad and not attr.trainable:
            raise ValueError(f"the shared parameter {name!r} is trainable, but trainable=False is asked for here")
        return shared

    def weights(self, shapes: Sequence[Sequence[int]]) -> list[nn.Parameter]:
        """A weight for each input, by default uniform within 1 / sqrt(fan-in of the whole layer)."""
        attrs: Any = self._param_attr
        attrs = attrs if isinstance(attrs, list | tuple) else [attrs] * len(self.inputs)
        if len(attrs) != len(self.inputs):
            raise ValueError(f"param_attr must have one entry for each of {len(self.inputs)} inputs, got {len(attrs)}")
        bound = max(1, sum(math.prod(shape[1:]) for shape in shapes)) ** -0.5
        uniform = functools.partial(nn.init.uniform_, a=-bound, b=bound)
        return [
            self.parameter(attr, f"weight_{index}" if len(attrs) > 1 else "weight", shape, uniform)
            for index, (attr, shape) in enumerate(zip(attrs, shapes, strict=True))
        ]

    def biases(self, size: int) -> list[nn.Parameter | None]:
        """A bias for each input's term of the sum: the layer's own (zeros by default) for the first, then None."""
        attr = None if isinstance(self._bias_attr, bool) else self._bias_attr
        bias = None if self._bias_attr is False else self.parameter(attr, "bias", [size], nn.init.zeros_)
        return [bias, *[None] * (len(self.inputs) - 1)]

    def sum(self, terms: Iterable[Any]) -> Any:
        """Adds the inputs' terms, which must have one shape."""
        first, *others = terms
        for other in others:
            if declared_shape(other) != declared_shape(first):
                raise ValueError(f"the inputs give terms of different shapes, {describe(first)} and {describe(other)}")
        return functools.reduce(operator.add, others, first)

    def finish(self, result: Any, feature_dim: int | None = None) -> Any:
        """Applies the activation and names the result. Softmax and cross_entropy work along ``feature_dim``."""
        if self._act == "softmax":
            logits, result = result, torch.softmax(result, -1 if feature_dim is None else feature_dim)
            result.node.meta["logits"] = logits
        elif callable(self._act):
            result = self._act(result)
        elif self._act in _ACTIVATIONS:
            result = _ACTIVATIONS[self._act](result)
        elif self._act is not None:
            raise ValueError(f"act must be None, a function or one of {[*_ACTIVATIONS]}, got {self._act!r}")
        for variable in tree_leaves(result):
            if isinstance(variable, Variable):
                self._recorder.set_name(variable.node, self.name)
                variable.node.meta["feature_dim"] = feature_dim
        return result


def _initialize(values: Tensor, initializer: Initializer) -> None:
    """Ignoring the result of ``torch.randn_like`` would leave zeros, and a network that does not learn."""
    result = initializer(values)
    if not isinstance(result, Tensor) or result.untyped_storage().data_ptr() == values.untyped_storage().data_ptr():
        return
    if result.shape != values.shape:
        raise ValueError(f"initializer must fill or return a tensor of shape {[*values.shape]}, got {[*result.shape]}")
    values.copy_(result.detach())


def _as_attr(attr: Attr) -> ParamAttr:
    if attr is None or isinstance(attr, str):
        return ParamAttr(attr)
    if not isinstance(attr, ParamAttr):
        raise TypeError(f"a parameter is described by a ParamAttr, a name or None, got {attr!r}")
    return attr


def declared_shape(variable: Any) -> list[int | None]:
    """The shape, with None for each size that depends on the data."""
    return [size if isinstance(size, int) else None for size in variable.shape]


def check_int(argument: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or isinstance(value, Variable):
        raise TypeError(f"{argument} must be an int, got {value!r}")
    if value < minimum:
        raise ValueError(f"{argument} must be at least {minimum}, got {value}")
    return operator.index(value)
