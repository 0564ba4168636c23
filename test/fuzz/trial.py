"""One call: how a number turns into its arguments, and how its outcome is judged."""

import re
from dataclasses import dataclass
from random import Random

import torch
from records import FLOAT_DTYPES, Arguments, Record, as_tuple, assert_matches, map_tensors, tensors_in
from support.calls import private_calls
from torch import Tensor

from fuzz.mutations import disagreeing, with_hostile_values, with_other_strides

KINDS = {"valid": 1, "hostile values": 3, "disagreeing": 3, "private": 3}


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
        size=random.choice(["tiny", "tiny", "small"]),
        count=random.choice([None] * 8 + [0, 1]),
        coordinate_dtype=random.choice([None] * 8 + list(FLOAT_DTYPES)),
    )
    function = random.choice([record.function, record.operator])
    if kind == "private":
        function, arguments = random.choice(private_calls(record, arguments) or [(record.operator, arguments)])
    if kind == "hostile values" or (kind == "private" and random.random() < 0.5):
        names = [name for name in arguments if tensors_in(arguments, [name])]
        chosen = random.sample(names, min(len(names), random.choice([1, 1, 2])))
        arguments = map_tensors(lambda tensor: with_hostile_values(random, tensor), arguments, chosen)
    elif kind != "valid":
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
        if trial.kind == "valid" or not is_clear(str(error), trial):
            raise
        return "refused"
    expected = record.expected(arguments) if with_gradients else record.reference(**arguments)
    if trial.kind == "valid":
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
    """The order of a sum decides whether it ends as NaN or infinite, and its error grows with its largest term."""
    record, arguments = trial.record, trial.arguments
    data = [tensor for tensor in tensors_in(arguments, record.data) if tensor.is_floating_point()]
    largest_term = max([1.0, *map(largest_finite, data)])
    for position, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        tolerance = record.tolerance_for(arguments)
        if got.is_floating_point() and got.shape == wanted.shape:
            if largest_term > 100:
                tolerance *= max(1.0, largest_term / max(largest_finite(wanted), 1.0))
            overflows = ~wanted.to(got.dtype).isfinite()
            got, wanted = got.where(got.isfinite(), torch.nan), wanted.masked_fill(overflows, torch.nan)
        assert_matches(got, wanted, tolerance, f"tensor {position} of the results and gradients,")


def largest_finite(tensor: Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0
