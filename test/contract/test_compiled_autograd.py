"""Compiled autograd, which traces the backward of a forward that ran eagerly."""

import torch
from torch._dynamo import compiled_autograd

from contract import for_records


@for_records(lambda record: record.differentiable)
def test_compiled_autograd_gives_the_eager_gradients(record, device):
    torch.compiler.reset()
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager", fullgraph=True)

    first, second = record.seeds_with_gradients(2)
    for seed, count in [(first, 5), (first, 9), (second, 9)]:  # a cached graph must keep neither sizes nor options
        arguments = record.arguments(seed, device=device, count=count)
        with compiled_autograd._enable(compiler):
            actual = record.with_gradients(record.function, arguments)
        record.assert_matches(actual, record.with_gradients(record.function, arguments), arguments, f"seed {seed}")
    assert graphs
