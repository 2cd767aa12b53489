"""Inputs of unusual shapes. Each has the event log's column names, so that the ops' jobs and their peers run on it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from cases import data

from etlcli.generate.draws import power_law

_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
WIDE_COLUMNS, LONG_LIST = 2000, 1000


class Shape(NamedTuple):
    job: str
    table: Callable  # of the first row's number and the number of rows
    share: float = 1  # of the rows, where they are far wider than usual
    files: int | None = None
    options: tuple = (("row_group_size", 250_000),)

    def write(self, folder, rows):
        rows = max(int(rows * self.share), 10)
        step = -(-rows // self.files) if self.files else max(int(data.FILE_ROWS * self.share * 2), 1)
        (folder / "events").mkdir(parents=True)

        def part(first):
            path = folder / "events" / f"part_{first // step:05}.parquet"
            pq.write_table(self.table(first, min(step, rows - first)), path, **dict(self.options))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(part, range(0, rows, step)))


def _mixed(numbers):
    return (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)


def _uuids(ranks):
    raw = np.stack([_mixed(ranks), _mixed(_mixed(ranks) >> np.uint64(7))], axis=1).view(np.uint8)
    digits = _HEX[np.stack([raw >> 4, raw & 15], axis=2).reshape(-1, 32)]
    text = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    return (
        pa.Array.from_buffers(pa.binary(36), len(ranks), [None, pa.py_buffer(text)]).cast(pa.binary()).cast(pa.string())
    )


def _urls(ranks):
    shop = pa.array(ranks % 300).cast(pa.string())
    return pc.binary_join_element_wise(
        "https://www.example.com/catalogue/shops", shop, "products", _uuids(ranks), "details?ref=home", "/"
    )


def _users(key, first, rows):
    return pa.table({"user": key(power_law(np.random.default_rng(first), data.USERS, rows, 0.6).astype(np.int64))})


def _numbered(key, first, rows):
    return pa.table({"user": key(first + np.arange(rows))})


def _uniform(first, rows):
    return pa.table({"user": data.scrambled(np.random.default_rng(first).integers(0, data.USERS, rows))})


def _floats(columns, first, rows):
    rng = np.random.default_rng(first)
    return pa.table({f"x{i}": rng.normal(i, 1 + i, rows) for i in range(columns)})


def _few_keys(first, rows):
    rng = np.random.default_rng(first)
    return pa.table({f"x{i}": rng.integers(0, 10 + i, rows, np.int32) for i in range(WIDE_COLUMNS)})


def _long_lists(first, rows):
    rng = np.random.default_rng(first)
    offsets = np.concatenate([[0], np.cumsum(rng.integers(1, 2 * LONG_LIST, rows))]).astype(np.int32)
    items = power_law(rng, data.ITEMS, offsets[-1], 1.05).astype(np.int32)
    return pa.table({"history": pa.ListArray.from_arrays(offsets, items)})


def _events(names, first, rows):
    return data.events(first, rows, lists=False).select(names.split())


def _mostly_null(first, rows):
    table, rng = _events("price views", first, rows), np.random.default_rng(first + 1)
    return pa.table({name: pc.if_else(rng.random(rows) < 0.9, None, table[name]) for name in table.column_names})


def _skewed(names, first, rows):
    table, heavy = _events(names, first, rows), np.random.default_rng(first + 1).random(rows) < 0.5
    return table.set_column(0, table.column_names[0], pc.if_else(heavy, 7, table[0]))


def _by_name(first, rows):
    table, names = _events("shop price", first, rows), pa.array([f"shop number {i}" for i in range(300)])
    return table.set_column(0, "item", names.take(table["shop"]))


_KEYED = partial(_events, "item price")

SHAPES = {
    "int64 keys": Shape("Categorify", partial(_users, lambda ranks: _mixed(ranks).view(np.int64))),
    "Sequential keys": Shape("Categorify", partial(_numbered, lambda rows: rows // 4)),
    "UUID keys": Shape("Categorify", partial(_users, _uuids)),
    "URL keys": Shape("Categorify", partial(_users, _urls)),
    "Uniform keys": Shape("Categorify", _uniform),
    "All keys distinct": Shape("Categorify", partial(_numbered, lambda rows: _mixed(rows).view(np.int64))),
    "Keys that differ in high bits": Shape("Categorify", partial(_users, lambda ranks: ranks << 42)),
    "Groups of 300 names": Shape("Groupby, means", _by_name),
    "2 columns": Shape("Normalize, every column", partial(_floats, 2)),
    "2,000 columns of numbers": Shape("Normalize, every column", partial(_floats, WIDE_COLUMNS), 1 / 200),
    "2,000 columns of keys": Shape("Categorify, every column", _few_keys, 1 / 200),
    "Long lists, cut": Shape("ListSlice", _long_lists, 1 / 200),
    "Long lists, kept": Shape("NextItem", _long_lists, 1 / 200),
    "90% nulls": Shape("LogOp", _mostly_null),
    "5,000 files": Shape("JoinGroupby", _KEYED, files=5000),
    "One row group": Shape("JoinGroupby", _KEYED, files=1, options=(("row_group_size", 1 << 30),)),
    "zstd": Shape("JoinGroupby", _KEYED, options=(("row_group_size", 250_000), ("compression", "zstd"))),
    "Half the rows in one window": Shape("Window", partial(_skewed, "user time label")),
    "Half the rows in one group": Shape("Groupby, means", partial(_skewed, "item price")),
}
