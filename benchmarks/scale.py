"""Memory, growth and faults: python benchmarks/scale.py CASE... docs/scale.md has the method and the results."""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cases import data as events
from measure import ETL, measure

from etlcli.cli.flags import Count
from etlcli.generate.draws import key_column, scrambled

FILE_ROWS = 2_000_000
LIMIT = ["--memory-limit", "1GB"]


def run(label, data, output, *flags, gpu=False):
    shutil.rmtree(output, ignore_errors=True)
    device = ["--device", "gpu" if gpu else "cpu"]
    result = measure([*ETL, "run", data / "_workflow.yaml", data, "-o", output, *device, *flags], gpu)
    schema = json.loads((output / "_schema.json").read_text())
    on_device = f", device {result.device_memory / 1e9:.1f} GB" if gpu else ""
    print(
        f"{label}: {result.seconds:.1f} s, {schema['rows'] / result.seconds / 1e6:.2f}M rows/s, "
        f"peak RSS {result.memory / 1e9:.2f} GB{on_device}, {sum(schema['slot_size_array']):,} ids",
        flush=True,
    )
    print(
        "  "
        + ", ".join(
            f"{stage} {seconds} s" for stage, seconds in re.findall(r"(.+): \S+ rows in (\S+) s,", result.printed)
        ),
        flush=True,
    )
    return result.seconds


def generate(folder, *flags):
    measure([*ETL, "generate", "-o", folder, "--overwrite", *flags])


def write_distinct(folder, rows, columns, keys):
    """Every key differs. Keys are int32, or strings of 8 hex digits."""
    folder.mkdir()

    def write(start):
        ranks = np.arange(start, min(start + FILE_ROWS, rows))
        table = pa.table({f"C{i}": key_column(scrambled(ranks, i, 2**32), keys != "int") for i in range(columns)})
        pq.write_table(table, folder / f"{start}.parquet", use_dictionary=False, compression="none")

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(0, rows, FILE_ROWS)))
    (folder / "_workflow.yaml").write_text("nodes: {keys: {ops: [Categorify]}}\noutput: [keys]")


def column_of(folder, name):
    return pa.chunked_array(
        [chunk for file in sorted(folder.glob("part_*")) for chunk in pq.read_table(file, columns=[name])[0].chunks]
    )


def require_equal(a, b):
    """Ids exactly, floats to rounding, and the schema."""
    schemas = [json.loads((folder / "_schema.json").read_text()) for folder in (a, b)]

    def same(column):
        x, y = (column_of(folder, column["name"]) for folder in (a, b))
        return np.allclose(x, y, atol=1e-6, equal_nan=True) if column["dtype"].startswith("float") else x.equals(y)

    with ThreadPoolExecutor(4) as pool:
        if schemas[0] != schemas[1] or not all(pool.map(same, schemas[0]["columns"][:50])):
            sys.exit(f"{a.name} and {b.name} differ")


def distinct(folder, rows):
    for keys in ("int", "string"):
        write_distinct(data := folder / keys, rows or 100_000_000, 1, keys)
        free = run(f"distinct {keys} keys, no limit", data, folder / "free")
        limited = run(f"distinct {keys} keys, 1 GB", data, folder / "limited", *LIMIT)
        require_equal(folder / "free", folder / "limited")
        print(f"  equal ids, in {limited / free:.2f} times the time")
        shutil.rmtree(data)


def growth(folder, rows):
    """The larger input is the smaller one ten times, so the cardinality is fixed."""
    generate(once := folder / "once", "--rows", rows or 4_000_000)
    (tenfold := folder / "tenfold").mkdir()
    shutil.copy(once / "_workflow.yaml", tenfold)
    for copy in range(10):
        (tenfold / str(copy)).symlink_to(once)
    for order, flags in {"in order": [], "shuffled": ["--shuffle"]}.items():
        small, large = (
            run(f"{data.name}, {order}, 1 GB", data, folder / "out", *LIMIT, *flags) for data in (once, tenfold)
        )
        print(f"  {large / small:.1f} times the time")


def shapes(folder, rows):
    data, out, rows = folder / "data", folder / "out", rows or 10_000_000
    generate(data, "--rows", rows, "--files", 1, "--keys", "string")
    run("one file, 1 GB", data, out, *LIMIT)
    [file] = data.glob("*.parquet")
    pq.write_table(pq.read_table(file), file, row_group_size=rows)
    run("one row group, 1 GB", data, folder / "grouped", *LIMIT)
    require_equal(out, folder / "grouped")
    generate(data, "--rows", rows // 10, "--files", 5000)
    run("5,000 files, 1 GB", data, out, *LIMIT)
    generate(data, "--rows", rows // 50, "--dense", 999, "--slot-sizes", ",".join(["100K"] * 1000))
    run("2,000 columns, 1 GB", data, out, *LIMIT)


def across_rows(folder, rows, gpu=False):
    """Groups, windows and tables by keys with millions of values."""
    events.write(folder, rows or 40_000_000)
    jobs = {
        "sessions": "ops: [Groupby: {groupby_cols: session, sort_cols: stamp, aggs: {item: list, price: mean}}]",
        "windows": "ops: [Window: {by: user, order: time, limit: 10, aggs: {item: list, price: mean}}]",
        "target encoding": "columns: [session, [user, shop]], ops: [TargetEncoding: {target: label}]",
        "negatives": "columns: [user, item], ops: [NegativeSample: {user: user, item: item, n: 2}]",
        "medians": "columns: [stamp], ops: [Recency, FillMedian]",
    }
    for name, node in jobs.items():
        (data := folder / "events").joinpath("_workflow.yaml").write_text(f"nodes: {{n: {{{node}}}}}\noutput: [n]")
        free = run(f"{name}, no limit", data, folder / "free", gpu=gpu)
        limit = ["--gpu-memory-limit", "4GB"] if gpu else LIMIT
        limited = run(f"{name}, {limit[1]}", data, folder / "limited", *limit, gpu=gpu)
        require_equal(folder / "free", folder / "limited")
        print(f"  equal rows, in {limited / free:.2f} times the time")


def gpu_across_rows(folder, rows):
    across_rows(folder, rows or 100_000_000, gpu=True)


def kills(folder, rows):
    """Each run replaces an earlier output, shuffles and spills, and is killed once."""
    generate(data := folder / "data", "--rows", rows or 1_000_000, "--files", 6)
    flags, out, earlier = ["--shuffle", "--memory-limit", "550MB"], folder / "out", folder / "earlier"
    seconds = run("clean run", data, folder / "clean", *flags)
    run("earlier output", data, earlier)
    command = [*ETL, "run", data / "_workflow.yaml", data, "-o", out, "--device", "cpu", "--overwrite", *flags]
    moments, resumed = random.Random(0), []
    for _ in range(20):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(earlier, out)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            time.sleep(moment := moments.uniform(0, seconds))
            process.kill()
        is_replaced = (out / ".etl-contents.json").read_bytes() != (earlier / ".etl-contents.json").read_bytes()
        require_equal(out, folder / "clean" if is_replaced else earlier)
        resumed.append(moment + measure([*command, "--resume"]).seconds)
        require_equal(out, folder / "clean")
    print("  20 kills: the output was whole after each, and resuming gave the clean rows")
    print(f"  a killed run and its resumption took {np.mean(resumed) / seconds:.2f} times a clean one")


def gpu_rows(folder, rows):
    generate(folder / "data", "--rows", rows or 500_000_000)
    run("Criteo rows", folder / "data", folder / "out", gpu=True)


def gpu_keys(folder, rows):
    write_distinct(data := folder / "data", rows or 176_000_000, 5, "int")
    run("distinct keys in five columns", data, folder / "free", gpu=True)
    shutil.rmtree(folder / "free" / "_workflow")
    run("the same in 8 GB", data, folder / "limited", "--gpu-memory-limit", "8GB", gpu=True)
    require_equal(folder / "free", folder / "limited")
    print("  equal ids")


if __name__ == "__main__":
    cases = {
        case.__name__: case
        for case in (distinct, growth, shapes, across_rows, kills, gpu_rows, gpu_keys, gpu_across_rows)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--rows", type=Count(), help="instead of each case's own size")
    parser.add_argument("--folder", help="where data, outputs and spill go while it runs")
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            cases[name](Path(scratch), options.rows)
