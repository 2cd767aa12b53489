"""The jobs in cuDF, on a frame that holds all the rows. Each has the columns that it reads, and a function."""

import math

import cudf
import cupy as cp
import numpy as np
import pylibcudf as plc

EDGES = [2.0, 5, 10, 20, 50, 100, 200]


def frame(**columns):
    return cudf.DataFrame(columns)


def _buckets(price, edges, side):
    found = cp.searchsorted(cp.asarray(edges), price.fillna(0).values, side).astype("int32")
    return frame(price=cp.where(price.isna().values, cp.int32(8), found))


def _ids(e, name):
    keys = list(e.columns)
    ranked = (
        e.groupby(keys).size().reset_index(name="n").sort_values(["n", *keys], ascending=[False] + [True] * len(keys))
    )
    ranked["id"] = cp.arange(3, len(ranked) + 3, dtype="int32")
    return frame(**{name: e.merge(ranked.drop(columns="n"), on=keys)["id"]})


def _scaled(e, centre, scale):
    return ((e - centre) / scale).astype("float32")


def _robust(e, table):
    low, median, high = e.price.quantile([0.25, 0.5, 0.75]).values.tolist()
    return _scaled(e, median, high - low)


def _similarity(e, table):
    words = table("words")
    products = (
        e.drop_duplicates().merge(words, on="item").merge(words.rename(columns={"item": "other"}), on=["other", "word"])
    )
    sums = (
        products.assign(item_other_sim=products.weight_x * products.weight_y)
        .groupby(["item", "other"])
        .item_other_sim.sum()
    )
    return e.merge(sums.reset_index(), on=["item", "other"], how="left")[["item_other_sim"]].fillna(0)


def _lag(e, table):
    e = e.sort_values(["user", "time"])
    return frame(user=e.user, time_difference_lag_1=e.time.diff().astype("float64").where(e.user == e.user.shift(1)))


def _sessions(e, table):
    groups = e.sort_values("stamp").groupby("session").item.agg([list, "count"]).reset_index()
    return frame(session=groups.session, item_list=groups["list"], item_count=groups["count"].astype("int32"))


def _means(e, table):
    groups = e.groupby("item").price.agg(["mean", "max", "count"])
    return groups.astype({"count": "int32"}).add_prefix("price_").reset_index()


def _keyed(e, other):
    """One integer that orders as the key and then the time, for a binary search."""
    return (e.values << 32) | other.values


def _asof(e, table):
    prices = table("prices").sort_values(["item", "time"])
    at = cp.searchsorted(_keyed(prices.item, prices.time), _keyed(e.item, e.time), "right") - 1
    return frame(
        item=e.item,
        cost=cudf.Series(prices.cost.values[at]).where((at >= 0) & (prices.item.values[at] == e.item.values)),
    )


def _window(e, table):
    e = e.sort_values(["user", "time"]).reset_index(drop=True)
    keys, sums = (
        _keyed(e.user, e.time),
        cp.concatenate([cp.zeros(1, "int64"), cp.cumsum(e.label.values, dtype="int64")]),
    )
    low, high = cp.searchsorted(keys, keys - 604800), cp.searchsorted(keys, keys)
    return frame(
        user=e.user,
        label_count=(high - low).astype("int32"),
        label_mean=cudf.Series((sums[high] - sums[low]) / (high - low), nan_as_null=True),
    )


def _by_key(e, table):
    groups = e.groupby("item").price.agg(["size", "mean"]).astype({"size": "int32"})
    groups.columns = ["item_count", "item_price_mean"]
    return e[["item"]].merge(groups.reset_index(), on="item").drop(columns="item")


def _lists(offsets, values):
    children = [plc.Column.from_array(offsets.astype("int32")), plc.Column.from_array(values)]
    return cudf.Series.from_pylibcudf(
        plc.Column(plc.DataType(plc.TypeId.LIST), len(offsets) - 1, None, None, 0, 0, children)
    )


def _padded(e, table, size=5):
    lengths, values = e.history.list.len().values, e.history.list.leaves.values
    ends, places = cp.cumsum(lengths, dtype="int32"), cp.arange(size, dtype="int32")
    at = (ends - cp.minimum(lengths, size))[:, None] + places
    return frame(
        history=_lists(cp.arange(0, size * len(e) + 1, size), cp.where(at < ends[:, None], values[at], 0).ravel())
    )


def _encoded_sessions(e, table):
    ranked = e.groupby("item").size().reset_index(name="n").sort_values(["n", "item"], ascending=[False, True])
    ids = frame(item=ranked.item, id=cp.arange(3, len(ranked) + 3, dtype="int32"))
    rows = e.assign(row=cp.arange(len(e))).merge(ids, on="item").sort_values(["stamp", "row"])
    lists = rows.groupby("session").id.agg(list).reset_index(drop=True)
    return frame(item_list=_padded(frame(history=lists[lists.list.len() > 1]), table, 20).history)


def _all_ids(e, table):
    def ids(column):
        _, codes, counts = cp.unique(column.values, return_inverse=True, return_counts=True)
        return (cp.argsort(cp.argsort(-counts)) + 3).astype("int32")[codes]

    return frame(**{name: ids(e[name]) for name in e})


def _next_item(e, table):
    values, ends = e.history.list.leaves.values, cp.cumsum(e.history.list.len().values)
    kept = cp.ones(len(values), bool)
    kept[ends - 1] = False
    offsets = cp.concatenate([cp.zeros(1, ends.dtype), ends]) - cp.arange(len(e) + 1)
    return frame(history=_lists(offsets, values[kept]), next_item=values[ends - 1])


def _negatives(e, table):
    items = e.item.unique().values
    drawn = frame(user=e.user, item=items[cp.random.randint(0, len(items), len(e))])
    negatives = drawn.merge(e, on=["user", "item"], how="leftanti")
    return cudf.concat(
        [e.assign(real=cp.ones(len(e), "int8")), negatives.assign(real=cp.zeros(len(negatives), "int8"))]
    )


def _target_encoding(e, table):
    e = e.assign(fold=(cp.arange(len(e)) % 5).astype("int8"))
    folds = e.groupby(["item", "fold"]).label.agg(["sum", "count"]).reset_index()
    whole = folds.groupby("item")[["sum", "count"]].transform("sum")
    value = (whole["sum"] - folds["sum"] + 20 * e.label.mean()) / (whole["count"] - folds["count"] + 20)
    means = frame(item=folds.item, fold=folds.fold, TE_item_label=value.astype("float32"))
    return e[["item", "fold"]].merge(means, on=["item", "fold"])[["TE_item_label"]]


def _cycles(e, table):
    angle = e.stamp.astype("int64").values // 10**6 % 86400 * (2 * math.pi / 86400)
    return frame(stamp_day_sin=cp.sin(angle).astype("float32"), stamp_day_cos=cp.cos(angle).astype("float32"))


def _parts(e, table):
    time = e.stamp.dt.tz_localize(None).dt if getattr(e.stamp.dtype, "tz", None) else e.stamp.dt
    return frame(stamp_hour=time.hour, stamp_dayofweek=(time.dayofweek + 1) % 7, stamp_month=time.month).astype("int32")


def _recency(e, table):
    micros = e.stamp.astype("int64")
    return frame(stamp_recency=(micros.max() - micros) / 86400e6)


def _hashed(values):
    return (values.hash_values() % 100000).astype("int32")


JOBS = {
    "AddMetadata": ("item price", lambda e, _: e),
    "Bucketize": ("price", lambda e, _: _buckets(e.price, EDGES, "right")),
    "Bucketize, quantiles": (
        "price",
        lambda e, _: _buckets(e.price, e.price.quantile([i / 8 for i in range(1, 8)]).values, "left"),
    ),
    "Cast": ("views shop", lambda e, _: e.astype("float32")),
    "Categorify": ("user", lambda e, _: _ids(e, "user")),
    "Categorify, combo": ("shop item", lambda e, _: _ids(e, "shop_item")),
    "Clip": ("price views", lambda e, _: e.clip(1, 100)),
    "ColumnSimilarity": ("item other", _similarity),
    "Compute, numbers": (
        "price views item",
        lambda e, _: frame(
            r=(np.log1p(e.price) / e.views).where((e.views > 0).fillna(False), (e.item % 1000).astype("float64"))
        ),
    ),
    "Compute, text": (
        "kind genres",
        lambda e, _: frame(r=e.kind.str.upper().str.cat(e.genres.str.slice(0, 4), sep="-")),
    ),
    "CountEncode": (
        "user",
        lambda e, _: e.merge(e.groupby("user").size().reset_index(name="CE_user"), on="user")[["CE_user"]],
    ),
    "DifferenceLag": ("user time", _lag),
    "DropLowCardinality": ("shop", lambda e, _: _ids(e, "shop")),
    "Dropna": ("item price views", lambda e, _: e.dropna()),
    "FillMedian": ("price", lambda e, _: e.fillna(e.price.median())),
    "FillMissing": ("price views", lambda e, _: e.fillna(0)),
    "Filter": ("user item price kind", lambda e, _: e[["user", "item", "price"]][(e.kind == "cart") & (e.price > 10)]),
    "Groupby, lists": ("session stamp item", _sessions),
    "Groupby, means": ("item price", _means),
    "HashBucket": ("user genres", lambda e, _: frame(user=_hashed(e.user), genres=_hashed(e.genres))),
    "HashedCross": ("user item", lambda e, _: frame(user_X_item=_hashed(e))),
    "JoinExternal": ("item", lambda e, table: e.merge(table("items"), on="item", how="left")),
    "JoinExternal, asof": ("item time", _asof),
    "JoinGroupby": ("item price", _by_key),
    "ListSlice": ("history", _padded),
    "LogOp": ("price views", lambda e, _: frame(price=np.log1p(e.price), views=np.log1p(e.views)).astype("float32")),
    "NegativeSample": ("user item", _negatives),
    "NextItem": ("history", _next_item),
    "Normalize": ("price", lambda e, _: _scaled(e, e.price.mean(), e.price.std())),
    "NormalizeMinMax": ("price", lambda e, _: _scaled(e, (low := e.price.min()), e.price.max() - low)),
    "Recency": ("stamp", _recency),
    "ReduceDtypeSize": (
        "shop price",
        lambda e, _: frame(shop=cudf.to_numeric(e.shop, downcast="integer"), price=e.price.astype("float32")),
    ),
    "Rename": ("item price", lambda e, _: e.add_suffix("_raw")),
    "RobustScale": ("price", _robust),
    "SplitString": ("genres", lambda e, _: frame(genres=e.genres.str.split("|"))),
    "TargetEncoding": ("item label", _target_encoding),
    "TimeCycles": ("stamp", _cycles),
    "TimeParts": ("stamp", _parts),
    "ValueCount": ("history", lambda e, _: ((lengths := e.history.list.len()).min(), lengths.max(), e)[2]),
    "Window": ("user time label", _window),
    "Sessions": ("session stamp item", _encoded_sessions),
    "Normalize, every column": (
        "",
        lambda e, _: frame(**{x: ((e[x] - e[x].mean()) / e[x].std()).astype("float32") for x in e}),
    ),
    "Categorify, every column": ("", _all_ids),
}


def run(name, folder, output):
    columns, job = JOBS[name]
    events = cudf.read_parquet(sorted(map(str, (folder / "events").iterdir())), columns=columns.split() or None)
    job(events, lambda table: cudf.read_parquet(folder / f"{table}.parquet")).to_parquet(
        output / "part.parquet", index=False
    )
