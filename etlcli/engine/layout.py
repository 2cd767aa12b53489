"""Which rows each task of the transform reads, and which files it writes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from etlcli.engine.engine import Engine
from etlcli.engine.partitions import even_edges
from etlcli.engine.passes import Passes
from etlcli.expr.nodes import Expr
from etlcli.io.formats.base import MatrixFormat
from etlcli.io.output import OutputOptions
from etlcli.store.spill import MOST_SHARDS_AT_ONCE

_TASKS_PER_THREAD = 4
"""More and smaller tasks leave fewer threads idle at the end."""
_BATCHES_PER_TASK = 16


class Layout(NamedTuple):
    read_edges: list[int]
    tasks: list[list[Any]]  # for each task that writes, the rows of each of its files, or None for however many come
    first_rows: list[int] | None = None
    """If rows are spilled before they are written: where each partition's rows start in the output."""
    file_rows: list[int] | None = None
    """If tasks share the files. `tasks` then has only the rows that each writes."""


def _most_rows(options: OutputOptions, batch_rows: int) -> int:
    return _BATCHES_PER_TASK * max(batch_rows, options.row_group_rows or 0)


def read_edges(
    passes: Passes, roots: Sequence[Expr], options: OutputOptions, batch_rows: int, rows_vary: bool
) -> list[int]:
    engine = passes.engine
    edges = passes.edges(
        roots, _TASKS_PER_THREAD * engine.threads, _most_rows(options, batch_rows), engine.history_rows
    )
    if rows_vary and options.files == "per-input":
        return [edges[0], *sorted({*edges, *_input_edges(engine)} - {edges[0], edges[-1]}), edges[-1]]
    return edges


def _input_edges(engine: Engine) -> list[int]:
    return list(accumulate(engine.dataset.rows_per_input, initial=engine.history_rows))


def choose_layout(
    engine: Engine, options: OutputOptions, batch_rows: int, edges: list[int], rows_vary: bool, counts: list[int] | None
) -> Layout:
    """If the output's rows are not the input's, `--files` and `--shuffle` need the `counts` of each partition's."""
    if rows_vary and counts is None:
        return Layout(edges, [[None] for _ in edges[1:]])
    firsts = edges if counts is None else list(accumulate(counts, initial=0))
    rows, most_rows = firsts[-1], _most_rows(options, batch_rows)
    if isinstance(options.kind, MatrixFormat):
        file_rows = _file_rows(engine, options.files or 1, edges, firsts, rows_vary)
        if options.shuffle:
            tasks = [[size] for size in _even(rows, min(len(edges) - 1, MOST_SHARDS_AT_ONCE, max(rows, 1)))]
            return Layout(edges, tasks, firsts[:-1], file_rows)
        return Layout(edges, [[end - start] for start, end in pairwise(firsts)], None, file_rows)
    if options.files:
        sizes = _file_rows(engine, options.files, edges, firsts, rows_vary)
    elif options.shuffle:
        sizes = _even(rows, max(min(len(edges) - 1, rows), rows // (2 * most_rows), 1))
    else:
        # A writer holds its footer in memory, so a task that must read a huge row group writes several files.
        return Layout(
            edges, [_even(end - start, (end - start) // (2 * most_rows) + 1) for start, end in pairwise(edges)]
        )
    # Small files share a task, so that no row group is entered, and no spilled row put, in too many places.
    spills = options.shuffle or rows_vary
    least = rows // min(max(len(edges) - 1, engine.threads), MOST_SHARDS_AT_ONCE if spills else rows + 1)
    tasks = [[]]
    held = 0
    for size in sizes:
        if held and size and held + size / 2 > least:
            tasks.append([])
            held = 0
        tasks[-1].append(size)
        held += size
    return Layout(edges, tasks, firsts[:-1]) if spills else Layout(task_edges(tasks), tasks)


def _file_rows(engine: Engine, files: int | str, edges: list[int], firsts: list[int], rows_vary: bool) -> list[int]:
    if isinstance(files, int):
        return _even(firsts[-1], files)
    ends = [firsts[bisect_left(edges, edge)] if rows_vary else edge for edge in _input_edges(engine)]
    return [end - start for start, end in pairwise(ends)]


def task_edges(tasks: list[list[int]]) -> list[int]:
    return list(accumulate(map(sum, tasks), initial=0))


def _even(rows: int, parts: int) -> list[int]:
    return [end - start for start, end in pairwise(even_edges(0, rows, parts))]
