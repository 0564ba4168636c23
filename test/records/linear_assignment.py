import numpy as np
import torch

from records import BadInput, Draw, Record


def sample(draw: Draw) -> dict:
    batch = draw.choice((), (draw.extent(2, 3, 24),), (2, draw.extent(2, 3, 12)))
    queries, targets = draw.count_up_to(4, 45, 300), draw.extent(4, 20, 80)
    # Some queries are cheap for every target, which makes the targets compete.
    costs = draw.normal(*batch, queries, targets) + draw.choice(0, 3) * draw.normal(*batch, queries, 1)
    counts = draw.indices(targets + 1, *draw.choice(batch, batch[1:]))
    return {"costs": costs, "counts": draw.choice(None, counts, counts.int())}


def problems_of(costs, counts):
    """Each matrix's place, and its columns in use, scaled to at most 1. What is not finite outweighs all the rest."""
    counts = torch.tensor(costs.shape[-1]) if counts is None else counts
    for place in np.ndindex(*costs.shape[:-2]):
        matrix = costs[place][:, : counts.expand(costs.shape[:-2])[place]].double().numpy()
        finite = np.isfinite(matrix)
        scale = np.abs(matrix[finite]).max(initial=1e-300)
        yield place, np.where(finite, matrix / scale, 4.0 * min(matrix.shape))


def solved(matrix):
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(matrix)


def by_scipy(costs, counts=None):
    matches = np.full((*costs.shape[:-2], costs.shape[-1]), -1)
    for place, matrix in problems_of(costs, counts):
        rows, columns = solved(matrix)
        matches[place][columns] = rows
    return torch.from_numpy(matches)


def has_equal_totals(costs, counts=None):
    """Whether a problem has another best matching. If so, a slight rise in the first one's costs brings it out."""
    tied = torch.zeros(*costs.shape[:-2], 1, dtype=torch.bool)
    for place, matrix in problems_of(costs, counts):
        best = solved(matrix)
        matrix[best] += 1e-10
        tied[place] = not np.array_equal(solved(matrix), best)
    return tied


RECORDS = [
    Record(
        name="linear_assignment",
        schemas=("mylib::linear_assignment(Tensor costs, Tensor? counts=None) -> Tensor",),
        sample=sample,
        reference=by_scipy,
        undecided=has_equal_totals,
        data=("costs",),
        discrete=("counts",),
        bad_inputs=(
            BadInput("a vector", {"costs": torch.zeros(3)}, r"costs must have shape \[..., Q, T\], got \[3\]"),
            BadInput("integer costs", lambda a: {"costs": a["costs"].long()}, "costs must be .* got Long"),
            BadInput("floating counts", {"counts": torch.tensor(1.0)}, "counts must be of an integer type, got Float"),
            BadInput("many counts", {"counts": torch.ones(7, dtype=torch.long)}, r"counts must broadcast .* got \[7\]"),
            BadInput("large count", {"counts": torch.tensor(99)}, r"counts must be from 0 to \d+, got 99", True),
            BadInput("negative count", {"counts": torch.tensor(-1)}, r"counts must be from 0 to \d+, got -1", True),
        ),
    )
]
