"""The Criteo job from TSV, and `etl inspect`, beside DuckDB. docs/performance.md has the method."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
from criteo import PEERS, fingerprint, generate, require_agreement
from measure import ETL, measure
from peers.job import KEYS

NAMES = ["--input", "names=label,I1..I13,C1..C26"]
SHAPES = {
    "distinct integers and floats": "hash(i) as a, random() as b",
    "UUIDs": "uuid()::varchar as a",
    "10 short columns": ", ".join(f"(hash(i + {n}) % 50)::varchar as c{n}" for n in range(10)),
}


def fastest(command, output, repeats):
    runs = []
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        runs.append(measure(command))
    return min(runs, key=lambda run: run.seconds)


def report(name, ours, theirs):
    print(
        f"| {name} | {ours.seconds:.1f} | {theirs.seconds:.1f} | {theirs.seconds / ours.seconds:.2f} "
        f"| {ours.memory / 1e9:.1f} | {theirs.memory / 1e9:.1f} |",
        flush=True,
    )


def compare_job(options, folder, keys):
    output, types = folder / "output", ["--input", f"types={{C1..C26: {keys}}}"] * (keys == "hex")
    run = [*ETL, "run", folder / "data/_workflow.yaml", folder / "day.tsv", *NAMES, *types, "-o", output]
    ours = fastest([*run, "--device", options.device], output, options.repeats)
    expected = fingerprint(output, KEYS)
    theirs = fastest(
        [sys.executable, PEERS / "with_duckdb.py", folder / "day.tsv", output, keys], output, options.repeats
    )
    require_agreement("DuckDB", expected, fingerprint(output, KEYS))
    shutil.rmtree(output)
    report(f"Criteo job from TSV, keys as {keys}", ours, theirs)


def compare_inspect(options, name, path, relation, flags=()):
    summarize = (
        "import duckdb, json; duckdb.sql('set enable_progress_bar = false'); "
        f"print(json.dumps(duckdb.sql({f'select min, null_percentage::float from (summarize from {relation})'!r}).fetchall()))"
    )
    inspect = [*ETL, "inspect", path, *flags, "--json", "--device", options.device, "--spill-dir", options.folder]
    ours, theirs = (fastest(x, path / "none", options.repeats) for x in (inspect, [sys.executable, "-c", summarize]))
    columns = json.JSONDecoder().raw_decode(ours.printed[ours.printed.index("{\n") :])[0]["columns"]
    for column, (low, missing) in zip(columns, json.loads(theirs.printed.splitlines()[0]), strict=True):
        if abs(100 * column["missing_share"] - missing) > 0.01 or (
            "min" in column and float(low) != float(column["min"])
        ):
            sys.exit(f"DuckDB describes {column['name']} otherwise")
    report(f"inspect, {name}", ours, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--rows", type=int, default=8_000_000, help="of Criteo; the other shapes have three times as many"
    )
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", choices=["job", "inspect"])
    parser.add_argument("--folder", default="/dev/shm", help="where data and outputs go while it runs")
    options = parser.parse_args()
    duckdb.sql("set enable_progress_bar = false")
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        folder = Path(temporary)
        generate(data := folder / "data", options.rows, "string")
        duckdb.sql(f"copy (from '{data}/*.parquet') to '{folder}/day.tsv' (delimiter '\t', header false)")
        print("| | etl, s | DuckDB, s | Ratio | etl's RSS, GB | DuckDB's RSS, GB |\n" + "|---" * 6 + "|")
        for keys in ["string", "hex"] * (options.only != "inspect"):
            compare_job(options, folder, keys)
        if options.only != "job":
            compare_inspect(options, "Criteo as Parquet", data, f"'{data}/*.parquet'")
            compare_inspect(
                options, "Criteo as TSV", folder / "day.tsv", f"read_csv('{folder}/day.tsv', header = false)", NAMES
            )
            for name, columns in SHAPES.items():
                duckdb.sql(f"copy (select {columns} from range({3 * options.rows}) t(i)) to '{folder}/shape.parquet'")
                compare_inspect(options, name, folder / "shape.parquet", f"'{folder}/shape.parquet'")


if __name__ == "__main__":
    main()
