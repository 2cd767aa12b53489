"""Serving and updating the Criteo workflow, each beside its peer. docs/performance.md has the method."""

import argparse
import http.client
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from criteo import PEERS, generate
from measure import ETL, measure
from peers.job import DENSE, KEYS

from etlcli import Workflow

SIZES = [1, 64, 4096]


def fitted_and_requests(folder, keys, rows):
    """The requests are new rows, so some of their keys are unseen."""
    generate(data := folder / f"data-{keys}", rows, keys)
    measure([*ETL, "generate", "-o", (new := folder / f"new-{keys}"), "--rows", 40_960, "--keys", keys, "--seed", 1])
    measure([*ETL, "fit", data / "_workflow.yaml", data, "-o", (fitted := folder / f"fitted-{keys}")])
    return data, fitted, new


def median_seconds(function, requests, seconds=1.5):
    times, end = [], time.perf_counter() + seconds
    for request in cycle(requests):
        start = time.perf_counter()
        function(request)
        times.append(time.perf_counter() - start)
        if start > end and len(times) > 3:
            return statistics.median(times[1:])
    return None


def scikit_learn(data):
    """Its encoder and scaler, from arrays that are ready. Missing keys have a stand-in, as it cannot sort nulls."""
    import sklearn
    from sklearn.preprocessing import OrdinalEncoder, StandardScaler

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)

    def arrays(table):
        blank = "" if table[KEYS[0]].type == pa.string() else 0
        keys = np.column_stack([table[name].fill_null(blank).to_numpy() for name in KEYS])
        return np.column_stack([table[name].to_numpy() for name in DENSE]).astype(np.float64), keys

    def logs(dense):
        return np.log1p(np.nan_to_num(dense).clip(0))

    dense, keys = arrays(pq.read_table(data))
    scaler = StandardScaler().fit(logs(dense))
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(keys)
    return arrays, lambda given: (scaler.transform(logs(given[0])), encoder.transform(given[1]))


def as_arrays(table):
    def array(column):
        if column.type == pa.string() or not column.null_count:
            return column.to_numpy()
        return np.ma.masked_array(column.fill_null(0).to_numpy(), column.is_null().to_numpy())

    return {name: array(table[name]) for name in DENSE + KEYS}


def rows(options, folder):
    print(
        "| Keys | Rows | `transform_rows`, µs | `transform_arrays` | scikit-learn | Ratio | NVTabular | Ratio |\n"
        + "|---" * 8
        + "|"
    )
    for keys in ("int", "string"):
        data, fitted, new = fitted_and_requests(folder, keys, options.rows or 1_000_000)
        workflow, table, (arrays, peer) = (
            Workflow.load(fitted),
            pq.read_table(new).drop_columns("label"),
            scikit_learn(data),
        )
        if workflow.transform_rows(table.to_pylist()) != workflow.transform(table).to_pylist():
            sys.exit("the rows differ from those of a batch")
        theirs = {}
        if options.nvtabular:
            printed = measure([options.nvtabular, PEERS / "with_nvtabular_rows.py", data, new, *SIZES]).printed
            theirs = json.loads(re.search(r"medians=(.*)", printed)[1])
        for size in SIZES:
            parts = [table[first : first + size] for first in range(0, len(table), size)[:5000]]
            own = median_seconds(workflow.transform_rows, [part.to_pylist() for part in parts])
            by_column = median_seconds(workflow.transform_arrays, list(map(as_arrays, parts[:1000])))
            cells = [f"{own * 1e6:,.0f}", f"{by_column * 1e6:,.0f}"]
            for other in filter(None, [median_seconds(peer, list(map(arrays, parts[:200]))), theirs.get(str(size))]):
                cells += [f"{other * 1e6:,.0f}", f"{other / own:,.1f}"]
            print(f"| {keys} | {size:,} | {' | '.join(cells)} |", flush=True)


@contextmanager
def server(fitted, *flags):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [*ETL, "serve", fitted, "--port", port, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    ask(connection := http.client.HTTPConnection("127.0.0.1", port), "/v2/health/ready")
                    break
                except ConnectionError:
                    time.sleep(0.02)
            yield connection, psutil.Process(process.pid)
        finally:
            process.terminate()


def ask(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    return response.status, response.read()


def over_http(options, folder):
    _, fitted, new = fitted_and_requests(folder, "string", options.rows or 1_000_000)
    measure([*ETL, "update", fitted, new, "-o", (updated := folder / "updated")])
    requests = pq.read_table(new).drop_columns("label").to_pylist()
    (link := folder / "current").symlink_to(fitted)
    with server(link) as (connection, _):
        print("| Rows | Median, ms | p99 | Requests |\n" + "|---" * 4 + "|")
        for size, count in zip(SIZES, (20_000, 2000, 100), strict=True):
            bodies, times = (
                [json.dumps({"rows": requests[i : i + size]}).encode() for i in range(0, len(requests), size)],
                [],
            )
            for body in islice(cycle(bodies), count):
                start = time.perf_counter()
                if ask(connection, "/transform", body)[0] != 200:
                    sys.exit("a request failed")
                times.append(1000 * (time.perf_counter() - start))
            print(f"| {size:,} | {np.median(times):.2f} | {np.quantile(times, 0.99):.2f} | {count:,} |", flush=True)
        some, versions = requests[:2000], [Workflow.load(x) for x in (fitted, updated)]
        right = {x.schema.workflow_id: x.transform(pa.Table.from_pylist(some)).to_pylist() for x in versions}
        bodies, folders = [json.dumps({"rows": [row]}).encode() for row in some], cycle([updated, fitted])
        errors, swaps, last, next_swap, times = 0, 0, None, 0.0, np.empty(options.requests)
        for i in range(options.requests):
            if (start := time.perf_counter()) > next_swap:
                (folder / "next").symlink_to(next(folders))
                os.replace(folder / "next", link)
                next_swap = start + 2
            status, body = ask(connection, "/transform", bodies[i % len(some)])
            times[i], answer = 1000 * (time.perf_counter() - start), json.loads(body)
            errors += status != 200 or answer["rows"] != [right[answer["workflow_id"]][i % len(some)]]
            swaps, last = swaps + (last not in (None, answer.get("workflow_id"))), answer.get("workflow_id")
        print(
            f"{options.requests:,} requests over {swaps} swaps: {errors} failed or wrong; p99 {np.quantile(times, 0.99):.2f} ms, longest {times.max():.0f} ms"
        )


def opening(options, folder):
    count = options.rows or 100_000_000
    (data := folder / "data").mkdir()
    for first in range(0, count, 10_000_000):
        keys = np.arange(first, min(first + 10_000_000, count), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        pq.write_table(pa.table({"key": keys.view(np.int64)}), data / f"{first}.parquet", use_dictionary=False)
    (folder / "w.yaml").write_text("nodes: {key: {ops: [Categorify]}}\noutput: [key]")
    measure([*ETL, "fit", folder / "w.yaml", data, "-o", (fitted := folder / "fitted")])
    shutil.rmtree(data)
    script = f"from etlcli import Workflow; assert Workflow.load({str(fitted)!r}).transform_rows([{{'key': 0}}])[0]['key'] > 2"

    def first_answer():
        start = time.time()
        printed = measure([sys.executable, "-c", f"{script}; import time; print(f'at={{time.time()}}')"]).printed
        return float(re.search(r"at=(.*)", printed)[1]) - start

    first, *later = (first_answer() for _ in range(4))
    print(
        f"{count:,} keys: the first answer comes after {min(later):.2f} s, or {first:.1f} s if the index is yet to be built"
    )
    body = json.dumps({"rows": [{"key": key} for key in keys.view(np.int64)[:100_000].tolist()]}).encode()
    for workers in (1, 4):
        with server(fitted, "--workers", workers) as (connection, process):
            for _ in range(20 * workers):
                connection.close()
                ask(connection, "/transform", body)
            maps = [each for x in [process, *process.children()] for each in x.memory_maps()]
            shared, own = (sum(x.pss for x in maps if (str(folder) in x.path) == side) for side in (True, False))
            print(
                f"{workers} workers: {shared / 1e6:,.0f} MB of the index in all, and {own / workers / 1e6:,.0f} MB each of their own"
            )


def update(options, folder):
    print("| Keys | Fit of 24 days, s | Update with the last, s | Ratio |\n" + "|---" * 4 + "|")
    for keys in ("int", "string"):
        data = folder / keys
        measure(
            [*ETL, "generate", "-o", data, "--rows", 24 * (options.rows or 2_000_000), "--files", 24, "--keys", keys]
        )
        (*earlier, last), fit = sorted(data.glob("part*")), [*ETL, "fit", data / "_workflow.yaml"]
        measure([*fit, *earlier, "-o", data / "_23"])
        whole = measure([*fit, data, "-o", data / "_24"]).seconds
        updated = min(
            measure([*ETL, "update", data / "_23", last, "-o", data / "_new", "--overwrite"]).seconds for _ in range(2)
        )
        if Workflow.load(data / "_24").slot_size_array != Workflow.load(data / "_new").slot_size_array:
            sys.exit("the update has other sizes than the fit")
        print(f"| {keys} | {whole:.1f} | {updated:.1f} | {whole / updated:.1f} |", flush=True)
        shutil.rmtree(data)


def main():
    parts = {"rows": rows, "http": over_http, "opening": opening, "update": update}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, help="of the fit, or of each day")
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--nvtabular", help="a Python that has it")
    parser.add_argument("--folder", default="/dev/shm", help="where data and outputs go while it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        os.environ["ETL_CACHE_DIR"] = f"{temporary}/cache"
        parts[options.part](options, Path(temporary))


if __name__ == "__main__":
    main()
