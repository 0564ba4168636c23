"""One call: how a number turns into its arguments, and how its outcome is judged."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from records import FLOAT_DTYPES, Arguments, Record, as_tuple, for_reference, map_tensors, tensors_in
from support.calls import private_calls

from fuzz.hostile import assert_matches_despite_hostile_values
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
    kinds = {kind: weight for kind, weight in KINDS.items() if kind != "private" or record.private_operators}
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
        calls = private_calls(record, arguments)
        function, arguments = random.choice(calls) if calls else (record.operator, arguments)
        kind = kind if calls else "disagreeing"
    if kind == "hostile values" or (kind == "private" and random.random() < 0.5):
        names = [name for name in arguments if tensors_in(arguments, [name])]
        chosen = random.sample(names, min(len(names), random.choice([1, 1, 2])))
        arguments = map_tensors(lambda tensor: with_hostile_values(random, tensor), arguments, chosen)
    elif kind not in WELL_FORMED:
        for name in random.sample(list(arguments), min(len(arguments), random.choice([1, 1, 2]))):
            arguments[name] = disagreeing(random, arguments[name])
    return Trial(record, kind, function, map_tensors(lambda tensor: with_other_strides(random, tensor), arguments))


def run_trial(trial: Trial, before_reference: Callable[[], None] = lambda: None) -> str:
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

    def reference(arguments):
        return record.expected(arguments) if with_gradients else as_tuple(record.reference(**for_reference(arguments)))

    before_reference()
    if trial.kind == "lopsided" and record.torchvision and record.differentiable:  # their references take seconds
        expected = record.by_torchvision(arguments)
        record.assert_matches(actual[: len(expected)], expected, arguments)
    elif trial.kind in WELL_FORMED:
        record.assert_matches(actual, reference(arguments), arguments)
    else:
        assert_matches_despite_hostile_values(record, arguments, as_tuple(actual), reference(arguments), reference)
    return "matched"


def is_clear(message: str, trial: Trial) -> bool:
    """It names the operator, or says what an argument must be. torch's own reports often hold a word such as "size"."""
    if re.search("allocate memory|size calculation overflowed|integer multiplication overflow", message):
        return trial.kind == "private"  # a backward operator is told its gradient's shape, as torch.zeros is
    if "to a fixed-size array of size" in message:  # torch refuses a list that does not fit the schema's `bool[2]`
        return trial.kind == "private"
    operators = "|".join(name.partition(".")[0].lstrip("_") for name in (trial.record.name, trial.function.__name__))
    named = re.search(rf"\b_?({operators})(_backward)?[:(]|\b({'|'.join(trial.arguments)}) must\b", message)
    return bool(named) and not re.search("INTERNAL ASSERT|bad_alloc", message)
