"""Ranks more keys than memory holds: a sample sort on the spill primitive."""

from collections.abc import Iterator

import numpy as np

from etlcli.backends import keys
from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.key_index import KeyIndex
from etlcli.store.key_spill import read_all_keys, spilling_keys, table_bytes_for, text_bytes_of
from etlcli.store.spill import SpillReader, discard
from etlcli.store.workspace import Workspace

type Counted = tuple[Array | Strings, Array]
"""Distinct values and their counts."""


def rank_in_parts(workspace: Workspace, parts: Iterator[tuple[Counted, float]]) -> Iterator[Counted]:
    """All the keys by falling count and rising value, a memory's worth at a time.

    Each part comes with its share of the hash space, and so is a fair sample. Evenly spaced keys of the first one
    mark the edges of ranges, and ranking any other part together with those keys shows where it is to be cut.
    """
    backend, xp = workspace.backend, workspace.backend.xp
    edges: Counted | None = None
    with spilling_keys(workspace) as writer:
        for (values, counts), share in parts:
            if not len(counts):
                continue
            is_sample = edges is None
            if edges is not None:
                values = keys.concatenate(backend, [values, edges[0]])
                counts = xp.concatenate([counts, edges[1]])
            values, counts = keys.by_falling_count(backend, values, counts)
            if share == 1:
                yield values, counts
                return
            if edges is None:
                fitting = len(counts) * workspace.table_bytes // table_bytes_for(len(counts), text_bytes_of(values))
                step = max(int(0.7 * fitting * share), 1)
                rows = xp.arange(step - 1, len(counts), step)
                edges = keys.take(backend, values, rows), counts[rows]
            is_edge = KeyIndex.of(backend, edges[0]).find(Column(values), 0, -1, -1) >= 0
            ranges = xp.cumsum(is_edge, dtype=np.int32)
            if not is_sample:
                ranges = ranges[~is_edge]
                values, counts = keys.where(backend, values, counts, ~is_edge)
            writer.add(values, counts, ranges)
            del values, counts, ranges, is_edge
    reader = SpillReader(writer.paths)
    for shard in reader.shards():
        yield keys.by_falling_count(backend, *read_all_keys(workspace, reader, shard))
    discard(writer.paths)
