"""HierarchicalKV's options, keys and scores."""

from typing import Any

import numpy as np

from etlcli.exports.base import Subject, export
from etlcli.exports.id_counts import by_vocabulary, id_counts
from etlcli.io.folders import Destination
from etlcli.store import files

BUCKET_SIZE = 128
_TABLE_SHIFT = 32
"""Ids are below 2^31, so a table's number above them gives keys that are exact, that no growth of another table moves,
and that are far from the four reserved ones at the top of the range."""


def capacity_for(keys: int) -> int:
    """A power of two, at most half full: a bucket that fills up evicts a key."""
    return max(1 << (2 * keys - 1).bit_length(), 2 * BUCKET_SIZE)


def export_hkv(subject: Subject, output: Destination, dimension: int, gpu_memory: int | None) -> dict[str, Any]:
    tables = subject.tables
    capacity = capacity_for(sum(table.rows for table in tables))
    vector_bytes = 4 * dimension * capacity
    # Keys, scores and a byte of digest for each are always on the GPU.
    room = vector_bytes if gpu_memory is None else max(gpu_memory - 17 * capacity, 0)

    def write(folder: str, final: str) -> dict[str, Any]:
        parts = [
            (number << _TABLE_SHIFT, id_counts(subject, fields))
            for number, table in enumerate(tables)
            for fields in by_vocabulary(table.columns)
        ]
        keys = (
            np.arange(len(x), dtype=np.int64) + (offset + at) for offset, counts in parts for at, x in counts.blocks()
        )
        files.write_pieces(f"{folder}/keys", keys)
        files.write_pieces(f"{folder}/scores", (x.astype(np.uint64) for _, counts in parts for _, x in counts.blocks()))
        return {
            "key_type": "int64",
            "score_type": "uint64",
            "evict_strategy": "kCustomized",
            "options": {
                "init_capacity": capacity,
                "max_capacity": capacity,
                "max_hbm_for_vectors": min(vector_bytes, room),
                "max_bucket_size": BUCKET_SIZE,
                "dim": dimension,
            },
            "keys": sum(len(counts.ids) for _, counts in parts),
            "vector_bytes": vector_bytes,
            "key_offsets": {x.name: i << _TABLE_SHIFT for i, table in enumerate(tables) for x in table.columns},
        }

    return export(subject, output, "hkv", write)
