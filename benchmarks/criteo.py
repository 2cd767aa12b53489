"""The Criteo job beside its peers: python benchmarks/criteo.py [--device gpu]. docs/performance.md has the method."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
from measure import ETL, measure
from peers.job import DENSE, KEYS

PEERS = Path(__file__).parent / "peers"


def fingerprint(output, exact_keys):
    """Sums over small groups of rows, picked by their ids: one wrong value shows, and the rows' order does not."""
    row = f"hash({', '.join(f'{name}::int' for name in ['label', *exact_keys])})"
    sums = [f"sum({row} >> 32)::double", "count(*)::double", *(f"avg({name})" for name in DENSE)]
    table = f"'{output}/part*.parquet'"
    with duckdb.connect() as db:
        db.execute("set enable_progress_bar = false")
        groups = db.sql(
            f"select {', '.join(sums)} from {table} group by {row} % 262144 order by {row} % 262144"
        ).fetchnumpy()
        largest = db.sql(f"select {', '.join(f'max({key})' for key in KEYS)} from {table}").fetchall()
    return np.array(list(groups.values())), largest


def require_agreement(name, ours, theirs):
    (a, a_largest), (b, b_largest) = ours, theirs
    if a_largest != b_largest or a.shape != b.shape or not np.array_equal(a[:2], b[:2]):
        sys.exit(f"{name} gives other ids than etl")
    if not np.allclose(a[2:], b[2:], rtol=0, atol=1e-5):
        sys.exit(f"{name} gives other dense values than etl")


def contestants(options, data, output):
    def script(name, python=sys.executable):
        return [python, PEERS / f"with_{name}.py", data, output]

    etl = [*ETL, "run", data / "_workflow.yaml", data, "-o", output, "--device", "cpu"]
    offered = {
        "DuckDB": script("duckdb"),
        "Polars": script("polars"),
        "NVTabular": script("nvtabular", options.nvtabular),
        "one-core": [*etl, "--workers", 1],
        "cuDF": script("cudf"),
        "dask-cudf": script("dask_cudf"),
    }
    return {"etl": script("etl_gpu") if options.device == "gpu" else etl} | {x: offered[x] for x in options.peers}


def generate(folder, rows, keys):
    measure([*ETL, "generate", "-o", folder, "--preset", "criteo", "--rows", rows, "--keys", keys, "--overwrite"])


def compare(options, keys, folder):
    data, output, gpu = folder / "data", folder / "output", options.device == "gpu"
    generate(data, options.rows, keys)
    generate(folder / "warm", "4M" if gpu else "300K", keys)
    print(f"\n{options.rows} rows, {keys} keys, {options.device.upper()}, {os.cpu_count()} cores\n")
    print(
        "| | Seconds | Range | Times etl's | Start-up | Peak RSS, GB | Peak device, GB | Output, MB |\n"
        + "|---" * 8
        + "|"
    )
    # NVTabular breaks ties its own way, so only columns with few keys and no ties can have equal ids.
    checked = {False: KEYS, True: ["C6", "C13", "C17", "C19"]}
    warm_ups = contestants(options, folder / "warm", output)
    for name, command in contestants(options, data, output).items():
        is_nvtabular, runs = name == "NVTabular", []
        # The first run, on few rows, fills the caches of compiled kernels.
        for each in [warm_ups[name], *[command] * (1 if is_nvtabular else options.repeats)]:
            shutil.rmtree(output, ignore_errors=True)
            runs.append(measure(each, gpu))
        runs = sorted(runs[1:], key=lambda run: run.seconds)
        run = runs[(len(runs) - 1) // 2]
        if name == "etl":
            etl_seconds = run.seconds
            expected = {flag: fingerprint(output, checked[flag]) for flag in {False, bool(options.nvtabular)}}
        else:
            require_agreement(name, expected[is_nvtabular], fingerprint(output, checked[is_nvtabular]))
        size = sum(file.stat().st_size for file in output.glob("part*.parquet"))
        on_gpu = (f"{run.process_seconds - run.seconds:.1f}", f"{run.device_memory / 1e9:.1f}") if gpu else ("", "")
        print(
            f"| {name} | {run.seconds:.2f} | {runs[0].seconds:.2f}-{runs[-1].seconds:.2f} "
            f"| {run.seconds / etl_seconds:.2f} | {on_gpu[0]} | {run.memory / 1e9:.1f} "
            f"| {on_gpu[1]} | {size / 1e6:,.0f} |",
            flush=True,
        )
    print("\nThe outputs agree.")


def choice_of_device(options, folder):
    """Whole processes, since a GPU's start-up is what the choice is about."""
    print("| Rows | CPU, s | GPU, s | auto chose | auto, s |\n" + "|---" * 5 + "|")
    for rows in options.auto:
        generate(data := folder / "data", rows, "int")
        runs = {}
        for device in ("cpu", "gpu", "auto"):
            shutil.rmtree(output := folder / "output", ignore_errors=True)
            runs[device] = measure([*ETL, "run", data / "_workflow.yaml", data, "-o", output, "--device", device])
        cpu, gpu, auto = (f"{run.seconds:.1f}" for run in runs.values())
        print(
            f"| {rows} | {cpu} | {gpu} | {'GPU' if 'Using the GPU' in runs['auto'].printed else 'CPU'} | {auto} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rows", help="16M on the CPU and 96M on the GPU by default")
    parser.add_argument("--keys", nargs="+", choices=["int", "string"], default=["int", "string"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default="/dev/shm", help="where data and outputs go while it runs")
    parser.add_argument("--nvtabular", metavar="PYTHON", help="a Python that has NVTabular 23.08, to time it too")
    parser.add_argument(
        "--peers", nargs="*", help="of DuckDB, Polars, one-core, cuDF and dask-cudf; by default the device's"
    )
    parser.add_argument("--auto", nargs="+", metavar="ROWS", help="time both devices and --device auto at these sizes")
    options = parser.parse_args()
    if options.peers is None:
        options.peers = {"cpu": ["DuckDB", "Polars"], "gpu": ["cuDF", "dask-cudf"]}[options.device]
    options.peers += ["NVTabular"] * bool(options.nvtabular)
    if options.auto:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            return choice_of_device(options, Path(folder))
    options.rows = options.rows or {"cpu": "16M", "gpu": "96M"}[options.device]
    for keys in options.keys:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            compare(options, keys, Path(folder))
    return None


if __name__ == "__main__":
    main()
