"""The Hierarchical Parameter Server's configuration, with the cache share for a hit rate and the hot keys."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from etlcli.errors import EtlError
from etlcli.exports.base import Subject, export, plain_names
from etlcli.exports.caching import Traffic, least
from etlcli.exports.hugectr import key_offsets, reader_sizes
from etlcli.exports.id_counts import by_vocabulary, id_counts
from etlcli.fields import Field
from etlcli.io.folders import Destination
from etlcli.store import files

_SET_SIZE = 64
"""The dynamic cache comes in sets of two slabs of 32 keys."""

Cache = Literal["dynamic", "uvm"]


class Wishes(NamedTuple):
    hit_rate: float
    cache: Cache
    collection: bool
    dimension: int
    gpus: int
    model: str
    sparse_files: Sequence[str]


class _Table(NamedTuple):
    name: str
    slots: list[Field]
    traffic: Traffic

    def cached(self, share: float, cache: Cache) -> int:
        """As HPS sizes it."""
        keys = int(share * self.traffic.keys)
        return keys if cache == "uvm" else max(-(-keys // _SET_SIZE), 1) * _SET_SIZE


def export_hps(subject: Subject, output: Destination, wishes: Wishes) -> dict[str, Any]:
    tables, cache = _tables(subject, wishes.collection), wishes.cache
    if wishes.sparse_files and len(wishes.sparse_files) != len(tables):
        raise EtlError(f"give --sparse-file once for each table: {', '.join(table.name for table in tables)}")

    def hit_rate(share: float, hits: Any = Traffic.pinned_hits if cache == "uvm" else Traffic.recent_hits) -> float:
        lookups = sum(table.traffic.per_row for table in tables)
        return sum(hits(table.traffic, table.cached(share, cache)) for table in tables) / lookups if lookups else 1

    exact = math.exp(least(lambda x: hit_rate(math.exp(x)) >= wishes.hit_rate, -25, 0))
    digits = 2 - math.floor(math.log10(exact))
    share = min(math.ceil(exact * 10**digits) / 10**digits, 1.0)  # Three digits, so that float32 holds it.
    model = {
        "model": plain_names([wishes.model])[0],
        "sparse_files": list(wishes.sparse_files) or [f"{table.name}.model" for table in tables],
        "embedding_table_names": [table.name for table in tables],
        "embedding_vecsize_per_table": [wishes.dimension] * len(tables),
        "maxnum_catfeature_query_per_table_per_sample": [sum(map(subject.longest, x.slots)) for x in tables],
        "default_value_for_each_table": [0.0] * len(tables),
        "maxnum_des_feature_per_sample": sum(field.width or 0 for field in subject.inputs.dense),
        "deployed_device_list": list(range(wishes.gpus)),
        "gpucache": True,
        "embedding_cache_type": cache,
        "gpucacheper": share,
        # Never reached. In a batch that reached it, HPS would answer each miss with the default vector.
        "hit_rate_threshold": 1.1,
    }

    def write(folder: str, final: str) -> dict[str, Any]:
        files.write_json(f"{folder}/config.json", {"supportlonglong": True, "models": [model]})
        sizes = [min(table.cached(share, cache), table.traffic.keys) for table in tables]
        for table, size in zip(tables, sizes, strict=True):
            files.write_pieces(f"{folder}/{table.name}.hot_keys", [table.traffic.hottest(size)])
        return {
            "gpucacheper": share,
            "hit_rate": hit_rate(share),
            "hot_key_hit_rate": hit_rate(share, Traffic.pinned_hits),
            "cache_bytes": sum(sizes) * (4 * wishes.dimension + 16),
            "tables": [
                {"name": x.name, "slots": [slot.name for slot in x.slots], "keys": x.traffic.keys, "cached": size}
                for x, size in zip(tables, sizes, strict=True)
            ],
        }

    return export(subject, output, "hps", write)


def _tables(subject: Subject, collection: bool) -> list[_Table]:
    """With the keys that the model saw: local ids in an embedding collection, and else those of one table."""
    slots, tables = subject.inputs.slots, subject.tables
    if collection or subject.schema.format == "hugectr-raw" or not reader_sizes(slots):
        parts = [[(id_counts(subject, fields), 0) for fields in by_vocabulary(table.columns)] for table in tables]
        return [_Table(table.name, table.columns, Traffic(own)) for table, own in zip(tables, parts, strict=True)]
    counts = [(id_counts(subject, [slot]), offset) for slot, offset in zip(slots, key_offsets(slots), strict=True)]
    return [_Table("sparse_embedding", slots, Traffic(counts))]
