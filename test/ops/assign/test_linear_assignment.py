import itertools
import math

import pytest
import torch
from records.linear_assignment import by_scipy

from mylib.ops import linear_assignment


def rank_of(costs, matches):
    """How many pairs are not finite, and then the exact total of the others."""
    used = [costs[row][column] for column, row in enumerate(matches) if row >= 0]
    return sum(not math.isfinite(cost) for cost in used), math.fsum(cost for cost in used if math.isfinite(cost))


def assert_is_a_full_matching(costs, matches):
    rows = [row for row in matches if row >= 0]
    assert len(rows) == len(set(rows)) == min(costs.shape)


def test_a_greedy_choice_is_not_taken(device):
    costs = torch.tensor([[1.0, 2, 0], [2, 9, 0], [9, 9, 0]], device=device)
    assert linear_assignment(costs, torch.tensor(2, device=device)).tolist() == [1, 0, -1]
    assert linear_assignment(costs[:1]).tolist() == [-1, -1, 0]
    assert linear_assignment(costs[:0]).tolist() == [-1, -1, -1]


@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (3, 5)])
@pytest.mark.parametrize("share", [0.0, 0.3, 0.7])
def test_ties_and_costs_that_are_not_finite_against_every_matching(shape, share, device):
    generator = torch.Generator().manual_seed(0)
    costs = torch.randint(-2, 3, (25, *shape), generator=generator).float()
    extremes = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, costs.shape, generator=generator)]
    costs = torch.where(torch.rand(costs.shape, generator=generator) < share, extremes, costs)
    choices = set(itertools.permutations([*range(shape[0]), *[-1] * (shape[1] - shape[0])], shape[1]))
    for matrix, matches in zip(costs, linear_assignment(costs.to(device)).tolist(), strict=True):
        assert_is_a_full_matching(matrix, matches)
        values = matrix.tolist()
        assert rank_of(values, matches) == min(rank_of(values, choice) for choice in choices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("hopeless", ["largest", "nan"])
def test_hopeless_columns_and_pairs_do_not_round_the_others_away(hopeless, dtype, device):
    generator = torch.Generator().manual_seed(1)
    costs = torch.rand(6, 14, 12, generator=generator, dtype=dtype) + torch.rand(6, 14, 1, generator=generator)
    costs[torch.rand(costs.shape, generator=generator) < 0.2] = 1e3
    expected = by_scipy(costs[..., 2:])
    costs[costs == 1e3] = torch.finfo(dtype).max
    costs[..., :2] = math.nan if hopeless == "nan" else torch.finfo(dtype).max
    assert torch.equal(linear_assignment(costs.to(device))[:, 2:].cpu(), expected)


@pytest.mark.parametrize("shape", [(70, 70), (2000, 9), (9, 2000), (300, 33)])
def test_long_searches(shape, device):
    """Every target prefers the same queries, so each new one pushes the others along."""
    generator = torch.Generator().manual_seed(2)
    costs = torch.rand(shape[0], 1, generator=generator).double() * torch.rand(shape[1], generator=generator)
    assert torch.equal(linear_assignment(costs.to(device)).cpu(), by_scipy(costs))


def test_padding_is_not_read(device):
    costs, counts = torch.rand(2, 3, 20, 9), torch.tensor([0, 4, 9])
    padded = costs.masked_fill(torch.arange(9) >= counts[:, None, None], math.nan)
    assert torch.equal(linear_assignment(padded.to(device), counts.to(device)).cpu(), by_scipy(costs, counts))


@pytest.mark.parametrize("shape", [(20000, 20000), (2**24 + 1, 1)])
def test_a_problem_that_could_take_hours_is_refused(shape, device):
    with pytest.raises(ValueError, match="costs must have a longer side of at most"):
        linear_assignment(torch.zeros((), device=device).expand(shape))
