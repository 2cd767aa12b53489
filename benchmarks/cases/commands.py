"""Each command, input format and output format, on the event log. The peers run on the CPU alone."""

import gzip
import shutil
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
from cases import data
from cases.case import Case, command, connected
from cases.jobs import ids_of

from etlcli import Workflow

FLAT = ["user", "item", "time", "price", "kind"]
_WORKFLOW = """
nodes:
  label: {columns: [label], tags: [target, binary]}
  price: {columns: [price], ops: [FillMissing, LogOp]}
  keys: {columns: [user, item], ops: [Categorify]}
output: [label, price, keys]
"""
_RAW_WORKFLOW = """
nodes:
  price: {columns: [price], ops: [LogOp]}
  rest: {columns: [user, item, time, kind]}
output: [price, rest]
"""
_RAW_QUERY = "select ln(price + 1)::float price, user, item, time, kind from {}"
_KEYS = ("user", "item")


def _fitted(folder):
    """etl's fit and output, and the peers' vocabularies."""
    if not (folder / "ran").exists():
        (folder / "keys.yaml").write_text(_WORKFLOW)
        command("run", folder / "keys.yaml", folder / "events", "-o", folder / "ran")
        _sql(_FIT, folder, folder)
        (folder / "later").mkdir()
        rows = pq.read_metadata(next((folder / "events").iterdir())).num_rows
        pq.write_table(data.events(10**9, rows), folder / "later/day.parquet")


def _sql(statements, folder, output):
    with connected(folder) as db:
        for statement in statements:
            db.execute(statement.format(folder=folder, output=output)).fetchall()


def _copy(query, name="part"):
    return f"copy ({query}) to '{{output}}/{name}.parquet'"


_FIT = [_copy(ids_of(key)[1:-1].replace(" id from", " id, count(*) n from"), key) for key in _KEYS]
_TRANSFORM = (
    "select label, ln(coalesce(price, 0) + 1)::float price, coalesce(u.id, 2) as user, coalesce(i.id, 2) item from e "
    "left join '{folder}/user.parquet' u on e.user = u.user left join '{folder}/item.parquet' i on e.item = i.item"
)
_DECODE = (
    "select label, price, u.user, i.item from '{folder}/ran/part*.parquet' r "
    "left join '{folder}/user.parquet' u on r.user = u.id left join '{folder}/item.parquet' i on r.item = i.id"
)
_SPLIT = [
    "copy (select *, case when hash(user) % 10 < 8 then 'train' when hash(user) % 10 = 8 then 'valid' else 'test' end part "
    "from e) to '{output}/split' (format parquet, partition_by part)"
]


def _events(folder):
    return pl.scan_parquet(folder / "events/*.parquet")


def _fit_with_polars(folder, output):
    for key in _KEYS:
        ranked = _events(folder).group_by(key).len().sort("len", key, descending=[True, False])
        ranked.with_row_index("id", 3).sink_parquet(output / f"{key}.parquet", compression="snappy")


def _transform_with_polars(folder, output, shuffled=False):
    rows = _events(folder).select("label", pl.col("price").fill_null(0).log1p().cast(pl.Float32), *_KEYS)
    for key in _KEYS:
        ids = pl.scan_parquet(folder / f"{key}.parquet").select(key, "id")
        rows = rows.join(ids, on=key, how="left").with_columns(pl.col("id").fill_null(2).alias(key)).drop("id")
    rows = rows.collect().sample(fraction=1, shuffle=True).lazy() if shuffled else rows
    rows.sink_parquet(output / "part.parquet", compression="snappy")


def _split_with_polars(folder, output):
    tenth, rows = pl.col("user").hash() % 10, _events(folder)
    parts = {"train": tenth < 8, "valid": tenth == 8, "test": tenth == 9}
    pl.collect_all(
        rows.filter(chosen).sink_parquet(output / f"{name}.parquet", compression="snappy", lazy=True)
        for name, chosen in parts.items()
    )


def commands(device):
    def case(name, words, call=None, sql=(), polars=None, compared=None, floor=None):
        peers = {"DuckDB": partial(_sql, sql)} if sql else {}
        peers |= {"Polars": polars} if polars else {}
        group = "Output formats" if name.startswith("--format") else "Commands"

        def arguments(folder, output):
            return words.format(f=folder, o=output, d=f"--device {device}").split()

        return Case(
            group, name, data.write, arguments, call, peers if device == "cpu" else {}, _fitted, compared, floor
        )

    def fit(folder, output):
        Workflow.from_yaml(folder / "keys.yaml").fit(folder / "events", device=device).save(output)

    def transform(folder, output, **layout):
        Workflow.load(folder / "ran").transform(folder / "events", device=device).write(output, **layout)

    def decode(folder, output):
        Workflow.load(folder / "ran").decode(folder / "ran", device=device).write(output)

    def update(folder, output):
        Workflow.load(folder / "ran").update(folder / "later", device=device).save(output)

    applying, shuffled = "transform {f}/ran {f}/events -o {o} {d}", [_copy(f"{_TRANSFORM} order by random()")]
    splitting = "split {f}/events -o {o} --fraction 0.8,0.1,0.1 --keep-together user {d}"
    shuffle, polars_shuffle = partial(transform, shuffle=True), partial(_transform_with_polars, shuffled=True)
    summary = [f"summarize select {', '.join(FLAT)} from e"]
    return [
        case("fit", "fit {f}/keys.yaml {f}/events -o {o} {d}", fit, _FIT, _fit_with_polars),
        case("transform", applying, transform, [_copy(_TRANSFORM)], _transform_with_polars, "values", "events"),
        case("transform --shuffle", f"{applying} --shuffle", shuffle, shuffled, polars_shuffle, "values", "events"),
        case("decode", "decode {f}/ran {f}/ran -o {o} {d}", decode, [_copy(_DECODE)], None, "values", "ran"),
        case("split", splitting, None, _SPLIT, _split_with_polars),
        case("inspect", f"inspect {{f}}/events --columns {','.join(FLAT)} {{d}}", None, summary),
        case("init", "init {f}/events --target label -o {o}/workflow.yaml"),
        case("check", "check {f}/ran {f}/events {d}"),
        case("update, with a million rows", "update {f}/ran {f}/later -o {o} {d}", update),
        case("plan", "plan {f}/keys.yaml {f}/events"),
        case("schema", "schema {f}/ran"),
        case("export onnx", "export onnx {f}/ran -o {o}"),
        case("export torchrec", "export torchrec {f}/ran -o {o}"),
        *(
            case(f"--format {name}", f"{applying} --format {name}", partial(transform, format=name), floor="events")
            for name in ["merlin", "hugectr", "hugectr-raw", "npy", "tfrecord"]
        ),
    ]


def _write_raw(name, folder):
    for old in folder.glob("raw.*"):
        old.unlink()
    (folder / "job.yaml").write_text(_RAW_WORKFLOW)
    path, rows = folder / f"raw.{name}", _events(folder).select(FLAT)
    if name == "csv":
        rows.sink_csv(path)
    elif name == "csv.gz":
        rows.sink_csv(plain := folder / "raw.plain")
        with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
    elif name == "jsonl":
        rows.sink_ndjson(path)
    elif name == "avro":  # Polars writes a block for each chunk, and other writers' blocks are small.
        pl.concat(rows.collect().iter_slices(4096), rechunk=False).write_avro(path, name="event")
    elif name == "orc":
        pyarrow.orc.write_table(pq.read_table(folder / "events", columns=FLAT), path)
    else:
        table = pq.read_table(folder / "events", columns=FLAT)
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 1 << 16)


_POLARS_READERS = {
    "csv": pl.scan_csv,
    "csv.gz": pl.scan_csv,
    "jsonl": pl.scan_ndjson,
    "arrow": pl.scan_ipc,
    "orc": lambda path: pl.from_arrow(pyarrow.orc.read_table(path)).lazy(),
    "avro": lambda path: pl.read_avro(path).lazy(),
}


def inputs(device):
    def case(name):
        def with_polars(folder, output):
            rows = _POLARS_READERS[name](folder / f"raw.{name}")
            rows = rows.select(pl.col("price").log1p().cast(pl.Float32), "user", "item", "time", "kind")
            rows.sink_parquet(output / "part.parquet", compression="snappy")

        def call(folder, output):
            Workflow.from_yaml(folder / "job.yaml").run(folder / f"raw.{name}", output, device=device)

        def arguments(folder, output):
            return ["run", folder / "job.yaml", folder / f"raw.{name}", "-o", output, "--device", device]

        peers = {"Polars": with_polars}
        if name.startswith(("csv", "json")):
            peers["DuckDB"] = partial(_sql, [_copy(_RAW_QUERY.format(f"'{{folder}}/raw.{name}'"))])
        peers = peers if device == "cpu" else {}
        return Case("Input formats", name, data.write, arguments, call, peers, partial(_write_raw, name))

    return list(map(case, _POLARS_READERS))
