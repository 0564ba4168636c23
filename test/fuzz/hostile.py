"""How results and gradients are compared after a call with NaN, infinite or huge values.

An element that no such value reaches must be as accurate as ever. Within their reach, NaN and infinity count as alike,
and the error may grow with the largest term. There alone, a value that is not finite on one side is excused, if a
partial sum may overflow or the gradient is taken at a point that is not finite itself.
"""

import functools

import torch
from records import Arguments, Record, assert_matches, map_tensors, tensors_in
from records._compare import LARGEST_ORDINARY
from torch import Tensor

MAY_OVERFLOW = 1e18  # its square is near the end of float32's range
HARMLESS = 0.75


def assert_matches_despite_hostile_values(record: Record, arguments: Arguments, actual, expected, reference) -> None:
    """`reference(arguments)` gave `expected`. It is asked again without the hostile values, to see their reach."""
    names = {*record.data, *record.differentiable}
    variables, terms = tensors_in(arguments, record.differentiable), tensors_in(arguments, names)
    tolerance = record.tolerance_for(arguments)
    any_hostile = any((is_hostile(tensor) | is_denormal(tensor)).any() for tensor in terms)
    largest_term = max(map(largest_finite, terms), default=0.0)
    may_overflow = any(largest_finite(tensor) > MAY_OVERFLOW for tensor in variables)
    may_overflow |= any(is_denormal(tensor).any() for tensor in tensors_in(arguments, record.boxes))  # in a ratio
    has_derivative = all(tensor.isfinite().all() for tensor in variables)
    first_gradient = max(1, len(actual) - len(variables))

    @functools.cache
    def with_hostile_values_as(value: float):
        return reference(map_tensors(lambda tensor: replace_hostile(tensor, value), arguments, names))

    def reach(position: int) -> Tensor:
        wanted = expected[position]
        reached = ~wanted.isfinite()
        for value in (torch.nan, HARMLESS):
            other = with_hostile_values_as(value)[position]
            reached |= wanted != other if other.shape == wanted.shape else True
        variable = variables[position - first_gradient] if position >= first_gradient else None
        if any(variable is tensor for tensor in tensors_in(arguments, record.coordinates)):
            reached |= ~variable.isfinite().all(-1, keepdim=True)  # one coordinate spoils its whole point or box
        if any(variable is tensor for tensor in tensors_in(arguments, record.boxes)):
            reached |= (reached | is_hostile(variable)).any(-1, keepdim=True)
        return reached

    for position, (got, wanted) in enumerate(zip(record.settled(actual, expected, arguments), expected, strict=True)):
        note = f"tensor {position} of the results and gradients,"
        if not got.is_floating_point() or got.shape != wanted.shape:
            assert_matches(got, wanted, tolerance, note)
            continue
        ours, theirs = ~got.isfinite(), ~wanted.to(got.dtype).isfinite()
        got, wanted = got.masked_fill(ours, torch.nan), wanted.masked_fill(theirs, torch.nan)
        rounding = tolerance + torch.finfo(got.dtype).eps
        if torch.allclose(got.double(), wanted.double(), rounding, tolerance, equal_nan=True):
            continue
        reached = reach(position) if any_hostile else torch.zeros_like(ours)
        assert_matches(got[~reached], wanted[~reached], tolerance, f"{note} out of any hostile value's reach,")
        if may_overflow or (position >= first_gradient and not has_derivative):
            reached &= ~(ours | theirs)
        scale = max(largest_term, largest_finite(wanted), 1.0) / max(largest_finite(wanted[reached]), 1.0)
        assert_matches(got[reached], wanted[reached], tolerance * scale, note)


def is_hostile(tensor: Tensor) -> Tensor:
    return ~(tensor.abs() <= LARGEST_ORDINARY) if tensor.is_floating_point() else torch.zeros_like(tensor, dtype=bool)


def is_denormal(tensor: Tensor) -> Tensor:
    return (tensor != 0) & (tensor.double().abs() < torch.finfo(torch.float32).tiny)


def replace_hostile(tensor: Tensor, value: float) -> Tensor:
    return tensor.masked_fill(is_hostile(tensor), value) if tensor.is_floating_point() else tensor


def largest_finite(tensor: Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0
