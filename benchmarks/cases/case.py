"""What the suite times: one piece of work, as etl's command, as its Python call, and as each peer would do it."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import NamedTuple

import duckdb
from cases import data
from cases.jobs import JOBS, SHAPE_JOBS, workflow
from cases.shapes import SHAPES

from etlcli import Workflow
from etlcli.cli.commands import etl

MOST_SECONDS = 30
"""DuckDB takes minutes over some shapes, and is then left out."""


class Case(NamedTuple):
    """Every function takes the folder of the data, and all but `prepare` an empty one for the output."""

    group: str
    name: str
    write_data: Callable  # of the folder and the rows
    arguments: Callable
    call: Callable | None  # None where the command has no Python form, and is run in this process
    peers: dict[str, Callable]
    prepare: Callable = lambda folder: None
    compared: str | None = "values"  # or "size", where contestants have their own hashes or random numbers
    floor: str | None = None  # the Parquet to read, if the work is to read that and write Parquet

    def in_process(self, folder, output):
        if self.call:
            self.call(folder, output)
        else:
            command(*self.arguments(folder, output))


def command(*arguments):
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        if status := etl.main(list(map(str, arguments)), standalone_mode=False):
            sys.exit(f"etl {arguments[0]} ended with {status}")


@contextmanager
def connected(folder):
    with duckdb.connect(config={"preserve_insertion_order": False}) as db:
        db.execute("set enable_progress_bar = false")
        db.execute(f"create view e as from '{folder}/events/*.parquet'")
        (timer := threading.Timer(MOST_SECONDS, db.interrupt)).start()
        try:
            yield db
        finally:
            timer.cancel()


def _with_duckdb(job, folder, output):
    with connected(folder) as db:
        for table in job.tables:
            db.execute(f"create view {table} as from '{folder}/{table}.parquet'")
        query = job.sql(db.table("e").columns) if callable(job.sql) else job.sql
        db.execute(f"copy ({query}) to '{output}/part.parquet'")


def of_job(group, name, job_name, write_data, device):
    job = (JOBS | SHAPE_JOBS)[job_name]
    if device == "gpu":
        from cases import with_cudf

        peers = {"cuDF": partial(with_cudf.run, job_name)}
    else:
        from cases import with_polars

        peers = {"DuckDB": partial(_with_duckdb, job)} if job.sql else {}
        peers["Polars"] = partial(with_polars.run, job_name)
    return Case(
        group,
        name,
        write_data,
        lambda folder, output: ["run", folder / "job.yaml", folder / "events", "-o", output, "--device", device],
        lambda folder, output: Workflow.from_yaml(folder / "job.yaml").run(folder / "events", output, device=device),
        peers,
        lambda folder: (folder / "job.yaml").write_text(workflow(job)),
        "values" if job.exact else "size",
        "events",
    )


def ops(device):
    return [of_job("Ops", name, name, data.write, device) for name in JOBS]


def shapes(device):
    return [of_job("Shapes", name, shape.job, shape.write, device) for name, shape in SHAPES.items()]
