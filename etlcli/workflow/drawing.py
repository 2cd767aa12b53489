"""Drawings of a graph. Names are the user's text, so each format escapes them."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from etlcli.ops import LambdaOp
from etlcli.workflow.graph import INPUT, Graph
from etlcli.workflow.plan import Plan

_LONGEST_LINE = 48
_CHARACTER, _LINE, _PADDING, _GAP_ACROSS, _GAP_DOWN = 7.3, 17, 9, 18, 34
"""In pixels, for 12-pixel monospaced text."""


class Box(NamedTuple):
    lines: list[str]
    sources: list[int]  # earlier boxes


def shortened(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 5 else f"{names[0]}, {names[1]} ... {names[-1]} ({len(names)})"


def boxes(graph: Graph, plan: Plan | None = None) -> list[Box]:
    """With a plan they show the columns that each node emits, and without one those that it selects."""
    drawn = [Box([INPUT], []), *(Box([f"table {name}"], []) for name in graph.tables)]
    tables = {name: i for i, name in enumerate(graph.tables, 1)}
    numbers = {INPUT: 0} | {name: i for i, name in enumerate(graph.nodes, len(drawn))}
    for name, node in graph.nodes.items():
        selected = [x if isinstance(x, str) else f"[{', '.join(x)}]" for x in node.spec.columns or ()]
        columns = shortened([field.name for field, _ in plan.nodes[name]] if plan else selected)
        ops = [f"> {op.label if isinstance(op, LambdaOp) and op.label else type(op).__name__}" for op in node.ops]
        joined = [tables[table] for op in node.ops for table in op.tables if table in tables]
        lines = [name, *ops, columns] if plan else [name, columns, *ops]
        drawn.append(Box(list(map(_fitting, filter(None, lines))), [*(numbers[x] for x in node.needs), *joined]))
    return [*drawn, Box(["output"], [numbers[name] for name in graph.output])]


def _fitting(line: str) -> str:
    line = line if line.isprintable() else ascii(line)
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."


def dot(drawn: Sequence[Box]) -> str:
    lines = [f"  n{i} [label=<{'<br/>'.join(map(escape, box.lines))}>]" for i, box in enumerate(drawn)]
    lines += [f"  n{source} -> n{i}" for i, box in enumerate(drawn) for source in box.sources]
    return "\n".join(["digraph {", "  node [shape=box]", *lines, "}"])


def mermaid(drawn: Sequence[Box]) -> str:
    def quoted(line: str) -> str:
        return "".join(letter if letter.isalnum() or letter in " ,." else f"#{ord(letter)};" for letter in line)

    lines = [f'  n{i}["{"<br/>".join(map(quoted, box.lines))}"]' for i, box in enumerate(drawn)]
    lines += [f"  n{source} --> n{i}" for i, box in enumerate(drawn) for source in box.sources]
    return "\n".join(["flowchart TD", *lines])


def svg(drawn: Sequence[Box]) -> str:
    """Each box is a row below its lowest source. An edge that skips rows gets a lane of its own in each."""
    depths: list[int] = []
    for box in drawn:
        depths.append(max((depths[source] + 1 for source in box.sources), default=0))
    rows: list[list[tuple[int, ...]]] = [[] for _ in range(max(depths) + 1)]
    for i, box in enumerate(drawn):
        rows[depths[i]].append((i,))
        for source in box.sources:
            for depth in range(depths[source] + 1, depths[i]):
                rows[depth].append((source, i, depth))

    def width(item: tuple[int, ...]) -> float:
        return 0 if item[1:] else _CHARACTER * max(map(len, drawn[item[0]].lines)) + 2 * _PADDING

    widest = max(sum(width(item) + _GAP_ACROSS for item in row) for row in rows)
    places: dict[tuple[int, ...], tuple[float, float, float]] = {}  # middle, top, bottom
    top = 1.0
    for row in rows:
        height = _LINE * max(len(drawn[item[0]].lines) for item in row if not item[1:]) + _PADDING
        left = (widest - sum(width(item) + _GAP_ACROSS for item in row) + _GAP_ACROSS) / 2
        for item in row:
            places[item] = (left + width(item) / 2, top, top + height)
            left += width(item) + _GAP_ACROSS
        top += height + _GAP_DOWN
    shapes = []
    for i, box in enumerate(drawn):
        middle, upper, lower = places[(i,)]
        for source in box.sources:
            x, _, y = places[(source,)]
            path = f"M{x:.0f} {y:.0f}"
            for step in [*((source, i, depth) for depth in range(depths[source] + 1, depths[i])), (i,)]:
                to_x, to_y, end = places[step]
                path += f"C{x:.0f} {to_y:.0f} {to_x:.0f} {y:.0f} {to_x:.0f} {to_y:.0f}" + f"V{end:.0f}" * bool(step[1:])
                x, y = to_x, end
            shapes.append(f'<path d="{path}" fill="none" stroke="#889"/>')
        size = f'width="{width((i,)):.0f}" height="{lower - upper:.0f}"'
        shapes.append(
            f'<rect x="{middle - width((i,)) / 2:.0f}" y="{upper:.0f}" {size} rx="5" fill="#f4f6fb" stroke="#667"/>'
        )
        for j, line in enumerate(box.lines):
            place = f'x="{middle:.0f}" y="{upper + _LINE * (j + 1):.0f}"' + ' font-weight="bold"' * (j == 0)
            shapes.append(f"<text {place}>{escape(line)}</text>")
    frame = f'width="{widest:.0f}" height="{top - _GAP_DOWN + 1:.0f}" font-family="monospace" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame} text-anchor="middle" fill="#112">{"".join(shapes)}</svg>'
