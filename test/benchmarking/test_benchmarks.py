"""The benchmark harness: its checks, verdicts and reports. Nothing here depends on how long a call takes."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import measure, switching
from benchmarks.case import Benchmark, Case, Peer, Target, difference
from scenes.memory import peak_bytes

SECONDS = {"mylib": 1e-3, "reference": 20e-3, "rival": 4e-3, "floor": 0.5e-3}


def doubling(name, factor=2, **options):
    x = torch.arange(4.0)
    case = Case(lambda ops: x * factor, lambda: x + x, lambda: {"rival": lambda: 2 * x}, x.sum)
    return Benchmark(name, lambda: case, **options)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on made-up cases with made-up times; gives its exit status."""
    monkeypatch.setattr(measure, "time_side_by_side", lambda calls: {name: SECONDS[name] for name in calls})
    monkeypatch.setattr(command, "README_CHART", tmp_path / "readme.svg")
    monkeypatch.setattr(command, "missing_peers", list)

    def run(benchmarks, *arguments):
        monkeypatch.setattr(command, "all_benchmarks", lambda: {benchmark.name: benchmark for benchmark in benchmarks})
        return command.main([*arguments, "--device", "cpu", "--out", str(tmp_path)])

    return run


@pytest.mark.parametrize(
    ("ours", "expected", "reason"),
    [
        (torch.tensor([1.0, 100.001]), torch.tensor([1.0, 100.0]), None),
        (torch.zeros(2), torch.zeros(2), None),
        (torch.tensor([1.1, 100.0]), torch.tensor([1.0, 100.0]), "relative error 1.0e-03"),
        (torch.tensor([torch.nan]), torch.ones(1), "relative error nan"),
        ((torch.ones(1), torch.tensor([0, 1])), (torch.ones(1), torch.tensor([1, 0])), "indices differ"),
        ((torch.ones(1),), (torch.ones(1), torch.ones(1)), "1 results, expected 2"),
        (torch.ones(2), torch.ones(3), "torch.float32[2], expected torch.float32[3]"),
    ],
)
def test_difference(ours, expected, reason):
    assert difference(ours, expected) == reason


def test_a_wrong_result_fails_the_run_and_stays_off_the_chart(bench, capsys, tmp_path):
    assert bench([doubling("a", chart="Right bar"), doubling("b", factor=3, chart="Wrong bar")]) == 1
    assert "WRONG: relative error 5.0e-01" in capsys.readouterr().out
    chart = (tmp_path / "readme.svg").read_text()
    assert "Right bar" in chart and "20× torchvision" in chart and "5.0× with rival" in chart
    assert "Wrong bar" not in chart


@pytest.mark.parametrize(
    ("rival", "report"),
    [
        (lambda: torch.ones(2), None),
        (lambda: torch.zeros(2), "relative error 1.0e+00"),
        (Peer(lambda: [1, 1], lambda got, expected: difference(torch.tensor(got).float(), expected)), None),
        (Peer(lambda: torch.ones(2), lambda got, expected: "its own reason"), "its own reason"),
    ],
)
def test_a_peer_with_another_result_is_named(bench, capsys, rival, report):
    case = Case(lambda ops: torch.ones(2), lambda: torch.ones(2), lambda: {"rival": rival})
    assert bench([Benchmark("a", lambda: case)]) == 0
    printed = capsys.readouterr().out
    assert report in printed if report else "another result" not in printed


def test_a_missed_target_is_named_and_fails_only_a_strict_run(bench, capsys):
    assert bench([doubling("a", target=Target(20, 4, 2))], "--strict") == 0
    assert "1 of 1 on target" in capsys.readouterr().out
    demanding = [doubling("a", target=Target(21, 4.5, 1.9))]
    assert (bench(demanding), bench(demanding, "--strict")) == (0, 1)
    assert "misses 21× torchvision, 4.5× the best peer, 1.9× the floor" in capsys.readouterr().out


def test_only_a_complete_set_of_results_redraws_the_readmes_chart(bench, tmp_path):
    both = [doubling("a", chart="A"), doubling("b", chart="B")]
    bench(both, "b")
    assert (tmp_path / "cpu.svg").exists() and not (tmp_path / "readme.svg").exists()
    bench(both, "a", "--update")
    assert [row["name"] for row in json.loads((tmp_path / "cpu.json").read_text())["results"]] == ["a", "b"]
    assert (tmp_path / "readme.svg").exists()


def test_an_unknown_prefix_lists_the_cases(bench, capsys):
    with pytest.raises(SystemExit):
        bench([doubling("a")], "z")
    assert "no case starts with 'z'; there are: a" in capsys.readouterr().err


def test_a_real_case_runs_and_is_right(tmp_path):
    assert command.main(["nms/8k", "--no-peers", "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert "nms/8k-dense" in (tmp_path / "cpu.md").read_text()


def test_peak_memory_counts_what_was_freed_again(device):
    assert 60e6 < peak_bytes(lambda: torch.ones(2**24, device=device).sum(), device) < 80e6


def test_a_stage_is_timed_forward_and_backward_and_nothing_else_is(monkeypatch):
    now = [0]

    def spend(seconds, x):
        now[0] += seconds
        return x.clone()

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seconds):
            ctx.seconds = seconds
            return spend(seconds, x)

        backward = staticmethod(lambda ctx, grad: (spend(2 * ctx.seconds, grad), None))

    model = SimpleNamespace(inner=lambda x: Slow.apply(x, 1), outer=lambda x: Slow.apply(model.inner(x), 1))
    monkeypatch.setattr(switching, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    seconds, shares = switching.time_with_and_without(
        lambda: Slow.apply(model.outer(Slow.apply(torch.ones((), requires_grad=True), 4)), 4).backward(),
        [(model, "inner"), (model, "outer")],
    )
    assert (seconds, shares) == ({"reference": 30, "mylib": 30}, {"reference": 0.2, "mylib": 0.2})
