"""Runs the same Python through etl and NVTabular 23.08, and compares: python benchmarks/against_nvtabular.py PYTHON

PYTHON has NVTabular. The data keeps clear of what docs/migrating.md lists as deliberate differences.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse


def data():
    rng = np.random.default_rng(0)
    rows = sum(range(1, 41))

    def untied(values):
        """Each with its own count, since NVTabular breaks ties by an unstable sort."""
        return rng.permutation(np.repeat(values, np.arange(1, 41)))

    item, user = untied(np.arange(40) * 7), untied([f"user {i}" for i in range(40)])
    return pd.DataFrame(
        {
            "item": item,
            "shop": item % 3,
            "user": user,
            "twin": item,
            "one": np.ones(rows, int),
            "time": rng.permutation(rows),
            "session": np.sort(rng.integers(0, 150, rows)),
            "price": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(2, 1, rows)),
            "weight": rng.normal(5, 3, rows),
            "label": rng.integers(0, 2, rows),
            "history": [np.array([key, 0, 0][: 1 + key % 3] + [273] * 6) for key in item],
            "a": rng.integers(0, 20, rows),
            "b": rng.integers(0, 20, rows),
        }
    )


def cases(ops):
    table = pd.DataFrame({"item": np.arange(30) * 7, "size": np.arange(30) / 4, "brand": list("xyz") * 10})
    matrix = sparse.random(20, 12, 0.5, "csr", random_state=0)
    aggs = {
        "item": ["list", "first", "last", "count", "nunique"],
        "weight": ["sum", "mean", "median", "std", "var", "min", "max"],
    }
    stats = ["count", "sum", "mean", "std", "var", "min", "max"]
    return {
        "Categorify": ["item", "user"] >> ops.Categorify(),
        "Categorify, freq_threshold": ["item", "user"] >> ops.Categorify(freq_threshold={"item": 10, "user": 30}),
        "Categorify, max_size": ["item"] >> ops.Categorify(max_size=12),
        "Categorify, joint": [["item", "twin"]] >> ops.Categorify(),
        "Categorify, combo": [["item", "shop"]] >> ops.Categorify(encode_type="combo"),
        "Categorify, lists": ["history"] >> ops.Categorify(),
        "Categorify, vocabs": ["user"] >> ops.Categorify(vocabs={"user": pd.Series(["user 9", "user 30", "user 4"])}),
        "FillMissing": ["price"] >> ops.FillMissing(-1, add_binary_cols=True),
        "FillMedian": ["price"] >> ops.FillMedian(add_binary_cols=True),
        "Clip": ["price", "time"] >> ops.Clip(2, 30),
        "LogOp": ["price", "time"] >> ops.LogOp(),
        "Normalize": ["price", "time"] >> ops.Normalize(),
        "NormalizeMinMax": ["price", "time"] >> ops.NormalizeMinMax(),
        "Bucketize": ["weight", "time"] >> ops.Bucketize({"weight": [0, 4.5, 9], "time": [100, 500]}),
        "ReduceDtypeSize": ["item", "shop", "weight"] >> ops.ReduceDtypeSize(),
        "TargetEncoding": ["user", ["item", "a"]] >> ops.TargetEncoding("label", kfold=1, p_smooth=5),
        "TargetEncoding, folds": ["shop"] >> ops.TargetEncoding("label", kfold=4, fold_seed=None),
        "JoinGroupby": ["user", ["shop", "a"]] >> ops.JoinGroupby(["weight"], stats),
        "Groupby": ["session", "time", "item", "weight"] >> ops.Groupby(["session"], ["time"], aggs),
        "DifferenceLag": ["time", "weight"] >> ops.DifferenceLag(["session"], [1, -2]),
        "ListSlice": (["history"] >> ops.ListSlice(-7))
        + (["history"] >> ops.ListSlice(1, 3) >> ops.Rename(postfix="_2")),
        "JoinExternal": ["item", "time"] >> ops.JoinExternal(table, on="item"),
        "JoinExternal, inner": ["item", "time"]
        >> ops.JoinExternal(table, on="item", how="inner", columns_ext=["item", "size"]),
        "Filter": ["item", "weight"] >> ops.Filter(lambda frame: frame["weight"] > 5),
        "Dropna": ["item", "price"] >> ops.Dropna(),
        "LambdaOp": ["weight"] >> ops.LambdaOp(lambda x, frame: x * frame["a"], dependency=["a"]),
        "Rename": ["item"] >> ops.Rename(name="product") >> ops.Rename(lambda name: name.upper()),
        "tags": (["item"] >> ops.TagAsItemID())
        + (["user"] >> ops.TagAsUserFeatures())
        + (["label"] >> ops.AddTags(["target"])),
        "ValueCount": ["history"] >> ops.ValueCount(),
        "DropLowCardinality": ["item", "one"] >> ops.Categorify() >> ops.DropLowCardinality(),
        **{f"ColumnSimilarity, {x}": [["a", "b"]] >> similarity(ops, matrix, x) for x in ("inner", "cosine", "tfidf")},
        # NVTabular's hash on a CPU mixes in the row's index, so only names, tags and ranges can be compared.
        "HashBucket": ["item", "user"] >> ops.HashBucket(7),
        "HashedCross": ["item", "user"] >> ops.HashedCross(7),
    }


def similarity(ops, matrix, metric):
    if ops.__name__.startswith("etl"):
        return ops.ColumnSimilarity(matrix, metric=metric)
    from nvtabular.ops.column_similarity import ColumnSimilarity

    return ColumnSimilarity(matrix, metric=metric, on_device=False)


def plain(frame):
    return json.loads(frame.to_json(orient="split", double_precision=15, index=False))


def by_nvtabular(path):
    import nvtabular

    results = {}
    for name in cases(nvtabular.ops):
        # Made anew, since a supplied vocabulary is written at once, to a file that other workflows overwrite.
        workflow = nvtabular.Workflow(cases(nvtabular.ops)[name])
        frame = workflow.fit_transform(nvtabular.Dataset(path, cpu=True)).to_ddf().compute(scheduler="synchronous")
        columns = {
            column.name: {
                "tags": [getattr(tag, "value", tag) for tag in column.tags],
                "cardinality": column.properties.get("embedding_sizes", {}).get("cardinality"),
                "value_count": column.properties.get("value_count"),
                "dtype": str(frame[column.name].dtype),
            }
            for column in workflow.output_schema
        }
        results[name] = plain(frame[list(columns)]), columns
    return results


def differences(name, ours, schema, theirs, columns):
    if sorted(ours["columns"]) != sorted(theirs["columns"]) or len(ours["data"]) != len(theirs["data"]):
        yield f"{len(ours['data'])} rows of {ours['columns']}, against {len(theirs['data'])} of {theirs['columns']}"
        return
    for column in schema.columns:
        a, b = ([row[frame["columns"].index(column.name)] for row in frame["data"]] for frame in (ours, theirs))
        other = columns[column.name]
        if name.startswith("Hash"):
            a, b = sorted(set(a)), sorted(set(b))
        if not (
            a == b
            or (
                column.dtype.startswith("float")
                and np.allclose(np.array(a, float), np.array(b, float), 1e-5, 1e-5, True)
            )
        ):
            yield f"the values of {column.name}"
        if other["cardinality"] not in (None, column.cardinality) and column.cardinality:
            yield f"the size of {column.name}: {column.cardinality}, against {other['cardinality']}"
        if lacking := set(other["tags"]) - set(column.tags):
            yield f"{column.name} lacks the tags {lacking}"
        if name == "ValueCount" and other["value_count"] != column.value_count.model_dump():
            yield f"the lengths of {column.name}"
        if name == "ReduceDtypeSize" and other["dtype"] != column.dtype:
            yield f"the type of {column.name}"


def main():
    from etlcli import Workflow, ops

    failed = False
    with tempfile.TemporaryDirectory() as folder:
        data().to_parquet(path := f"{folder}/data.parquet")
        subprocess.run([sys.argv[1], Path(__file__).resolve(), "--inside", path], cwd=folder, check=True)
        expected = json.loads(Path(folder, "results.json").read_text())
        for name, node in cases(ops).items():
            frame = (workflow := Workflow(node)).fit_transform(path).to_pandas()
            found = list(differences(name, plain(frame), workflow.schema, *expected[name]))
            print(f"{name}: {'; '.join(found) or 'agrees'}")
            failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        warnings.simplefilter("ignore")
        Path("results.json").write_text(json.dumps(by_nvtabular(sys.argv[2])))
    else:
        main()
