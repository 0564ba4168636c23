"""Results as Markdown tables, padded so that they also read well in a terminal."""

from collections.abc import Sequence

from benchmarks.measure import Result


def figure(value: float) -> str:
    """Three significant digits, never in scientific notation."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def verdict(result: Result) -> str:
    if result.wrong:
        return f"WRONG: {result.wrong}"
    return "misses " + ", ".join(result.misses) if result.misses else "ok"


def time_row(result: Result) -> list[str]:
    peer = result.best_peer
    return [
        result.name + " (graph)" * result.replayed,
        figure(result.seconds["mylib"] * 1e3),
        f"{result.against} {figure(result.seconds['reference'] * 1e3)}",
        f"{figure(result.speedup('reference'))}×",
        "" if peer == "reference" else f"{figure(result.speedup(peer))}× {peer}",
        f"{figure(1 / result.speedup('floor'))}×" if "floor" in result.seconds else "",
        verdict(result),
    ]


def tables(results: Sequence[Result]) -> str:
    heading = ["Case", "mylib, ms", "Reference, ms", "Speed-up", "Over a faster peer", "Time ÷ floor", "Target"]
    text = markdown([heading, *map(time_row, results)])
    peaks = [
        [result.name, *(figure(result.peak_bytes[who] / 1e6) for who in ("mylib", "reference"))]
        for result in results
        if result.peak_bytes
    ]
    if peaks:
        text += "\n\n" + markdown([["Case", "mylib's peak memory, MB", "Reference's, MB"], *peaks])
    shares = [
        [result.name, *(f"{result.shares[who]:.1%}" for who in ("reference", "mylib"))]
        for result in results
        if result.shares
    ]
    if shares:
        text += "\n\n" + markdown([["Case", "Time in box, mask and sampling code, unswitched", "Switched"], *shares])
    if quality := [[r.name, r.quality["reference"], r.quality["mylib"]] for r in results if r.quality]:
        text += "\n\n" + markdown([["Case", "Result, unswitched", "Switched"], *quality])
    if wrong_peers := [[result.name, *row] for result in results for row in result.wrong_peers.items()]:
        text += "\n\n" + markdown([["Case", "Peer with another result", "Difference"], *wrong_peers])
    return text
