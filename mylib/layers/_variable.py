"""Variables, and the recorder that turns what is done with them into an fx graph."""

import keyword
import operator
from collections.abc import Iterator
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from .._torch import tree_leaves
from ._inference import Inference, fixed_size
from ._tracing import first_line

if TYPE_CHECKING:
    _Proxy = Any  # lets a variable pass for a tensor
else:
    _Proxy = fx.Proxy

_RESERVED = frozenset((*keyword.kwlist, *dir(fx.GraphModule(nn.Module(), fx.Graph()))))


class Variable(_Proxy):
    """A tensor of a program: it has a shape and a dtype but no data, and takes torch functions and arithmetic.

    In ``shape``, a size that depends on the data prints as None and equals None; it can still be passed to
    ``reshape`` and the like.
    """

    tracer: "Recorder"

    @property
    def name(self) -> str:
        """The name by which ``no_grad`` knows this variable."""
        return self.node.meta["name"]

    @property
    def _value(self) -> Any:
        return self.tracer.inference.values[self.node]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(type(self._value), name):
            raise AttributeError(f"a variable has no attribute {name!r}")
        if callable(getattr(type(self._value), name)):
            return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, {describe(self._value)})"

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name!r} has no value while a program is declared; use torch.where to choose by data")

    def __len__(self) -> int:
        length = fixed_size(self._value.shape[0]) if self._value.dim() else None
        if length is None:
            raise TypeError(f"{self!r} has no fixed length; use .shape[0] for a size that depends on the data")
        return length

    def __iter__(self) -> Iterator["Variable"]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(f"{self!r} cannot be changed in place; use torch.where or masked_fill")


class _FreeSize(Variable):
    """A size that depends on the data."""

    def __repr__(self) -> str:
        return "None"

    def __eq__(self, other: object) -> Any:
        return other is None or self.tracer.create_proxy("call_function", operator.eq, (self, other), {})

    def __ne__(self, other: object) -> Any:
        return other is not None and self.tracer.create_proxy("call_function", operator.ne, (self, other), {})

    __hash__ = Variable.__hash__


def describe(value: Any) -> str:
    """As in ``float32[None, 3]``."""
    if isinstance(value, Variable):
        value = value._value
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')}{[fixed_size(size) for size in value.shape]}"


class Recorder(GraphAppendingTracer):
    """The graph of a program, and the parameters, constants and modules that it refers to."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.attributes: dict[str, Any] = {}
        self.inference = Inference(self.attributes)
        self.names: set[str] = set()
        self._aliases: dict[Tensor, Tensor] = {}

    def unused_name(self, stem: str) -> str:
        taken = {name.partition(".")[0] for name in (*self.names, *self.attributes)}
        return next(name for index in range(len(taken) + 1) if (name := f"{stem}_{index}") not in taken)

    def set_name(self, node: fx.Node, name: str) -> None:
        node.meta["name"] = name
        self.names.add(name)

    def register(self, name: str, attribute: Tensor | nn.Module) -> None:
        parts = name.split(".")
        if not all(part.isidentifier() or part.isdigit() for part in parts) or _RESERVED.intersection(parts):
            raise ValueError(f"name must be dotted identifiers, none a keyword or a module's attribute, got {name!r}")
        for other in self.attributes:
            if f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}."):
                raise ValueError(f"the name {name!r} clashes with {other!r}")
        self.attributes[name] = attribute

    def name_of(self, attribute: Tensor | nn.Module, stem: str) -> str:
        """The name of ``attribute``, which joins the program if it is new."""
        name = next((name for name, known in self.attributes.items() if known is attribute), None)
        if name is None:
            self.register(name := self.unused_name(stem), attribute)
        return name

    def erase_after(self, node_count: int) -> None:
        for node in reversed(list(self.graph.nodes)[node_count:]):
            self.inference.values.pop(node, None)
            self.graph.erase_node(node)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Variable) and a.tracer is not self:
            raise ValueError(f"{a!r} belongs to another program")
        if isinstance(a, Real) and type(a) not in (bool, int, float):  # numpy's, which fx cannot write as code
            return int(a) if isinstance(a, Integral) else float(a)
        if isinstance(a, Tensor):
            if not isinstance(a, nn.Parameter) and not a.requires_grad:
                a = self._aliases.setdefault(a, a.detach())  # a module's to() must not convert the caller's tensor
            name = self.name_of(a, "parameter" if isinstance(a, nn.Parameter) else "constant")
            node = self.graph.create_node("get_attr", name)
            node.meta["name"] = name
            self.inference.add(node)
            return node
        return super().create_arg(a)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        """Appends a call and infers its result. What is known without data (a rank, a dtype) comes back as it is."""
        node = self.graph.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs))
        label = target if isinstance(target, str) else target.__name__
        try:
            value = self.inference.add(node)
        except Exception as error:
            self.graph.erase_node(node)
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Variable | Tensor)]
            kind_of_error = TypeError if isinstance(error, TypeError) else ValueError
            raise kind_of_error(f"{label} of {', '.join(map(describe, tensors))}: {first_line(error)}") from error
        if isinstance(value, tuple | list):
            whole = Variable(node, self)
            items = [self.create_proxy("call_function", operator.getitem, (whole, i), {}) for i in range(len(value))]
            if hasattr(value, "_fields"):
                return type(value)(*items)
            return tuple(items) if isinstance(value, torch.Size) else type(value)(items)
        if isinstance(value, torch.SymInt) and fixed_size(value) is not None:
            return fixed_size(value)
        if not isinstance(value, Tensor | torch.device | torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        self.set_name(node, self.unused_name(node.name.rstrip("_0123456789")))
        return (_FreeSize if isinstance(value, torch.SymInt) else Variable)(node, self)
