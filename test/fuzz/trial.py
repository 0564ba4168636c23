"""One call: how a number turns into its arguments, and how its outcome is judged."""

import re
from dataclasses import dataclass
from random import Random

import torch
from records import FLOAT_DTYPES, Arguments, Record, as_tuple, assert_matches, map_tensors, tensors_in
from support.calls import private_calls
from torch import Tensor

from fuzz.mutations import disagreeing, with_hostile_values, with_other_strides

KINDS = {"valid": 1, "lopsided": 0.3, "hostile values": 3, "disagreeing": 3, "private": 3}
WELL_FORMED = ("valid", "lopsided")


@dataclass
class Trial:
    record: Record
    kind: str
    function: object
    arguments: Arguments

    def __str__(self):
        def describe(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}{'' if tensor.is_contiguous() else tensor.stride()}"

        return f"{self.kind}: {self.function.__name__} {map_tensors(describe, self.arguments)}"


def make_trial(record: Record, number: int) -> Trial:
    random = Random(f"{record.name} {number}")
    kinds = {kind: weight for kind, weight in KINDS.items() if kind != "private" or record.differentiable}
    (kind,) = random.choices(list(kinds), list(kinds.values()))
    arguments = record.arguments(
        number,
        random.choice(FLOAT_DTYPES),
        size=kind if kind == "lopsided" else random.choice(["tiny", "tiny", "small"]),
        count=random.choice([None] * 8 + [0, 1]),
        coordinate_dtype=None if kind == "lopsided" else random.choice([None] * 8 + list(FLOAT_DTYPES)),
    )
    function = random.choice([record.function, record.operator])
    if kind == "private":
        function, arguments = random.choice(private_calls(record, arguments) or [(record.operator, arguments)])
    if kind == "hostile values" or (kind == "private" and random.random() < 0.5):
        names = [name for name in arguments if tensors_in(arguments, [name])]
        chosen = random.sample(names, min(len(names), random.choice([1, 1, 2])))
        arguments = map_tensors(lambda tensor: with_hostile_values(random, tensor), arguments, chosen)
    elif kind not in WELL_FORMED:
        for name in random.sample(list(arguments), min(len(arguments), random.choice([1, 1, 2]))):
            arguments[name] = disagreeing(random, arguments[name])
    return Trial(record, kind, function, map_tensors(lambda tensor: with_other_strides(random, tensor), arguments))


def run_trial(trial: Trial) -> str:
    """Gives "matched", "refused", or "returned" for a private operator, which has no reference. Raises on a fault."""
    record, arguments = trial.record, trial.arguments
    with_gradients = all(tensor.is_floating_point() for tensor in tensors_in(arguments, record.differentiable))
    try:
        if trial.kind == "private":
            trial.function(**arguments)
            return "returned"
        actual = record.with_gradients(trial.function, arguments) if with_gradients else trial.function(**arguments)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        if trial.kind in WELL_FORMED or not is_clear(str(error), trial):
            raise
        return "refused"
    if trial.kind == "lopsided" and record.torchvision and record.differentiable:  # their references take seconds
        expected = record.by_torchvision(arguments)
        record.assert_matches(actual[: len(expected)], expected, arguments)
        return "matched"
    expected = record.expected(arguments) if with_gradients else record.reference(**arguments)
    if trial.kind in WELL_FORMED:
        record.assert_matches(actual, expected, arguments)
    else:
        assert_matches_despite_hostile_values(trial, actual, expected)
    return "matched"


def is_clear(message: str, trial: Trial) -> bool:
    """It names the operator or an argument, and is not torch's report of a fault."""
    if re.search("allocate memory|size calculation overflowed|integer multiplication overflow", message):
        return trial.kind == "private"  # a backward operator is told its gradient's shape, as torch.zeros is
    names = "|".join([trial.record.name, trial.function.__name__.partition(".")[0].lstrip("_"), *trial.arguments])
    return bool(re.search(names, message)) and not re.search("INTERNAL ASSERT|bad_alloc", message)


def assert_matches_despite_hostile_values(trial: Trial, actual, expected) -> None:
    """Agreement, but for what the order of a sum decides.

    NaN and infinity count as alike, and the error grows with the largest term. Values are compared only where both
    sides are finite if a partial sum may overflow, and so are gradients at a point that is not finite itself.
    """
    record, arguments = trial.record, trial.arguments
    variables = tensors_in(arguments, record.differentiable)
    largest_term = max(map(largest_finite, tensors_in(arguments, record.data)), default=0)
    may_overflow = any(largest_finite(tensor) > 1e29 for tensor in variables)
    has_derivative = all(tensor.isfinite().all() for tensor in variables)
    actual, expected = as_tuple(actual), as_tuple(expected)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        tolerance = record.tolerance_for(arguments)
        if got.is_floating_point() and got.shape == wanted.shape:
            if largest_term > 100:
                tolerance *= max(1.0, largest_term / max(largest_finite(wanted), 1.0))
            ours, theirs = ~got.isfinite(), ~wanted.to(got.dtype).isfinite()
            is_gradient = position >= max(1, len(actual) - len(variables))
            if may_overflow or (is_gradient and not has_derivative):
                ours = theirs = ours | theirs
            got, wanted = got.masked_fill(ours, torch.nan), wanted.masked_fill(theirs, torch.nan)
        assert_matches(got, wanted, tolerance, f"tensor {position} of the results and gradients,")


def largest_finite(tensor: Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0
