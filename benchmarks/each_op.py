"""Each op beside its peers: python benchmarks/each_op.py [--device gpu]. docs/performance.md has the method."""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
from op_jobs import data
from op_jobs.jobs import JOBS, workflow

from etlcli import Workflow
from etlcli.backends import load_backend


def with_etl(device, name, folder, output):
    Workflow.from_yaml(workflow(JOBS[name], folder)).run(folder / "events", output, device=device)


def with_duckdb(name, folder, output):
    with duckdb.connect(config={"preserve_insertion_order": False}) as db:
        db.execute("set enable_progress_bar = false")
        for table, files in {"e": "events/*", "items": "items", "prices": "prices", "words": "words"}.items():
            db.execute(f"create view {table} as from '{folder}/{files}.parquet'")
        db.execute(f"copy ({JOBS[name].sql}) to '{output}/part.parquet'")


def contestants(device):
    if device == "gpu":
        load_backend("gpu")  # Both then use one memory pool, and eight threads for files.
        from op_jobs import with_cudf

        return {"etl": partial(with_etl, device), "cuDF": with_cudf.run}
    from op_jobs import with_polars

    return {"etl": partial(with_etl, device), "DuckDB": with_duckdb, "Polars": with_polars.run}


def fingerprint(output):
    """Sums that do not depend on the rows' order, and that tie each value to its row's first one."""
    with duckdb.connect() as db:
        db.execute("set enable_progress_bar = false")
        db.execute(f"create view t as from '{output}/part*.parquet'")
        numbers = {}
        for name, kind, *_ in db.sql("describe t").fetchall():
            column = f'"{name}"::bigint[]' if kind.endswith("[]") and "INT" in kind else f'"{name}"'
            numbers[name] = f"(hash({column}) % 1000)" if kind.endswith(("]", "VARCHAR")) else f"{column}::double"
        first = f"abs({next(iter(numbers.values()))})"
        sums = [f"count({x}), sum(abs({x})), sum(abs({x}) * {first})" for x in numbers.values()]
        return list(numbers), db.sql(f"select count(*), {', '.join(sums)} from t").fetchall()[0]


def agree(ours, theirs, exact):
    if not exact:
        return ours[0] == theirs[0] and math.isclose(ours[1][0], theirs[1][0], rel_tol=0.01)
    return ours[0] == theirs[0] and all(
        math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours[1], theirs[1], strict=True)
    )


def timed(run, name, folder, output):
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    start = time.perf_counter()
    run(name, folder, output)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rows", type=int, help="20 million on the CPU and 100 million on the GPU by default")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), help="the starts of their names")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", default="/dev/shm", help="where data and outputs go while it runs")
    options = parser.parse_args()
    rows, runs = options.rows or {"cpu": 20_000_000, "gpu": 100_000_000}[options.device], contestants(options.device)
    print(f"{rows:,} rows, {options.device.upper()}, {os.cpu_count()} cores\n")
    print(
        f"| Job | {' | '.join(f'{name}, s' for name in runs)} | Best peer's time over etl's | etl's bytes over that peer's |"
    )
    print("|---" * (len(runs) + 3) + "|")
    differing = []
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        small, large, output = (Path(temporary) / name for name in ("small", "large", "output"))
        data.write(small, 2000)
        data.write(large, rows)
        for job in (job for job in JOBS if job.startswith(tuple(options.jobs))):
            seconds, sizes, prints = {}, {}, {}
            for name, run in runs.items():
                timed(run, job, small, output)  # loads what it imports, and its kernels
                seconds[name] = min(timed(run, job, large, output) for _ in range(options.repeats))
                sizes[name], prints[name] = sum(x.stat().st_size for x in output.glob("part*")), fingerprint(output)
            differing += [f"{job} ({name})" for name in runs if not agree(prints["etl"], prints[name], JOBS[job].exact)]
            best = min(list(runs)[1:], key=seconds.get)
            times = " | ".join(f"{time:.2f}" for time in seconds.values())
            print(
                f"| {job} | {times} | {seconds[best] / seconds['etl']:.2f} | {sizes['etl'] / sizes[best]:.2f} |",
                flush=True,
            )
    sys.exit(
        f"These give other results than etl: {', '.join(differing)}" if differing else print("\nThe outputs agree.")
    )


if __name__ == "__main__":
    main()
