"""The jobs in Polars. Each takes the lazy events and a function that scans a side table."""

import math

import polars as pl
from polars import col

EDGES = [2, 5, 10, 20, 50, 100, 200]


def _ids(e, keys, name):
    ranked = e.group_by(keys).len().sort(["len", *keys], descending=[True] + [False] * len(keys))
    ids = ranked.with_row_index("id", 3).select(*keys, col("id").cast(pl.Int32))
    return e.select(keys).join(ids, on=keys).select(col("id").alias(name))


def _quantiles(e, fractions):
    return e.select("price").collect()["price"].quantile(fractions, "linear")


def _scaled(e, centre, scale):
    return e.select(((col("price") - centre) / scale).cast(pl.Float32))


def _robust(e, table):
    low, median, high = _quantiles(e, [0.25, 0.5, 0.75])
    return _scaled(e, median, high - low)


def _similarity(e, table):
    pairs = e.select("item", "other").unique()
    products = pairs.join(table("words"), on="item").join(
        table("words"), left_on=["other", "word"], right_on=["item", "word"]
    )
    sums = products.group_by("item", "other").agg(item_other_sim=(col("weight") * col("weight_right")).sum())
    return (
        e.select("item", "other")
        .join(sums, on=["item", "other"], how="left")
        .select(col("item_other_sim").fill_null(0))
    )


def _negatives(e, table):
    pairs, items = e.select("user", "item"), e.select("item").unique().collect()["item"]
    drawn = e.select("user", item=pl.lit(items).gather(col("row").hash() % len(items)))
    negatives = drawn.join(pairs, on=["user", "item"], how="anti")
    return pl.concat([pairs.with_columns(real=pl.lit(1, pl.Int8)), negatives.with_columns(real=pl.lit(0, pl.Int8))])


def _target_encoding(e, table):
    rows = e.select("item", "label", fold=col("row") % 5)
    folds = rows.group_by("item", "fold").agg(s=col("label").sum(), n=pl.len())
    others = {name: col(name).sum().over("item") - col(name) for name in "sn"}
    value = (others["s"] + 20 * col("s").sum() / col("n").sum()) / (others["n"] + 20)
    means = folds.select("item", "fold", TE_item_label=value.cast(pl.Float32))
    return rows.join(means, on=["item", "fold"]).select("TE_item_label")


def _window(e, table):
    rows = e.select("user", "time", "label").sort("user", "time")
    aggregates = {"label_count": col("label").count().cast(pl.Int32), "label_mean": col("label").mean()}
    return rows.rolling("time", period="604800i", closed="left", group_by="user").agg(**aggregates).drop("time")


def _sessions(e, table):
    ranked = e.group_by("item").len().sort("len", "item", descending=[True, False]).with_row_index("id", 3)
    rows = e.select("session", "stamp", "item").join(ranked.select("item", "id"), on="item", maintain_order="left")
    lists = rows.group_by("session").agg(
        item_list=col("id").cast(pl.Int32).sort_by("stamp", maintain_order=True).tail(20)
    )
    padded = col("item_list").list.concat(pl.lit([0] * 20, pl.List(pl.Int32))).list.head(20)
    return lists.filter(col("item_list").list.len() > 1).select(padded)


def _all_ids(e, table):
    def ids(column):
        ranked = column.value_counts().sort("count", column.name, descending=[True, False])[column.name]
        return col(column.name).replace_strict(ranked, pl.int_range(3, len(ranked) + 3, dtype=pl.Int32, eager=True))

    rows = e.collect()
    return rows.lazy().select(map(ids, rows))


_ANGLE = col("stamp").dt.epoch("s") % 86400 * (2 * math.pi / 86400)

JOBS = {
    "AddMetadata": lambda e, _: e.select("item", "price"),
    "Bucketize": lambda e, _: e.select(price=sum((col("price") >= x).cast(pl.Int32) for x in EDGES).fill_null(8)),
    "Bucketize, quantiles": lambda e, _: e.select(
        price=sum((col("price") > x).cast(pl.Int32) for x in _quantiles(e, [i / 8 for i in range(1, 8)])).fill_null(8)
    ),
    "Cast": lambda e, _: e.select(col("views", "shop").cast(pl.Float32)),
    "Categorify": lambda e, _: _ids(e, ["user"], "user"),
    "Categorify, combo": lambda e, _: _ids(e, ["shop", "item"], "shop_item"),
    "Clip": lambda e, _: e.select(col("price", "views").clip(1, 100)),
    "ColumnSimilarity": _similarity,
    "Compute, numbers": lambda e, _: e.select(
        r=pl.when(col("views") > 0).then(col("price").log1p() / col("views")).otherwise(col("item") % 1000)
    ),
    "Compute, text": lambda e, _: e.select(r=col("kind").str.to_uppercase() + "-" + col("genres").str.slice(0, 4)),
    "CountEncode": lambda e, _: e.select(CE_user=pl.len().over("user").cast(pl.Int64)),
    "DifferenceLag": lambda e, _: e.select(
        "user", time_difference_lag_1=col("time").diff().over("user", order_by="time").cast(pl.Float64)
    ),
    "DropLowCardinality": lambda e, _: _ids(e, ["shop"], "shop"),
    "Dropna": lambda e, _: e.select("item", "price", "views").drop_nulls(),
    "FillMedian": lambda e, _: e.select(col("price").fill_null(col("price").median())),
    "FillMissing": lambda e, _: e.select(col("price", "views").fill_null(0)),
    "Filter": lambda e, _: e.filter(col("kind") == "cart", col("price") > 10).select("user", "item", "price"),
    "Groupby, lists": lambda e, _: e.group_by("session").agg(
        item_list=col("item").sort_by("stamp", maintain_order=True), item_count=col("item").count().cast(pl.Int32)
    ),
    "Groupby, means": lambda e, _: e.group_by("item").agg(
        price_mean=col("price").mean(), price_max=col("price").max(), price_count=col("price").count().cast(pl.Int32)
    ),
    "HashBucket": lambda e, _: e.select((col("user", "genres").hash() % 100000).cast(pl.Int32)),
    "HashedCross": lambda e, _: e.select(user_X_item=(pl.struct("user", "item").hash() % 100000).cast(pl.Int32)),
    "JoinExternal": lambda e, table: e.select("item").join(table("items"), on="item", how="left"),
    "JoinExternal, asof": lambda e, table: (
        e.select("item", "time")
        .join_asof(table("prices").sort("time"), on="time", by="item", check_sortedness=False)
        .drop("time")
    ),
    "JoinGroupby": lambda e, _: e.select(
        item_count=pl.len().over("item").cast(pl.Int32), item_price_mean=col("price").mean().over("item")
    ),
    "ListSlice": lambda e, _: e.select(
        col("history").list.tail(5).list.concat(pl.lit([0] * 5, pl.List(pl.Int32))).list.head(5)
    ),
    "LogOp": lambda e, _: e.select(col("price", "views").log1p().cast(pl.Float32)),
    "NegativeSample": _negatives,
    "NextItem": lambda e, _: e.select(
        col("history").list.head(col("history").list.len() - 1), next_item=col("history").list.last()
    ),
    "Normalize": lambda e, _: _scaled(e, col("price").mean(), col("price").std()),
    "NormalizeMinMax": lambda e, _: _scaled(e, col("price").min(), col("price").max() - col("price").min()),
    "Recency": lambda e, _: e.select(
        stamp_recency=(col("stamp").max() - col("stamp")).dt.total_microseconds() / 86400e6
    ),
    "ReduceDtypeSize": lambda e, _: e.select(
        col("shop").cast(e.select(col("shop").min().append(col("shop").max())).collect()["shop"].shrink_dtype().dtype),
        col("price").cast(pl.Float32),
    ),
    "Rename": lambda e, _: e.select(col("item", "price").name.suffix("_raw")),
    "RobustScale": _robust,
    "SplitString": lambda e, _: e.select(col("genres").str.split("|")),
    "TargetEncoding": _target_encoding,
    "TimeCycles": lambda e, _: e.select(
        stamp_day_sin=_ANGLE.sin().cast(pl.Float32), stamp_day_cos=_ANGLE.cos().cast(pl.Float32)
    ),
    "TimeParts": lambda e, _: e.select(
        stamp_hour=col("stamp").dt.hour().cast(pl.Int32),
        stamp_dayofweek=(col("stamp").dt.weekday() % 7).cast(pl.Int32),
        stamp_month=col("stamp").dt.month().cast(pl.Int32),
    ),
    "ValueCount": lambda e, _: (
        e.select(a=col("history").list.len().min(), b=col("history").list.len().max()).collect(),
        e.select("history"),
    )[1],
    "Window": _window,
    "Sessions": _sessions,
    "Normalize, every column": lambda e, _: e.select(((pl.all() - pl.all().mean()) / pl.all().std()).cast(pl.Float32)),
    "Categorify, every column": _all_ids,
}


def run(name, folder, output):
    def table(name):
        return pl.scan_parquet(folder / f"{name}.parquet")

    JOBS[name](pl.scan_parquet(folder / "events" / "*.parquet"), table).sink_parquet(
        output / "part.parquet", compression="snappy"
    )
