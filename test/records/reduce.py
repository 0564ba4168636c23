from functools import partial

import torch

from mylib import ops
from records import BadInput, Draw, Record


def sample(draw: Draw) -> dict:
    """The first dimension is the count, which may be 0, so it is never reduced: test_reduce.py covers that."""
    bounds = draw.choice([(9, 300, 9000)], [(4, 40, 150), (4, 40, 150)], [(2, 5, 5), (3, 37, 600), (3, 9, 7)])
    shape = [draw.extent(*bound) for bound in bounds]
    rank = 1 + len(shape)
    dims = [dim for dim in range(1, rank) if draw.choice(False, True)] or [draw.integer(1, rank - 1)]
    values = draw.normal(draw.count, *shape)
    return {
        # Coarse values tie. Finite differences need a sample without ties.
        "input": values if draw.size == "tiny" else values.mul(4).round(),
        "dim": [dim - draw.choice(0, rank) for dim in dims],
        "keepdim": draw.choice(False, True),
    }


def random_values(count, dtype, seed):
    """Integers over their whole range. Floats that often tie, among a few zeros, infinities and NaNs of both signs."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return (torch.rand(count, generator=generator) < 0.02) ^ bool(seed % 2)
    if not dtype.is_floating_point:
        return torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)
    values = torch.randn(count, generator=generator).mul(4).round().add(20 * (seed % 3 - 1)).to(dtype)
    special = torch.tensor([torch.nan, torch.inf, 0.0], dtype=dtype)
    values[torch.randint(count, (6,), generator=generator)[: seed % 7]] = torch.cat([special, -special])[: seed % 7]
    return values


def reference(input, dim=None, keepdim=False, *, largest):
    """Sorts each slice, and takes the mean of the entries that tie with the one at the wanted end."""
    named = range(input.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    reduced = sorted(d % input.dim() for d in named if input.dim())
    kept = [d for d in range(input.dim()) if d not in reduced]
    slices = input.permute(kept + reduced).unsqueeze(-1).flatten(len(kept))
    ordered = slices.detach().sort(-1).values  # NaN sorts last
    last = ordered[..., -1:]
    extreme = last if largest else torch.where(last.isnan(), last, ordered[..., :1])
    result = extreme.squeeze(-1)
    if input.is_floating_point():
        tied = (slices == extreme) | slices.isnan()
        mean = torch.where(tied, slices, 0).sum(-1) / tied.sum(-1)
        result = mean.clone()
        result.detach().copy_(extreme.squeeze(-1))  # the exact value, with the mean's derivatives
    return result.reshape([1 if d in reduced else n for d, n in enumerate(input.shape)]) if keepdim else result


def record(name: str, module: type, largest: bool) -> Record:
    return Record(
        name=name,
        schemas=(
            f"mylib::{name}(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor",
            "mylib::_reduce_backward(Tensor grad, Tensor input, Tensor result, int[1]? dim, bool keepdim, "
            "bool largest) -> Tensor",
        ),
        sample=sample,
        reference=partial(reference, largest=largest),
        data=("input",),
        differentiable=("input",),
        bad_inputs=(
            BadInput("no dimension", {"dim": []}, "dim=None"),
            BadInput("repeated dimension", lambda a: {"dim": [0, -a["input"].dim()]}, "each dimension once"),
            BadInput("dimension too high", lambda a: {"dim": [a["input"].dim()]}, "dim must be from"),
            BadInput("dimension too low", lambda a: {"dim": [-a["input"].dim() - 1]}, "dim must be from"),
            BadInput("size 0", lambda a: {"input": a["input"][:0], "dim": [0]}, "reduced dimension 0"),
            BadInput("all of nothing", lambda a: {"input": a["input"][:0], "dim": None}, "reduced dimension 0"),
            BadInput("complex", lambda a: {"input": a["input"].to(torch.complex64)}, "input must be.*ComplexFloat"),
        ),
        torchvision=torch.amax if largest else torch.amin,
        module=lambda a: (module(a["dim"], a["keepdim"]), (a["input"],)),
    )


RECORDS = [record("reduce_min", ops.ReduceMin, largest=False), record("reduce_max", ops.ReduceMax, largest=True)]
