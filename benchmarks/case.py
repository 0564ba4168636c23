"""What a benchmark is made of."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
Stage = tuple[Any, str]  # an object or a module, and the name of its function


def difference(ours: Any, expected: Any) -> str | None:
    """Why the results differ, or None. Indices must be equal; values close, relative to their scale."""
    if isinstance(expected, (tuple, list)):
        if len(ours) != len(expected):
            return f"{len(ours)} results, expected {len(expected)}"
        return next(filter(None, map(difference, ours, expected)), None)
    if ours.shape != expected.shape or ours.dtype != expected.dtype:
        return f"{ours.dtype}{list(ours.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if torch.equal(ours, expected):
        return None
    if not expected.is_floating_point():
        return "indices differ"
    error = ((ours.float() - expected.float()).abs().max() / expected.abs().max()).item()
    return None if error <= max(2e-4, 2 * torch.finfo(expected.dtype).eps) else f"relative error {error:.1e}"


def few_differ(ours: Tensor, expected: Any) -> str | None:
    """For kept indices. A peer rounds more coarsely, so a box here and there falls on a threshold's other side."""
    differing = set(ours.tolist()) ^ set(expected.tolist())
    return None if len(differing) <= len(expected) / 200 else f"{len(differing)} of {len(expected)} indices differ"


@dataclass
class Peer:
    """A contender whose result has another form than the reference's, so that `Case.check` cannot judge it."""

    call: Call
    check: Callable[[Any, Any], str | None]
    """From its result and the reference's: why they differ, or None."""

    def __call__(self) -> Any:
        return self.call()


@dataclass
class Case:
    """Calls on one set of inputs."""

    run: Callable[[Any], Any]
    """Calls the operator from a namespace such as `mylib.ops` or `torchvision.ops`."""
    reference: Call | None = None
    """What users run today. By default, `run(torchvision.ops)`."""
    peers: Callable[[], dict[str, Call]] = dict
    """Makes the other contenders, by name. Only runs on the CPU use them. Their results are checked as mylib's is,
    unless they are `Peer`s."""
    floor: Call | None = None
    """The least work of the same kind: memory traffic, a sort, or a plain convolution. It should write into
    buffers that exist, since fresh pages can cost more than the work."""
    check: Callable[[Any, Any], str | None] = difference
    """From mylib's result and the reference's: why they differ, or None."""
    stages: Sequence[Stage] | None = None
    """For a whole model, which is timed with and without `mylib.accelerate`: its box, mask and sampling code."""
    quality: Callable[[Any], str] | None = None
    """For a trained model: how good a result is, which is shown for both sides."""


@dataclass(frozen=True)
class Target:
    reference: float | None = None
    """At least this many times as fast as the reference."""
    best_peer: float | None = None
    """At least this many times as fast as the fastest of the reference and every peer."""
    floor: float | None = None
    """At most this many times the floor's time."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    """operator/shape; the command line chooses by prefix."""
    build: Callable[..., Case]
    """Called with torch seeded and the device under test as torch's default. If it has a `scale` parameter, which
    multiplies the work, `make scale` runs it too."""
    target: Target = Target()
    _: KW_ONLY
    against: str = "torchvision"
    """The reference's name in the table."""
    memory: bool = False
    """Also measure the peak memory of mylib and of the reference."""
    chart: str | None = None
    """The label of its bar, if it belongs in the README's chart."""
    cpu_only: bool = False
    gpu_only: bool = False

    def runs_on(self, device: str) -> bool:
        return not (self.gpu_only if device == "cpu" else self.cpu_only)


def with_grads(function: Callable[..., Tensor], *leaves: Tensor) -> Callable[..., Any]:
    """Forward and backward of `function`, against one fixed upstream gradient."""
    for leaf in leaves:
        leaf.requires_grad_()
    upstream: list[Tensor] = []

    def step(*args: object) -> tuple[Tensor, ...]:
        out = function(*args)
        if not upstream:
            upstream.append(torch.randn_like(out))
        return (out.detach(), *torch.autograd.grad(out, leaves, upstream[0]))

    return step
