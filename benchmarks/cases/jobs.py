"""A job for each op: its nodes for etl, and its query for DuckDB. `e` is the events."""

from collections.abc import Callable
from typing import NamedTuple


class Job(NamedTuple):
    columns: str
    ops: str
    sql: str | Callable  # of the input's columns
    passed: str = ""  # columns written beside the result, which tie each row to its input
    exact: bool = True  # false where contestants have their own hashes or random numbers
    nodes: str = "\n  result: {columns: COLUMNS, ops: [OPS]}"

    @property
    def tables(self):
        return [name for name in ("items", "prices", "words") if name in self.ops]


def ids_of(keys, table="e", first=3):
    order = ", ".join(keys.split(", "))
    return f"(select {keys}, (row_number() over (order by count(*) desc, {order}) + {first - 1})::int id from {table} group by {keys})"


_WEEK = "(partition by user order by time range between 604800 preceding and 1 preceding)"

JOBS = {
    "AddMetadata": Job("[item, price]", "AddMetadata: {tags: item}", "select item, price from e"),
    "Bucketize": Job(
        "[price]",
        "Bucketize: {boundaries: [2, 5, 10, 20, 50, 100, 200]}",
        f"select coalesce({' + '.join(f'(price >= {edge})::int' for edge in (2, 5, 10, 20, 50, 100, 200))}, 8) price from e",
    ),
    "Bucketize, quantiles": Job(
        "[price]",
        "Bucketize: {quantiles: 8}",
        f"select coalesce({' + '.join(f'(price > q{i})::int' for i in range(1, 8))}, 8) price from e, "
        f"(select {', '.join(f'q[{i}] q{i}' for i in range(1, 8))} from "
        f"(select quantile_cont(price, {[i / 8 for i in range(1, 8)]}) q from e))",
    ),
    "Cast": Job("[views, shop]", "Cast: {dtype: float32}", "select views::float as views, shop::float shop from e"),
    "Categorify": Job("[user]", "Categorify", f"select id as user from e join {ids_of('user')} using (user)"),
    "Categorify, combo": Job(
        "[[shop, item]]",
        "Categorify: {encode_type: combo}",
        f"select id shop_item from e join {ids_of('shop, item')} using (shop, item)",
    ),
    "Clip": Job(
        "[price, views]",
        "Clip: {min_value: 1, max_value: 100}",
        "select "
        + ", ".join(f"case when {x} < 1 then 1 when {x} > 100 then 100 else {x} end as {x}" for x in ("price", "views"))
        + " from e",
    ),
    "ColumnSimilarity": Job(
        "[[item, other]]",
        "ColumnSimilarity: {left_features: words, metric: inner}",
        "with v as (select item, list(word) f, list(weight) w from words group by item) "
        "select list_sum(list_transform(a.f, lambda x, i: a.w[i] * coalesce(b.w[list_position(b.f, x)], 0))) item_other_sim "
        "from e join v a on a.item = e.item join v b on b.item = e.other",
    ),
    "Compute, numbers": Job(
        "[price]",
        "Compute: {name: r, expr: 'case when views > 0 then ln(price + 1) / views else item % 1000 end'}",
        "select case when views > 0 then ln(price + 1) / views else item % 1000 end r from e",
    ),
    "Compute, text": Job(
        "[kind]",
        """Compute: {name: r, expr: "upper(kind) || '-' || substring(genres, 1, 4)"}""",
        "select upper(kind) || '-' || substring(genres, 1, 4) r from e",
    ),
    "CountEncode": Job(
        "[user]", "CountEncode", "select n CE_user from e join (select user, count(*) n from e group by 1) using (user)"
    ),
    "DifferenceLag": Job(
        "[time]",
        "DifferenceLag: {partition_cols: user, sort_cols: time}",
        "select user, (time - lag(time) over (partition by user order by time))::double time_difference_lag_1 from e",
        "[user]",
    ),
    "DropLowCardinality": Job(
        "[shop]", "Categorify, DropLowCardinality", f"select id shop from e join {ids_of('shop')} using (shop)"
    ),
    "Dropna": Job(
        "[item, price, views]",
        "Dropna",
        "select item, price, views from e where price is not null and views is not null",
    ),
    "FillMedian": Job("[price]", "FillMedian", "select coalesce(price, (select median(price) from e)) price from e"),
    "FillMissing": Job(
        "[price, views]", "FillMissing", "select coalesce(price, 0) price, coalesce(views, 0) as views from e"
    ),
    "Filter": Job(
        "[user, item, price]",
        """Filter: {where: "kind = 'cart' and price > 10"}""",
        "select user, item, price from e where kind = 'cart' and price > 10",
    ),
    "Groupby, lists": Job(
        "[item]",
        "Groupby: {groupby_cols: session, sort_cols: stamp, aggs: {item: [list, count]}}",
        "select session, list(item order by stamp, row) item_list, count(item)::int item_count from e group by 1",
    ),
    "Groupby, means": Job(
        "[price]",
        "Groupby: {groupby_cols: item, aggs: {price: [mean, max, count]}}",
        "select item, avg(price) price_mean, max(price) price_max, count(price)::int price_count from e group by 1",
    ),
    "HashBucket": Job(
        "[user, genres]",
        "HashBucket: {num_buckets: 100000}",
        "select (hash(user) % 100000)::int as user, (hash(genres) % 100000)::int genres from e",
        exact=False,
    ),
    "HashedCross": Job(
        "[user, item]",
        "HashedCross: {num_buckets: 100000}",
        "select (hash(user, item) % 100000)::int user_X_item from e",
        exact=False,
    ),
    "JoinExternal": Job(
        "[item]",
        "JoinExternal: {df_ext: items, on: item}",
        "select item, brand, weight from e left join items using (item)",
    ),
    "JoinExternal, asof": Job(
        "[item]",
        "JoinExternal: {df_ext: prices, on: item, asof: time}",
        "select item, cost from e asof left join prices using (item, time)",
    ),
    "JoinGroupby": Job(
        "[item]",
        "JoinGroupby: {cont_cols: price, stats: [count, mean]}",
        "select item_count, item_price_mean from e join "
        "(select item, count(*)::int item_count, avg(price) item_price_mean from e group by 1) using (item)",
    ),
    "ListSlice": Job(
        "[history]", "ListSlice: {start: -5, pad: true}", "select list_resize(history[-5:], 5, 0) history from e"
    ),
    "LogOp": Job("[price, views]", "LogOp", "select ln(price + 1)::float price, ln(views + 1)::float as views from e"),
    "NegativeSample": Job(
        "[user, item]",
        "NegativeSample: {user: user, item: item, label: real}",
        # Draws that the user had are dropped and not drawn again, so the peers do less than etl.
        "with v as materialized (select item, row_number() over () - 1 i from (select distinct item from e)), "
        "d as (select user, hash(row) % (select count(*) from v) i from e) "
        "select user, item, 1::tinyint as real from e union all "
        "select user, item, 0::tinyint from (from d join v using (i)) anti join e using (user, item)",
        exact=False,
    ),
    "NextItem": Job("[history]", "NextItem", "select history[:-2] history, history[-1] next_item from e"),
    "Normalize": Job(
        "[price]",
        "Normalize",
        "select ((price - m) / s)::float price from e, (select avg(price) m, stddev(price) s from e)",
    ),
    "NormalizeMinMax": Job(
        "[price]",
        "NormalizeMinMax",
        "select ((price - a) / (b - a))::float price from e, (select min(price) a, max(price) b from e)",
    ),
    "Recency": Job(
        "[stamp]",
        "Recency",
        "select (newest - epoch_us(stamp)) / 86400e6 stamp_recency from e, (select epoch_us(max(stamp)) newest from e)",
    ),
    "ReduceDtypeSize": Job(
        "[shop, price]",
        "ReduceDtypeSize",
        "select shop::smallint shop, price::float price from e where (select max(shop) < 32768 and min(shop) > -32769 from e)",
    ),
    "Rename": Job("[item, price]", "Rename: {postfix: _raw}", "select item item_raw, price price_raw from e"),
    "RobustScale": Job(
        "[price]",
        "RobustScale",
        "select ((price - m) / s)::float price from e, "
        "(select q[2] m, q[3] - q[1] s from (select quantile_cont(price, [0.25, 0.5, 0.75]) q from e))",
    ),
    "SplitString": Job("[genres]", "SplitString: {sep: '|'}", "select string_split(genres, '|') genres from e"),
    "TargetEncoding": Job(
        "[item]",
        "TargetEncoding: {target: label, kfold: 5, fold_seed: null}",
        "with f as (select item, row % 5 fold, sum(label) s, count(*) n from e group by all), "
        "t as (select item, fold, ((sum(s) over k - s + 20 * (select sum(s) / sum(n) from f)) / (sum(n) over k - n + 20))::float te "
        "from f window k as (partition by item)) "
        "select te TE_item_label from e join t on e.item = t.item and row % 5 = fold",
    ),
    "TimeCycles": Job(
        "[stamp]",
        "TimeCycles: {periods: day}",
        "select sin(a)::float stamp_day_sin, cos(a)::float stamp_day_cos from "
        "(select epoch_us(stamp) // 1000000 % 86400 * (2 * pi() / 86400) a from e)",
    ),
    "TimeParts": Job(
        "[stamp]",
        "TimeParts: {parts: [hour, dayofweek, month]}",
        "select hour(t)::int stamp_hour, dayofweek(t)::int stamp_dayofweek, month(t)::int stamp_month from "
        "(select make_timestamp(epoch_us(stamp)) t from e)",
    ),
    "ValueCount": Job(
        "[history]", "ValueCount", "select history from e where (select max(len(history)) >= min(len(history)) from e)"
    ),
    "Window": Job(
        "[label]",
        "Window: {by: user, order: time, over: 7d, unit: s, aggs: [count, mean]}",
        f"select user, (count(label) over {_WEEK})::int label_count, avg(label) over {_WEEK} label_mean from e",
        "[user]",
    ),
    "Sessions": Job(
        "[session, stamp]",
        "Groupby: {groupby_cols: session, sort_cols: stamp, aggs: {item: [list, count]}}, Filter: {where: item_count > 1}",
        f"select list_resize(list(id order by stamp, row)[-20:], 20, 0) item_list from e join {ids_of('item')} using (item) "
        "group by session having count(*) > 1",
        nodes="""
  item: {columns: [item], ops: [Categorify]}
  keys: {columns: COLUMNS}
  sessions: {from: [keys, item], ops: [OPS]}
  result: {from: [sessions], columns: [item_list], ops: [ListSlice: {start: -20, pad: true}]}""",
    ),
}


def _normalized(names):
    moments = ", ".join(f"avg({x}) mean_{x}, stddev({x}) std_{x}" for x in names)
    return f"select {', '.join(f'(({x} - mean_{x}) / std_{x})::float {x}' for x in names)} from e, (select {moments} from e)"


SHAPE_JOBS = {
    "Normalize, every column": Job("['x*']", "Normalize", _normalized),
    "Categorify, every column": Job("['x*']", "Categorify", ""),
}


def workflow(job):
    """For a file beside the side tables."""
    tables = ", ".join(f"{name}: {name}.parquet" for name in job.tables)
    passed = f"\n  passed: {{columns: {job.passed}}}" if job.passed else ""
    nodes = passed + job.nodes.replace("COLUMNS", job.columns).replace("OPS", job.ops)
    return f"tables: {{{tables}}}\nnodes:{nodes}\noutput: [{'passed, ' if passed else ''}result]\n"
