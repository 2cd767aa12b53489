"""Every op, shape, command and format beside its peers and its floor. docs/performance.md has the method."""

import argparse
import csv
import os
import shutil
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import duckdb
from cases import case, commands, results
from measure import ETL, measure

from etlcli.backends import load_backend

SMALL_ROWS = 10_000
FIELDS = [
    "group",
    "case",
    "small_command",
    "small_call",
    "command",
    "call",
    "DuckDB",
    "Polars",
    "cuDF",
    "floor",
    "bytes",
]


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def timed(run, folder, output, repeats, always=False):
    def once():
        emptied(output)
        start = time.perf_counter()
        run(folder, output)
        return time.perf_counter() - start

    # A long run varies little, and repeating it would take most of the suite's time.
    first = once()
    return min([first, *(once() for _ in range(repeats - 1 if first < 3 or always else 0))])


def size_of(output):
    return sum(file.stat().st_size for file in output.glob("part*") if file.is_file())


def compare(each, small, large, output, options):
    """A row of the results, and the peers whose output differs."""
    row, sizes, differing = {"group": each.group, "case": each.name}, {}, []
    each.prepare(small)
    each.prepare(large)
    row["small_call"] = timed(
        each.in_process, small, output, 2, always=True
    )  # The first loads what it imports, and its kernels.
    row["call"] = timed(each.in_process, large, output, options.repeats)
    if options.commands:
        for name, folder in {"small_command": small, "command": large}.items():
            if folder is small or row["call"] < case.MOST_SECONDS:
                row[name] = measure([*ETL, *each.arguments(folder, emptied(output.with_name("other")))]).process_seconds
    size, expected = size_of(output), each.compared and each.peers and results.fingerprint(output)
    if each.floor and size and next(output.glob("part*.parquet"), None):
        fitted = output if (output / "_workflow").exists() else large / "ran"
        row["floor"] = results.floor_seconds(options.device, large / each.floor, fitted, output)
    for name, run in each.peers.items():
        timed(run, small, output, 1)
        try:
            row[name], sizes[name] = timed(run, large, output, options.repeats), size_of(output)
        except duckdb.InterruptException:
            row[name] = f"over {case.MOST_SECONDS}"
            continue
        if expected and not results.agree(expected, results.fingerprint(output), each.compared):
            differing.append(f"{each.name} ({name})")
    if size and sizes:
        row["bytes"] = size / sizes[min(sizes, key=row.get)]
    return {name: round(x, 3) if isinstance(x, float) else x for name, x in row.items()}, differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rows", type=int, help="20 million on the CPU and 100 million on the GPU by default")
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the names of groups or cases")
    parser.add_argument("--no-commands", dest="commands", action="store_false", help="time only the Python calls")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", default="/dev/shm", help="where data and outputs go while it runs")
    options = parser.parse_args()
    device, rows = options.device, options.rows or {"cpu": 20_000_000, "gpu": 100_000_000}[options.device]
    load_backend(device)  # On a GPU, all contestants then use one memory pool, and eight threads for files.
    cases = [*case.ops(device), *commands.commands(device), *commands.inputs(device), *case.shapes(device)]
    cases = [x for x in cases if any(name.startswith(tuple(options.only)) for name in (x.group, x.name))]

    print(f"{rows:,} rows, {device.upper()}, {os.cpu_count()} cores", file=sys.stderr)
    table, differing = csv.DictWriter(sys.stdout, FIELDS, lineterminator="\n"), []
    table.writeheader()
    for write_data, sharing in groupby(cases, lambda x: x.write_data):
        with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
            small, large, output = (Path(temporary) / name for name in ("small", "large", "output"))
            write_data(small, SMALL_ROWS)
            write_data(large, rows)
            for each in sharing:
                row, others = compare(each, small, large, output, options)
                table.writerow(row)
                sys.stdout.flush()
                differing += others
    if differing:
        sys.exit(f"These give other results than etl: {', '.join(differing)}")


if __name__ == "__main__":
    main()
