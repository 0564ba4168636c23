"""`layers.Recurrent` beside the Python loop that it replaces, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.case import Benchmark, Case, Target, with_grads
from mylib.layers import Recurrent

LENGTH = 256


class GRUStep(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = self.cell(x, state)
        return state, state


def python_loop(step: nn.Module, sequence: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for x in sequence.unbind():
        y, state = step(x, state)
        outputs.append(y)
    return torch.stack(outputs), state


def gru(batch: int, width: int, **options: bool) -> Case:
    step, sequence, state = GRUStep(width), torch.randn(LENGTH, batch, width), torch.zeros(batch, width)
    layer = Recurrent(step, **options)

    def outputs(run: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        return run(sequence, state)[0]

    train = with_grads(outputs, *step.parameters())
    return Case(lambda ops: train(layer), lambda: train(partial(python_loop, step)))


_loop = partial(Benchmark, against="Python loop", cpu_only=True)
BENCHMARKS = [
    _loop("recurrent/gru-32", partial(gru, 8, 32), Target(1)),
    _loop("recurrent/gru-32-compiled", partial(gru, 8, 32, compile=True), Target(1)),
    _loop("recurrent/gru-256", partial(gru, 64, 256), Target(1), memory=True),
    _loop("recurrent/gru-256-recompute", partial(gru, 64, 256, recompute=True), memory=True),
]
