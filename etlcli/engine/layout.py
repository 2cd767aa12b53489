"""Which rows each task of the transform reads, and which files it writes."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from etlcli.engine.engine import Engine
from etlcli.engine.partitions import even_edges
from etlcli.io.parquet_output import OutputOptions
from etlcli.store.spill import MOST_SHARDS_AT_ONCE

_TASKS_PER_THREAD = 4
"""More and smaller tasks leave fewer threads idle at the end."""
_BATCHES_PER_TASK = 16


class Layout(NamedTuple):
    read_edges: list[int]
    tasks: list[list[int]]  # for each task that writes, the rows of each of its files


def choose_layout(engine: Engine, options: OutputOptions, batch_rows: int) -> Layout:
    rows, most_rows = engine.dataset.rows, _BATCHES_PER_TASK * max(batch_rows, options.row_group_rows or 0)
    edges = engine.edges(_TASKS_PER_THREAD * engine.threads, most_rows)
    if options.files == "per-input":
        sizes = engine.dataset.rows_per_input
    elif options.files:
        sizes = _even(rows, options.files)
    elif options.shuffle:
        sizes = _even(rows, max(len(edges) - 1, rows // (2 * most_rows)))
    else:
        # A writer holds its footer in memory, so a task that must read a huge row group writes several files.
        return Layout(
            edges, [_even(end - start, (end - start) // (2 * most_rows) + 1) for start, end in pairwise(edges)]
        )
    # Small files share a task, so that no row group is entered, and no shuffled row spilled, in too many places.
    least = rows // min(max(len(edges) - 1, engine.threads), MOST_SHARDS_AT_ONCE if options.shuffle else rows + 1)
    tasks: list[list[int]] = [[]]
    held = 0
    for size in sizes:
        if held and size and held + size / 2 > least:
            tasks.append([])
            held = 0
        tasks[-1].append(size)
        held += size
    return Layout(edges if options.shuffle else task_edges(tasks), tasks)


def task_edges(tasks: list[list[int]]) -> list[int]:
    return list(accumulate(map(sum, tasks), initial=0))


def _even(rows: int, parts: int) -> list[int]:
    return [end - start for start, end in pairwise(even_edges(0, rows, parts))]
