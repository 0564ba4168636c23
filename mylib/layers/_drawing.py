"""Draws an fx graph as SVG or in Graphviz's language, with no other package."""

import html
import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, fx

from ._variable import describe

_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW = 230, 36, 250, 64
_INPUT, _OPERATOR, _RESULT = "#dbeafe", "#f3f4f6", "#dcfce7"

# For each node: its title, its shape and its colour.
_Boxes = dict[fx.Node, tuple[str, str, str]]


def draw(graph: fx.Graph, result_names: Sequence[str], path: str | os.PathLike[str]) -> None:
    writer = {".svg": _svg, ".dot": _dot}.get(Path(path).suffix.lower())
    if writer is None:
        raise ValueError(f"path must end in .svg or .dot, got {os.fspath(path)!r}")
    results = dict(zip(graph.output_node().args[0], result_names, strict=True))  # type: ignore[arg-type]
    boxes: _Boxes = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, Tensor | tuple | list) and node.op != "output":  # arithmetic on sizes is left out
            title = f"{results[node]} = {node.name}" if node in results else node.name
            colour = _RESULT if node in results else _INPUT if node.op == "placeholder" else _OPERATOR
            boxes[node] = (title, describe(value) if isinstance(value, Tensor) else "", colour)
    edges = [(source, node) for node in boxes for source in node.all_input_nodes if source in boxes]
    Path(path).write_text("\n".join(writer(boxes, edges)) + "\n", encoding="utf-8")


def _dot(boxes: _Boxes, edges: list[tuple[fx.Node, fx.Node]]) -> list[str]:
    return [
        "digraph backward {",
        "  node [shape=box, style=filled];",
        *(
            f'  "{n.name}" [label="{title}\\n{shape}", fillcolor="{fill}"];'
            for n, (title, shape, fill) in boxes.items()
        ),
        *(f'  "{source.name}" -> "{node.name}";' for source, node in edges),
        "}",
    ]


def _layout(boxes: _Boxes) -> dict[fx.Node, tuple[int, int]]:
    """The top left corner of each box: below its inputs, and as close above its first user as it can be."""
    rows: dict[fx.Node, int] = {}
    for node in boxes:
        rows[node] = 1 + max((rows[source] for source in node.all_input_nodes if source in rows), default=-1)
    for node in reversed(boxes):
        rows[node] = min((rows[user] - 1 for user in node.users if user in rows), default=rows[node])
    filled = dict.fromkeys(rows.values(), 0)
    corners = {}
    for node, row in rows.items():
        corners[node] = (10 + filled[row] * _COLUMN, 10 + row * _ROW)
        filled[row] += 1
    return corners


def _svg(boxes: _Boxes, edges: list[tuple[fx.Node, fx.Node]]) -> list[str]:
    corners = _layout(boxes)
    width = max(x for x, _ in corners.values()) + 2 * _COLUMN
    height = max(y for _, y in corners.values()) + _ROW
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="11" text-anchor="middle"><rect width="100%" height="100%" fill="white"/>'
    ]
    for source, node in edges:
        (x0, y0), (x1, y1) = corners[source], corners[node]
        x0, x1, y0 = x0 + _BOX_WIDTH // 2, x1 + _BOX_WIDTH // 2, y0 + _BOX_HEIGHT
        bend = min(_COLUMN, 2 * (y1 - y0 - _ROW + _BOX_HEIGHT))  # long edges swing clear of the boxes between
        curve = f"M{x0} {y0} C{x0 + bend} {y0 + 14} {x1 + bend} {y1 - 14} {x1} {y1}"
        lines.append(f'<path d="{curve}" fill="none" stroke="#6b7280"/>')
    for node, (title, shape, fill) in boxes.items():
        x, y = corners[node]
        centre = x + _BOX_WIDTH // 2
        lines += [
            f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" fill="{fill}" stroke="#374151"/>',
            f'<text x="{centre}" y="{y + 15}">{html.escape(title)}</text>',
            f'<text x="{centre}" y="{y + 29}" fill="#4b5563">{shape}</text>',
        ]
    return [*lines, "</svg>"]
