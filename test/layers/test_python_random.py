"""Code that draws from Python's or numpy's generators draws anew on every run, though it is traced once."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mylib import layers as L


def seeded(module):
    module.seed(0)
    return module.random


GLOBAL = random.Random()


def from_a_global():
    GLOBAL.seed(0)
    return lambda: GLOBAL.uniform(0, 1)


SOURCES = {
    "a global": from_a_global,
    "random": lambda: seeded(random),
    "Random": lambda: random.Random(0).random,
    "numpy": lambda: seeded(np.random),
    "RandomState": lambda: np.random.RandomState(0).rand,
    "Generator": lambda: np.random.default_rng(0).random,
}


class Either(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.gain = lambda: draw(), nn.Parameter(torch.tensor(1.5))

    def forward(self, x, h):
        h = self.gain * (x if self.draw() < 0.5 else h)
        return h, h


@pytest.mark.parametrize("source", SOURCES)
def test_a_step_follows_the_loop(source):
    x, h = torch.randn(12, 2), torch.zeros(2)
    step, expected = Either(SOURCES[source]()), []
    for _ in range(2):
        state = h
        expected.append(torch.stack([state := step(x_t, state)[1] for x_t in x]))
    layer = L.Recurrent(Either(SOURCES[source]()))
    assert_close([layer(x, h)[0] for _ in range(2)], expected)


@pytest.mark.parametrize("draw", [random.SystemRandom().random, lambda: np.random.default_rng().random()])
def test_unseeded_draws_differ_from_step_to_step(draw):
    outputs, _ = L.Recurrent(Either(draw))(torch.ones(64, 1), torch.zeros(1))
    assert 0 < (outputs == 1.5).sum() < 64


def test_a_backward_graph_draws_on_every_call():
    with L.Program() as program:
        loss = L.mean(L.apply(Either(random.random), L.data("x", [None]), L.data("h", [None]))[0])
    step = program.backward(loss)
    random.seed(0)
    expected = [1.0 if random.random() < 0.5 else 2.0 for _ in range(8)]
    random.seed(0)
    assert [next(iter(step(torch.ones(3), torch.full((3,), 2.0))[1].values())).item() for _ in range(8)] == expected
