"""Drives etl as a user does, through its command line."""

import itertools
import json
import math
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner

from etlcli.backends import arrow_parquet, coded
from etlcli.cli.commands import etl as command
from etlcli.engine import engine
from etlcli.stats import merging
from etlcli.workflow import seal

ROOT = Path(__file__).parent.parent


class Refused(Exception):
    """etl exited with 2."""


def etl(*arguments, exits_with=0):
    result = CliRunner().invoke(command, [str(argument) for argument in arguments], catch_exceptions=False)
    if result.exit_code == 2:
        raise Refused(result.stderr)
    assert result.exit_code == exits_with, result.stderr
    return result


@contextmanager
def memory_for(keys, **budget):
    """Leave room for about this many keys, far below what any --memory-limit can."""
    share_out = engine.share_out

    def scarce(*arguments):
        return replace(share_out(*arguments), task_bytes=140 * keys, shared_bytes=45 * keys, **budget)

    with mock.patch.object(engine, "share_out", scarce):
        yield


def merging_in_shards(wanted=True):
    """As otherwise only large vocabularies are."""
    return mock.patch.object(merging, "_WORTH_SHARING_KEYS", 0) if wanted else nullcontext()


@contextmanager
def eager_for_codes():
    """Keep text as codes even where it repeats too little to gain."""
    with (
        mock.patch.object(coded, "_ROWS_PER_COMBINATION", 0.01),
        mock.patch.object(arrow_parquet, "_has_small_dictionary", lambda chunk, rows: chunk.has_dictionary_page),
    ):
        yield


def etl_process(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "etlcli", *map(str, arguments)], **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def reseal(fitted):
    """As someone would who edited the manifest on purpose."""
    manifest = json.loads((path := fitted / "manifest.json").read_text())
    path.write_text(json.dumps(manifest | {seal.FIELD: seal._digest(manifest)}))


def one_node(ops="", columns=None, tables=None, **settings):
    """A workflow whose ops are on line 3."""
    lines = ["nodes:", "  n:", f"    ops: [{ops}]", *([f"    columns: {columns}"] if columns else []), "output: [n]"]
    lines += [f"tables: {json.dumps(tables, default=str)}"] if tables else []
    return "\n".join([*lines, *([f"input: {json.dumps(settings)}"] if settings else [])])


def close(actual, expected, tolerance=1e-6):
    """For nested lists with missing values. Integers and text must be equal."""
    if isinstance(expected, dict):
        return list(actual) == list(expected) and all(close(actual[k], expected[k], tolerance) for k in expected)
    if isinstance(expected, list):
        return (
            len(actual or ()) == len(expected)
            and actual is not None
            and all(close(a, b, tolerance) for a, b in zip(actual, expected, strict=True))
        )
    if isinstance(expected, float) and actual is not None:
        return math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance)
    return actual == expected


class Output:
    def __init__(self, folder):
        self.folder = folder
        self.files = sorted(folder.glob("part_*.parquet"))
        self.table = pa.concat_tables(map(pq.read_table, self.files))
        self.schema = json.loads((folder / "_schema.json").read_text())
        self.sizes = self.schema["slot_size_array"]
        self.columns = {column["name"]: column for column in self.schema["columns"]}
        assert self.schema["rows"] == len(self.table)
        assert list(self.columns) == self.table.column_names

    @property
    def data(self):
        return self.table.to_pydict()

    def __getitem__(self, name):
        return self.table[name].to_pylist()


class Job:
    """An input is a path, a table, a dict of columns, or a list that becomes the column x."""

    def __init__(self, folder, device, flags=(), reload=False):
        self.folder, self.flags, self.reload = folder, ["--device", device, *flags], reload
        self._numbers = itertools.count()

    def path(self, suffix=""):
        return self.folder / f"f{next(self._numbers)}{suffix}"

    def text(self, content, suffix=".csv"):
        path = self.path(suffix)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def file(self, data, **options):
        if isinstance(data, str | Path):
            return data
        path = self.path(".parquet")
        pq.write_table(pa.table(data if isinstance(data, dict | pa.Table) else {"x": data}), path, **options)
        return path

    def command(self, name, first, inputs, flags=()):
        output = self.path()
        etl(name, first, *map(self.file, inputs), "-o", output, *self.flags, *flags)
        return output

    def fit(self, workflow, *inputs):
        return self.command("fit", self.text(workflow, ".yaml"), inputs)

    def transform(self, fitted, *inputs, flags=()):
        return Output(self.command("transform", fitted, inputs, flags))

    def run(self, workflow, *inputs, flags=()):
        if self.reload:
            return self.transform(self.fit(workflow, *inputs), *inputs, flags=flags)
        return Output(self.command("run", self.text(workflow, ".yaml"), inputs, flags))
