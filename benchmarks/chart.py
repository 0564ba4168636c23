"""The README's chart: how many times as fast as the reference mylib and its best peer are."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measure import Result

OURS, THEIRS = "#1f6fd0", "#b4bac2"


def draw_chart(results: Sequence[Result], machine: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.3 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        ours, peer = result.speedup("reference"), result.best_peer
        bars = [(ours, OURS, f"{_times(ours)} {result.against}")]
        if peer != "reference":
            theirs = ours / result.speedup(peer)
            bars.append((theirs, THEIRS, f"{_times(theirs)} with {peer}"))
        for place, (ratio, colour, label) in enumerate(bars):
            bar = axes.barh(row + 0.4 * place - 0.2 * (len(bars) - 1), ratio - 1, 0.38, left=1, color=colour)
            axes.bar_label(bar, [label], padding=4, fontsize=8, color="#57606a" if place else "black")
    axes.set_xscale("log")
    axes.set_xlim(1, 4 * max(1, *(result.speedup("reference") for result in results)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_yticks(range(len(results)), [result.chart or result.name for result in results], fontsize=9)
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(machine, fontsize=8, color="#57606a")
    figure.suptitle("Speed-up with mylib (blue) and with the fastest other library (grey)", fontsize=11)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mylib"}):  # a small file that changes only with the data
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _times(ratio: float) -> str:
    return f"{ratio:.0f}×" if ratio >= 10 else f"{ratio:.1f}×"
