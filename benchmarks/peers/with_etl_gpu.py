"""`etl run --device gpu`, with the clock started where the cuDF peers start theirs: after one small read."""

import sys

import pyarrow as pa
from job import paths, timed

import etlcli.workflow.jobs  # noqa: F401
from etlcli.backends import arrow_parquet, load_backend
from etlcli.backends.files import Piece
from etlcli.cli import main

files, output = paths()
first = arrow_parquet.describe(files[0], files[0])
list(load_backend("gpu").read([Piece(first, 0, first.rows)], pa.schema([("label", pa.int32())]), first.rows))
sys.argv = ["etl", "run", f"{sys.argv[1]}/_workflow.yaml", sys.argv[1], "-o", output, "--device", "gpu"]
with timed():
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise
