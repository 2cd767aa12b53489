"""The workflow of examples/ranking in NVTabular, with its sizes in a _schema.json: PARTS MOVIES OUTPUT"""

import json
import sys
from pathlib import Path

import nvtabular as nvt
import pandas as pd
from nvtabular import ops

parts, movies, output = map(Path, sys.argv[1:])
catalogue = pd.read_csv(movies)
catalogue["genres"] = catalogue["genres"].str.split("|")
stored = {"out_path": str(output)}
joined = ["movieId"] >> ops.JoinExternal(catalogue, on="movieId", columns_ext=["movieId", "genres"])
liked = (
    ["rating"] >> ops.LambdaOp(lambda x: (x >= 4).astype("int8")) >> ops.Rename(name="liked") >> ops.AddTags(["target"])
)
workflow = nvt.Workflow(
    liked
    + (["timestamp"] >> ops.Normalize())
    + (["userId"] >> ops.Categorify(**stored))
    + (["movieId"] >> ops.Categorify(freq_threshold=3, **stored))
    + (joined["genres"] >> ops.Categorify(**stored))
)
workflow.fit(nvt.Dataset(pd.read_parquet(parts / "train"), cpu=True))
for part, name in [("train", "train"), ("test", "valid")]:
    frame = workflow.transform(nvt.Dataset(pd.read_parquet(parts / part), cpu=True)).compute()
    (output / name).mkdir(parents=True)
    frame[["liked", "timestamp", "userId", "movieId", "genres"]].to_parquet(
        output / name / "part_0.parquet", index=False
    )
    sizes = {x: workflow.output_schema[x].int_domain.max + 1 for x in ("userId", "movieId", "genres")}
    columns = [
        {
            "name": column.name,
            "dtype": "list<int64>" if column.name == "genres" else str(frame[column.name].dtype),
            "nullable": False,
            "tags": [getattr(tag, "value", tag) for tag in column.tags],
            "cardinality": sizes.get(column.name),
        }
        for column in map(workflow.output_schema.get, ["liked", "timestamp", *sizes])
    ]
    schema = {
        "rows": len(frame),
        "workflow_id": "",
        "columns": columns,
        "slots": list(sizes),
        "slot_size_array": list(sizes.values()),
    }
    (output / name / "_schema.json").write_text(json.dumps(schema))
