"""The record type."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mylib import ops
from mylib.ops._definition import defined_operators, definition_of
from records._allowances import ALLOWANCES
from records._compare import as_tuple, assert_matches, largest_finite
from records._draw import Draw, Size

Arguments = dict[str, Any]
FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def map_tensors(function: Callable[[Tensor], Any], arguments: Arguments, names: Iterable[str] | None = None):
    """`arguments` with `function` applied to each tensor, in lists too, of the named ones (by default, of all)."""

    def visit(value):
        if isinstance(value, (list, tuple)):
            return type(value)(visit(item) for item in value)
        return function(value) if isinstance(value, Tensor) else value

    chosen = set(arguments if names is None else names)
    return {name: visit(value) if name in chosen else value for name, value in arguments.items()}


def tensors_in(arguments: Arguments, names: Iterable[str] | None = None) -> list[Tensor]:
    """The tensors that `map_tensors` would visit, in its order."""
    found = []
    map_tensors(found.append, arguments, names)
    return found


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def for_reference(arguments: Arguments) -> Arguments:
    return map_tensors(lambda tensor: widened(tensor.detach().cpu()), arguments)


@dataclass(frozen=True)
class BadInput:
    """A call that must raise, through the Python function and through torch.ops."""

    label: str
    change: Arguments | Callable[[Arguments], Arguments]
    """The arguments to replace in a valid float32 sample (seed 0, count 5), or a function of that sample."""
    message: str
    """A regular expression to find in the error."""
    needs_values: bool = False
    """Only a tensor's values show the fault, so meta tensors cannot, and CUDA asserts on the device."""

    def applied_to(self, arguments: Arguments) -> Arguments:
        return arguments | (self.change(arguments) if callable(self.change) else self.change)


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that the generic tests need to know of one operator. Its result is a tensor, or tuples and lists of them."""

    name: str
    """The name in `mylib.ops` and in `torch.ops.mylib`. A private operator that a Python function wraps has a record
    under its own name, such as "_encode_rle", and the tests then call it directly."""
    schemas: tuple[str, ...]
    """`str(op.default._schema)` of the operator and of each private operator behind it. The samples must reach
    them all, but for those named `_check_...`, which a shape rule in Python calls to refuse bad input, and
    `..._lines`, which call the operator for a Python function that holds its counts as text."""
    sample: Callable[[Draw], Arguments]
    """Valid keyword arguments, in a form that both the function and torch.ops take. Over the seeds, samples should
    reach every option and every path of the kernel. See `Draw`."""
    reference: Callable[..., Any]
    """The operator in plain torch, called with a sample's keywords and differentiated by autograd. It gets float64 or
    float32 CPU tensors (half precision is widened first) and may answer in either. The fuzzer also gives it NaN,
    infinite and huge values that the operator accepted, thousands of times: keep it to milliseconds."""
    data: tuple[str, ...] = ()
    """Arguments (tensors, lists of them or None) that take the dtype under test: features, weights, scores."""
    coordinates: tuple[str, ...] = ()
    """Arguments that may have another floating dtype than the data, and are never narrowed: boxes, offsets."""
    discrete: tuple[str, ...] = ()
    """Boolean or integer data, which keeps its dtype: masks, labels. As with the two above, any reordering or
    repetition of its elements must be valid."""
    differentiable: tuple[str, ...] = ()
    """Arguments that get a gradient whenever a result is floating. The suite checks that no other does."""
    boxes: tuple[str, ...] = ()
    """Arguments whose rows are boxes in a formula. A hostile value that reaches a box's gradient reaches all of it."""
    is_one_less_a_term: bool = False
    """The result is 1 less a term near 1, and so has a rounding of 1 however small it is."""
    finite_differences: bool = True
    """False where the gradient is, on purpose, not the slope of the result."""
    undecided: Callable[..., Any] | None = None
    """Called as `reference` is. The elements of a thresholded or argmax result that lie within rounding of the
    decision, and so may differ: a mask that broadcasts to the result, None, or a tuple of these for several results.
    For a result that counts such decisions, a floating tensor says how far each element may be off."""
    bad_inputs: tuple[BadInput, ...]
    torchvision: Callable[..., Any] | None = None
    """torchvision's operator (or torch's own), called with a sample's keywords, in float32 and float64."""
    torchvision_gradients: bool = True
    """False where torchvision's backward is not the derivative of its forward."""
    module: Callable[[Arguments], tuple[nn.Module, tuple]] | None = None
    """From a sample, the operator's module and the inputs for which it gives the function's result."""
    data_dependent_shape: bool = False
    """The result's shape depends on values, so vmap and meta tensors do not apply."""
    autocast: tuple[str, ...] = ()
    """Arguments that autocast narrows. All others must reach the kernel as they are."""
    result_dtypes: Callable[[Arguments], tuple[torch.dtype, ...]] | None = None
    """The dtype of each result. By default the reference's, or that of the first of `data` for a floating one."""
    python_only: tuple[str, ...] = ()
    """Parameters of the Python function that the schema lacks, such as aliases."""
    tolerance: float | Callable[[Arguments], float] = 0.0
    """An accuracy that the operator documents, where that is coarser than rounding. It may depend on the call."""

    @property
    def is_public(self) -> bool:
        return not self.name.startswith("_")

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(ops if self.is_public else torch.ops.mylib, self.name)

    @property
    def operator(self) -> torch._ops.OpOverload:
        return getattr(torch.ops.mylib, self.name).default

    @property
    def definition(self) -> Callable[..., Any] | None:
        """The operator's plain-torch definition, as a function of a sample's keywords."""
        return definition_of(self.name) if self.name in defined_operators() else None

    @property
    def private_operators(self) -> set[str]:
        """The qualified names of those that a call or its backward passes can reach."""
        names = {schema.partition("(")[0] for schema in self.schemas} - {f"mylib::{self.name}"}
        return {name for name in names if not name.startswith("mylib::_check_") and not name.endswith("_lines")}

    @property
    def floating(self) -> tuple[str, ...]:
        return self.data + self.coordinates

    def seeds_with_gradients(self, how_many: int, size: Size = "small") -> list[int]:
        """The first seeds whose options give a floating result: a threshold, for one, makes it a mask."""

        def has_gradient(seed):
            return any(r.is_floating_point() for r in as_tuple(self.function(**self.arguments(seed, size=size))))

        seeds = list(itertools.islice(filter(has_gradient, range(20 * how_many)), how_many))
        assert len(seeds) == how_many, f"too few samples of {self.name} have a floating result"
        return seeds

    def arguments(
        self,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        size: Size = "small",
        count: int | None = None,
        coordinate_dtype: torch.dtype | None = None,
        emptied: int | None = None,
    ) -> Arguments:
        """A sample with its data in `dtype`. Coordinates are by default float32, or float64 beside float64."""
        arguments = self.sample(Draw(seed, size, count, emptied))
        coordinate_dtype = coordinate_dtype or torch.promote_types(dtype, torch.float32)
        arguments = map_tensors(lambda tensor: tensor.to(dtype), arguments, self.data)
        arguments = map_tensors(lambda tensor: tensor.to(coordinate_dtype), arguments, self.coordinates)
        return map_tensors(lambda tensor: tensor.to(device), arguments)

    def with_gradients(
        self, function: Callable[..., Any], arguments: Arguments, change_upstream=lambda gradient: gradient
    ) -> tuple[Tensor, ...]:
        """The results of `function`, then the gradients of the differentiable arguments for a fixed upstream one."""
        arguments = map_tensors(lambda tensor: tensor.detach().requires_grad_(), arguments, self.differentiable)
        leaves = tensors_in(arguments, self.differentiable)
        results = as_tuple(function(**arguments))
        connected = [result for result in results if result.requires_grad]
        if connected and leaves:
            upstream = [change_upstream(upstream_gradient(result)) for result in connected]
            gradients = torch.autograd.grad(connected, leaves, upstream, materialize_grads=True)
        else:  # a reference need not connect an empty result
            gradients = [torch.zeros_like(leaf) for leaf in leaves]
        return tuple(tensor.detach() for tensor in (*results, *gradients))

    def expected(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """What `with_gradients` should give, by the reference."""
        return self.with_gradients(self.reference, for_reference(arguments))

    def by_torchvision(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """`expected` by torchvision, less the gradients if it gets those wrong."""
        arguments = for_reference(arguments)
        if self.torchvision_gradients:
            return self.with_gradients(self.torchvision, arguments)
        return as_tuple(self.torchvision(**arguments))

    def tolerance_for(self, arguments: Arguments) -> float:
        """The rounding of the narrowest type that a call with `arguments` computes in."""
        double = all(tensor.dtype == torch.float64 for tensor in tensors_in(arguments) if tensor.is_floating_point())
        documented = self.tolerance(arguments) if callable(self.tolerance) else self.tolerance
        return max(documented * ("documented accuracy" in ALLOWANCES), 1e-11 if double else 3e-5)

    def undecided_in(self, arguments: Arguments) -> tuple[Tensor | None, ...]:
        masks = self.undecided(**for_reference(arguments)) if self.undecided and "undecided" in ALLOWANCES else ()
        return tuple(masks) if isinstance(masks, (tuple, list)) else (masks,)

    def settled(self, actual, expected, arguments: Arguments) -> tuple[Tensor, ...]:
        """`actual`, with the values of `expected` where they are undecided."""
        actual, expected = list(as_tuple(actual)), as_tuple(expected)
        for position, mask in enumerate(self.undecided_in(arguments)):
            got, wanted = actual[position], expected[position]
            if mask is not None and got.shape == wanted.shape:
                mask = (got.cpu() - wanted.cpu()).abs() <= mask if mask.is_floating_point() else mask
                actual[position] = torch.where(mask.to(got.device).expand_as(got), wanted.to(got), got)
        return tuple(actual)

    def excused_errors(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """For each element of the results and gradients, the error that cancellation excuses."""
        tolerance, generator = self.tolerance_for(arguments), torch.Generator().manual_seed(0)

        def nudged(tensor):  # away from 0, so that an image's index in a row of coordinates stays what it is
            if not tensor.is_floating_point():
                return tensor
            return tensor * (1 + tolerance / 4 * torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype))

        def nearby():
            moved = map_tensors(nudged, for_reference(arguments), self.floating)
            if all(tensor.is_floating_point() for tensor in tensors_in(moved, self.differentiable)):
                return self.with_gradients(self.reference, moved, nudged)
            return as_tuple(self.reference(**moved))

        errors = []
        for first, *others in zip(*(nearby() for _ in range(5)), strict=True):
            moves = torch.stack(
                [other.double() - first.double() for other in (first, *others) if other.shape == first.shape]
            )
            least = torch.finfo(first.dtype).eps if self.is_one_less_a_term and not errors else 0.0
            errors.append(moves.abs().nan_to_num(0, 0).amax(0).clamp(min=least) * ("cancellation" in ALLOWANCES))
        return tuple(errors)

    def assert_matches(self, actual, expected, arguments: Arguments, note: str = "") -> None:
        """Compares results, and any gradients that follow them. Allowances are costly, so they come last."""
        tolerance, note = self.tolerance_for(arguments), f"{self.name} {note}"
        with contextlib.suppress(AssertionError):
            assert_matches(actual, expected, tolerance, note)
            return
        self._assert_excused(self.settled(actual, expected, arguments), expected, arguments, note, slice(None))

    def assert_gradients_match(self, actual, expected, arguments: Arguments, note: str = "") -> None:
        gradients = slice(-len(tensors_in(arguments, self.differentiable)), None)
        self._assert_excused(actual, expected, arguments, f"{self.name} {note}", gradients)

    def _assert_excused(self, actual, expected, arguments: Arguments, note: str, part: slice) -> None:
        tolerance = self.tolerance_for(arguments)
        with contextlib.suppress(AssertionError):
            assert_matches(actual, expected, tolerance, note)
            return
        assert_matches(actual, expected, tolerance, note, [tolerance] * len(as_tuple(actual)))  # past any excuse
        errors = self.excused_errors(arguments)[part]
        assert_matches(actual, expected, tolerance, note, [min(largest_finite(error), tolerance) for error in errors])


def upstream_gradient(result: Tensor) -> Tensor:
    """Values that depend on the shape alone and are exact in every floating dtype."""
    steps = torch.randint(-32, 33, result.shape, generator=torch.Generator().manual_seed(0))
    return (steps / 16).to(result.device, result.dtype)
