"""How results and gradients are compared after a call with NaN, infinite or huge values.

An element that no such value reaches must be as accurate as ever. What is excused within their reach is listed in
records/_allowances.py.
"""

import functools

import torch
from records import Arguments, Record, assert_matches, map_tensors, tensors_in
from records._allowances import ALLOWANCES
from records._compare import LARGEST_ORDINARY, largest_finite
from torch import Tensor

MAY_OVERFLOW = 1e18  # its square is near the end of float32's range
HARMLESS = 0.75


def assert_matches_despite_hostile_values(record: Record, arguments: Arguments, actual, expected, reference) -> None:
    """`reference(arguments)` gave `expected`. It is asked again without the hostile values, to see their reach."""
    names = {*record.data, *record.differentiable, *record.boxes}
    variables, terms = tensors_in(arguments, record.differentiable), tensors_in(arguments, names)
    tolerance = record.tolerance_for(arguments)
    any_hostile = any((is_hostile(tensor) | is_denormal(tensor)).any() for tensor in terms)
    may_overflow = any(
        largest_finite(tensor) > MAY_OVERFLOW for tensor in (*variables, *tensors_in(arguments, record.boxes))
    )
    may_overflow |= any(is_denormal(tensor).any() for tensor in tensors_in(arguments, record.boxes))  # in a ratio
    may_overflow &= "overflow" in ALLOWANCES
    has_derivative = all(tensor.isfinite().all() for tensor in variables) or "no derivative" not in ALLOWANCES
    first_gradient = max(1, len(actual) - len(variables))

    @functools.cache
    def with_hostile_values_as(value: float):
        return reference(map_tensors(lambda tensor: replace_hostile(tensor, value), arguments, names))

    def is_among(variable: Tensor | None, names) -> bool:
        return any(variable is tensor for tensor in tensors_in(arguments, names))

    def reach(position: int) -> Tensor:
        wanted = expected[position]
        reached = ~wanted.isfinite()
        for value in (torch.nan, HARMLESS):
            other = with_hostile_values_as(value)[position]
            reached |= wanted != other if other.shape == wanted.shape else True
        variable = variables[position - first_gradient] if position >= first_gradient else None
        if is_among(variable, record.coordinates) and "whole point" in ALLOWANCES:
            reached |= ~variable.isfinite().all(-1, keepdim=True)
        if is_among(variable, record.boxes) and "whole box" in ALLOWANCES:
            reached |= (reached | is_hostile(variable)).any(-1, keepdim=True)
        return reached

    excused_errors = functools.cache(lambda: record.excused_errors(arguments))

    def compare(got: Tensor, wanted: Tensor, position: int, part: Tensor, scale: float, most: float, note: str) -> None:
        try:
            assert_matches(got[part], wanted[part], tolerance, note, [tolerance * scale])
        except AssertionError:
            errors = excused_errors()[position]
            excused = min(largest_finite(errors[part] if errors.shape == part.shape else errors), most)
            assert_matches(got[part], wanted[part], tolerance, note, [tolerance * scale + excused])

    for position, (got, wanted) in enumerate(zip(record.settled(actual, expected, arguments), expected, strict=True)):
        note = f"tensor {position} of the results and gradients,"
        if not got.is_floating_point() or got.shape != wanted.shape:
            assert_matches(got, wanted, tolerance, note)
            continue
        ours, theirs = ~got.isfinite(), ~wanted.to(got.dtype).isfinite()
        if "NaN for infinity" in ALLOWANCES:
            got, wanted = got.masked_fill(ours, torch.nan), wanted.masked_fill(theirs, torch.nan)
        if torch.allclose(got.double(), wanted.double(), tolerance + torch.finfo(got.dtype).eps, 0, equal_nan=True):
            continue
        reached = reach(position) if any_hostile else torch.zeros_like(ours)
        may_vanish = position >= first_gradient and record.boxes and "vanishing gradient" in ALLOWANCES
        least_scale = 1 / LARGEST_ORDINARY if may_vanish else 0.0
        compare(got, wanted, position, ~reached, least_scale, tolerance, f"{note} out of any hostile value's reach,")
        is_near_overflow = largest_finite(wanted) > MAY_OVERFLOW and "overflow" in ALLOWANCES
        if may_overflow or is_near_overflow or (position >= first_gradient and not has_derivative):
            reached &= ~(ours | theirs)
        scale = largest_finite(wanted) - largest_finite(wanted[reached]) + least_scale
        compare(got, wanted, position, reached, scale, torch.inf, note)


def is_hostile(tensor: Tensor) -> Tensor:
    return ~(tensor.abs() <= LARGEST_ORDINARY) if tensor.is_floating_point() else torch.zeros_like(tensor, dtype=bool)


def is_denormal(tensor: Tensor) -> Tensor:
    return (tensor != 0) & (tensor.double().abs() < torch.finfo(torch.float32).tiny)


def replace_hostile(tensor: Tensor, value: float) -> Tensor:
    return tensor.masked_fill(is_hostile(tensor), value) if tensor.is_floating_point() else tensor
