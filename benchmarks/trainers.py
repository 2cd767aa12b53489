"""Output formats, the data loader, and models' AUC, each beside its peer. docs/performance.md has the method."""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import pyarrow.parquet as pq
from criteo import PEERS, generate
from measure import ETL, measure

from etlcli.loader import Loader

EXAMPLE = Path(__file__).parent.parent / "examples/ranking"


def python_of(options, name):
    return Path(options.environments, name, "bin/python")


def work_seconds(command):
    return float(re.search(r"work_seconds=(\S+)", measure(command).printed)[1])


def formats(options, folder):
    generate(data := folder / "data", options.rows, "int")
    device, seconds = ["--device", options.device], {}
    measure([*ETL, "fit", data / "_workflow.yaml", data, "-o", folder / "fitted", *device])
    print("| Format | transform, s | Times Parquet's | MB |\n" + "|---" * 4 + "|")
    for name in ["parquet", "merlin", "hugectr", "hugectr-raw", "npy", "tfrecord"]:
        transform = [
            *ETL,
            "transform",
            folder / "fitted",
            data,
            "-o",
            (out := folder / "out"),
            "--format",
            name,
            *device,
        ]
        runs = []
        for _ in range(options.repeats):
            shutil.rmtree(out, ignore_errors=True)
            runs.append(measure(transform).seconds)
        seconds[name], size = min(runs), sum(file.stat().st_size for file in out.iterdir() if file.is_file())
        print(f"| `{name}` | {min(runs):.1f} | {min(runs) / seconds['parquet']:.2f} | {size / 1e6:,.0f} |", flush=True)
    if options.environments:
        shutil.rmtree(out)
        measure([*ETL, "transform", folder / "fitted", data, "-o", out])
        theirs = 200_000 / work_seconds([python_of(options, "tensorflow"), PEERS / "with_tf_writer.py", out, 200_000])
        ours = options.rows / seconds["tfrecord"]
        print(f"TFRecord: {ours:,.0f} rows/s, and TensorFlow's writer {theirs:,.0f}: {ours / theirs:.0f} times")


def epoch(folder, framework, options, **settings):
    """From opening the folder to the last batch. A sum over every batch shows that the rows arrived."""
    start, total = time.perf_counter(), 0
    for batch in Loader(folder, framework=framework, device=options.device, **settings):
        total += (batch.labels if framework == "torchrec" else batch[1]).sum()
    return int(total), time.perf_counter() - start


def transformed(out, rows, shape, options):
    measure([*ETL, "generate", "-o", (raw := out.with_name("raw")), "--rows", rows, *shape])
    measure([*ETL, "run", raw / "_workflow.yaml", raw, "-o", out, "--device", options.device])
    shutil.rmtree(raw)
    return out, pq.read_table(out, columns=["label"])["label"].to_numpy().sum()


def loader(options, folder):
    for framework in options.frameworks:
        import_module(framework)
    shapes = {
        "Criteo": (options.rows, ["--preset", "criteo"]),
        "Ragged": (options.rows // 2, ["--slot-sizes", "1M,100K,5000,300", "--multi-hot", "1,50,10,3", "--dense", "2"]),
    }
    print("| Data | Batch | Shuffled | torch, M rows/s | torchrec | Merlin | Ratio |\n" + "|---" * 7 + "|")
    for name, (rows, shape) in shapes.items():
        out, clicks = transformed(folder / "out", rows, shape, options)
        # Merlin takes many minutes over millions of ragged rows.
        few = min(rows, 200_000) if name == "Ragged" else rows
        small, small_clicks = (out, clicks) if few == rows else transformed(folder / "small", few, shape, options)
        for batch_size, shuffle in [(65_536, False), (65_536, True), (512, True)]:
            rates = {}
            for framework in options.frameworks:
                runs = [
                    epoch(out, framework, options, batch_size=batch_size, shuffle=shuffle)
                    for _ in range(options.repeats)
                ]
                if {total for total, _ in runs} != {clicks}:
                    sys.exit(f"the {framework} loader gave other labels than the files hold")
                rates[framework] = rows / min(seconds for _, seconds in runs) / 1e6
            cells = [f"{rates[x]:.1f}" if x in rates else "" for x in ("torch", "torchrec")]
            if options.environments:
                peer = [python_of(options, "merlin"), PEERS / "with_merlin_loader.py", small]
                theirs = few / work_seconds([*peer, batch_size, int(shuffle), small_clicks]) / 1e6
                cells += [f"{theirs:.3g}", f"{rates['torch'] / theirs:.1f}"]
            print(f"| {name} | {batch_size:,} | {'yes' if shuffle else 'no'} | {' | '.join(cells)} |", flush=True)
        shutil.rmtree(out)


def auc(options, folder):
    ratings, movies = options.movielens
    measure([*ETL, "split", ratings, "--fraction", "0.8,0.2", "-o", (parts := folder / "parts")])
    ours, theirs = folder / "etl", folder / "nvtabular"
    measure(
        [*ETL, "run", EXAMPLE / "workflow.yaml", parts / "train", "--table", f"movies={movies}", "-o", ours / "train"]
    )
    measure([*ETL, "transform", ours / "train", parts / "test", "-o", ours / "valid"])
    measure([python_of(options, "merlin"), PEERS / "with_nvtabular_ratings.py", parts, movies, theirs])
    for side in (ours, theirs):
        measure([*ETL, "export", "torchrec", side / "train", "--dimension", 16, "-o", side / "tables"])
    sizes = [json.loads((side / "train/_schema.json").read_text())["slot_size_array"] for side in (ours, theirs)]
    print(f"slot_size_array: {sizes[0]}, and NVTabular's {sizes[1]}")
    print("| Model | AUC on etl's | On NVTabular's | Difference | Spread of seeds |\n" + "|---" * 5 + "|")
    for model in ["dlrm", "dcn", "deepfm", "wide-and-deep"]:

        def trained(side, seed, model=model):
            script = [sys.executable, EXAMPLE / "train.py", model, *(side / x for x in ("tables", "train", "valid"))]
            return float(re.search(r"AUC (\S+)", measure([*script, "--seed", seed]).printed)[1])

        own, other = ([trained(side, seed) for seed in range(3)] for side in (ours, theirs))
        a, b = statistics.mean(own), statistics.mean(other)
        print(f"| {model} | {a:.4f} | {b:.4f} | {a - b:+.4f} | {max(own) - min(own):.4f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["formats", "loader", "auc"])
    parser.add_argument(
        "--environments", help="the folder that tests/consumers/run keeps them in; without it, no peers"
    )
    parser.add_argument("--movielens", nargs=2, metavar=("RATINGS", "MOVIES"))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--frameworks", nargs="+", default=["torch", "torchrec"])
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", default="/dev/shm", help="where data and outputs go while it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        {"formats": formats, "loader": loader, "auc": auc}[options.part](options, Path(temporary))


if __name__ == "__main__":
    main()
