"""Ways to spoil an argument. Each takes a random source and a value, and leaves the value itself alone."""

import math
from random import Random

import torch
from support.layouts import LAYOUTS, expanded
from torch import Tensor

NON_FINITE = (math.nan, -math.nan, math.inf, -math.inf)
HUGE = (6e4, 2.0**24, 2.0**31, 2.0**32, 2.0**63, 1e30, 3e38, 1e300)
TINY = (0.0, 1e-7, 1e-40, 1e-45, 1e-310)
INTEGERS = (-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1)
DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.uint8, torch.bool, torch.complex64),
)


def hostile_float(random: Random) -> float:
    return random.choice([1, -1]) * random.choice(random.choice([NON_FINITE, HUGE, TINY, (0.5, 1.0, 2.0)]))


def with_other_strides(random: Random, tensor: Tensor) -> Tensor:
    return random.choice(LAYOUTS)(tensor) if random.random() < 0.4 else tensor


def with_hostile_values(random: Random, tensor: Tensor) -> Tensor:
    """Replaces a few elements, or now and then all of them."""
    flat = tensor.flatten().clone()
    for _ in range(random.randint(1, 3) if len(flat) else 0):
        where = slice(None) if random.random() < 0.05 else random.randrange(len(flat))
        if tensor.is_floating_point():
            flat[where] = torch.tensor(hostile_float(random), dtype=torch.float64)
        else:
            flat[where] = torch.tensor(random.choice(INTEGERS))
    return flat.view(tensor.shape)


def with_other_shape(random: Random, tensor: Tensor) -> Tensor:
    if tensor.numel() == 0 or tensor.dim() == 0:
        return tensor.unsqueeze(0)
    dim, other = random.randrange(tensor.dim()), random.randrange(tensor.dim())
    return random.choice(
        [
            lambda: tensor.narrow(dim, 0, 0).clone(),
            lambda: tensor.narrow(dim, 0, tensor.shape[dim] - 1).clone(),
            lambda: torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim),
            lambda: torch.cat([tensor, tensor], dim),
            lambda: tensor.select(dim, 0).clone(),
            lambda: tensor.unsqueeze(dim),
            lambda: tensor.transpose(dim, other),
            lambda: tensor.flatten()[0].clone(),
            lambda: expanded(tensor, dim),
        ]
    )()


def disagreeing(random: Random, value):
    """A value of the same Python type that probably does not fit the other arguments."""
    if isinstance(value, Tensor):
        if random.random() < 0.25:
            return value.to(random.choice(DTYPES))
        if not value.is_floating_point() and random.random() < 0.5:
            return with_hostile_values(random, value)
        return with_other_shape(random, value)
    if isinstance(value, (list, tuple)):
        items = list(value) or [0]
        position = random.randrange(len(items))
        spoiled = [*items[:position], disagreeing(random, items[position]), *items[position + 1 :]]
        return random.choice([spoiled, spoiled, spoiled, spoiled, items[:-1], items + items[-1:], []])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([*INTEGERS, value - 1, value + 1])
    if isinstance(value, float):
        return hostile_float(random)
    return random.choice(["", "unknown"]) if isinstance(value, str) else value
