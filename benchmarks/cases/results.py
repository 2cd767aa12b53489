"""Whether outputs agree, and the least that reading an input and writing an output can take."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa

from etlcli.backends import arrow_parquet, load_backend
from etlcli.backends.encodings import with_encodings
from etlcli.backends.files import Encoding, Piece
from etlcli.workflow.fitted import load_fitted

_COMPARED_COLUMNS = 20


def fingerprint(output):
    """Sums that do not depend on the rows' order, and that tie each value to its row's first one."""
    with duckdb.connect() as db:
        db.execute("set enable_progress_bar = false")
        db.execute(f"create view t as from '{output}/part*.parquet'")
        numbers, columns = {}, db.sql("describe t").fetchall()
        for name, kind, *_ in columns[:: len(columns) // _COMPARED_COLUMNS + 1]:
            column = f'"{name}"::bigint[]' if kind.endswith("[]") and "INT" in kind else f'"{name}"'
            numbers[name] = f"(hash({column}) % 1000)" if kind.endswith(("]", "VARCHAR")) else f"{column}::double"
        first = f"abs({next(iter(numbers.values()))})"
        sums = [f"count({x}), sum(abs({x})), sum(abs({x}) * {first})" for x in numbers.values()]
        return [name for name, *_ in columns], db.sql(f"select count(*), {', '.join(sums)} from t").fetchall()[0]


def agree(ours, theirs, compared):
    if compared == "size":
        return ours[0] == theirs[0] and math.isclose(ours[1][0], theirs[1][0], rel_tol=0.01)
    return ours[0] == theirs[0] and all(
        math.isclose(a or 0, b or 0, rel_tol=1e-6) for a, b in zip(ours[1], theirs[1], strict=True)
    )


def floor_seconds(device, source, fitted, output):
    """One read of the columns that the workflow uses, and one write of etl's output from memory, with its encodings."""
    backend, loaded = load_backend(device), load_fitted(str(fitted))
    capacity = backend.capacity(None)

    def batches(path, names=None):
        file = arrow_parquet.describe(str(path), str(path))
        schema = pa.schema((name, file.types[name]) for name in names or file.types if name in file.types)
        return schema, backend.read([Piece(file, 0, file.rows)], schema, capacity.batch_rows)

    def read(path):
        with backend.task_scope():
            sum(batch.rows for batch in batches(path, loaded.read_columns(loaded.graph))[1])

    def held(path):
        with backend.task_scope():
            schema, rows = batches(path)
            return path, schema, list(rows)

    def write(part):
        path, schema, rows = part
        with backend.task_scope():
            backend.write(f"{path}.again", with_encodings(backend, schema, rows[0]), rows, Encoding())

    with ThreadPoolExecutor(capacity.threads) as pool:
        parts = [part for part in pool.map(held, output.glob("part*.parquet")) if part[2]]
        start = time.perf_counter()
        list(pool.map(read, source.glob("*.parquet")))
        list(pool.map(write, parts))
        return time.perf_counter() - start
