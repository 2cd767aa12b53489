"""Random workflows with their data, and what plain Python makes of them. A case follows from its seed alone.

A step picks an op, and returns it with a function from the train rows to one that does the op. Rows are dicts, and
`_at` is a row's place in its input.
"""

import math
import random
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import oracle
import pyarrow as pa
import xxhash
from oracle import is_missing, present

# Floats are quarters, so that sums of them are exact. A measure has been rounded, so it never decides a row's fate.
INT, FLOAT, MEASURE, TEXT, KEY, LIST, LABEL, TIME = ["int", "float", "measure", "text", "key", "list", "label", "time"]
WORDS = "words"
KEYS, NUMBERS = (INT, TEXT, KEY), (INT, FLOAT)
EVERY_ROLE = ["train", "eval", "serve"]


class Unlearnable(Exception):
    """A statistic has no values to learn from, which etl must refuse."""


class Step(NamedTuple):
    columns: list | None  # None for all, and the op then gives the rows
    op: dict
    kinds: dict  # of the columns that it gives
    fit: Callable


class Case(NamedTuple):
    workflow: dict
    train: pa.Table
    later: pa.Table
    side: pa.Table
    steps: list

    def expected(self):
        """The train rows, and the later ones."""
        both = [[row | {"_at": i} for i, row in enumerate(x.to_pylist())] for x in (self.train, self.later)]
        for number, step in enumerate(self.steps):
            is_dropped = any("Groupby" in later.op for later in self.steps[number + 1 :])
            if is_dropped and set(step.kinds.values()) == {MEASURE}:
                continue  # No Groupby takes a measure, so etl never learns it, whether or not it could.
            apply = step.fit(both[0])
            results = [apply(rows, is_train) for rows, is_train in zip(both, (True, False), strict=True)]
            if step.columns is not None:
                names = [f"{name}_{number}" for name in step.kinds]
                results = [
                    [row | dict(zip(names, new, strict=True)) for row, new in zip(rows, added, strict=True)]
                    for rows, added in zip(both, results, strict=True)
                ]
            both = results
        return [[{name: x for name, x in row.items() if name != "_at"} for row in rows] for rows in both]


def _values(rng, draw, rows):
    pool, missing = [draw() for _ in range(rng.choice([1, 3, 8, 40, 400]))], rng.choice([0, 0, 0.1, 0.6])
    return [None if rng.random() < missing else pool[int(len(pool) * rng.random() ** 2)] for _ in range(rows)]


def _data(rng):
    train, later = rng.choice([1, 2, 7, 30, 30, 80, 80, 300]), rng.choice([1, 5, 25])
    prefix, longest = rng.choice(["", "", "https://example.com/a/", "x" * 150]), rng.choice([2, 8, 20])
    key_type = rng.choice([pa.int8(), pa.int32(), pa.int64(), pa.uint64()])
    lowest, shift = 0 if key_type == pa.uint64() else -(2 ** (key_type.bit_width - 1)), rng.choice([0, 56])

    def key():
        return lowest + (rng.getrandbits(key_type.bit_width) if shift else rng.getrandbits(7) << key_type.bit_width - 7)

    columns = {
        "i": (INT, rng.choice([pa.int16(), pa.int32(), pa.int64()]), lambda: rng.randint(-3, rng.choice([9, 9000]))),
        "f": (FLOAT, rng.choice([pa.float32(), pa.float64()]), lambda: rng.choice([rng.randint(-40, 400) / 4] * 9 + [math.nan])),
        "s": (TEXT, pa.string(), lambda: prefix + "".join(rng.choices("ab|\0é", k=rng.randint(0, longest)))),
        "k": (KEY, key_type, key),
        "l": (LIST, pa.list_(pa.int32()), lambda: [rng.choice([None, *range(9)]) for _ in range(rng.randint(0, 5))]),
        "y": (LABEL, pa.int8(), lambda: rng.randint(0, 1)),
        "t": (TIME, pa.int64(), lambda: 1_700_000_000 + rng.randint(0, rng.choice([20, 10**8]))),
    }  # fmt: skip
    table = pa.table(
        {name: pa.array(_values(rng, draw, train + later), dtype) for name, (_, dtype, draw) in columns.items()}
    )
    known = [x for x in dict.fromkeys(table["s"].to_pylist()) if x is not None and rng.random() < 0.7] + ["?"]
    side = pa.table({"s": known, "weight": pa.array([rng.choice([None, 1, 20, 300]) for _ in known], pa.int64())})
    return {name: kind for name, (kind, *_) in columns.items()}, table[:train], table[train:], side


def _of(rows, name):
    return [row[name] for row in rows]


def _by_value(name, op, kind, learn):
    """`learn` takes the column's train values, and gives a function of one value."""

    def fit(train):
        function = learn(_of(train, name))
        return lambda rows, _: [[function(None if is_missing(x) else x)] for x in _of(rows, name)]

    return Step([name], op, {name: kind}, fit)


def _where_present(name, op, kind, function):
    return _by_value(name, op, kind, lambda _: lambda x: None if x is None else function(x))


def _some(values):
    if not (values := sorted(present(values))):
        raise Unlearnable
    return values


def _quantile(ordered, fraction):
    low, rest = divmod((len(ordered) - 1) * fraction, 1)
    return ordered[int(low)] + (ordered[int(low) + 1] - ordered[int(low)]) * rest if rest else ordered[int(low)]


def categorify(rng, pick, kinds):
    name = pick(*KEYS, LIST, WORDS)
    is_list = kinds[name] in (LIST, WORDS)
    limits = rng.choice([{}, {}, {"freq_threshold": 2}, {"max_size": 6}, {"num_buckets": 3, "freq_threshold": 3}])

    def learn(values):
        flat = [x for each in values for x in each or ()] if is_list else values
        ids, buckets = oracle.vocabulary(flat, **limits), limits.get("num_buckets", 1)
        if is_list:
            return lambda x: oracle.categorify(x or [], ids, buckets)
        return lambda x: oracle.categorify([x], ids, buckets)[0]

    # These change the schema, and must leave the ids alone.
    after = rng.choice([[], [], ["ReduceDtypeSize"], [{"DropLowCardinality": {"min_cardinality": 1}}], ["ValueCount"]])
    return _by_value(name, [{"Categorify": limits}, *after], LIST if is_list else KEY, learn)


def combination(rng, pick, kinds):
    names = [pick(TEXT), pick(INT, KEY)]

    def key(row):  # Missing members sort first.
        return tuple(() if row[name] is None else (oracle.raw(row[name]),) for name in names)

    def fit(train):
        counts = Counter(x for x in map(key, train) if any(x))
        ids = {x: 3 + i for i, x in enumerate(sorted(counts, key=lambda x: (-counts[x], x)))}
        return lambda rows, _: [[ids.get(x, 2) if any(x) else 1] for x in map(key, rows)]

    return Step([names], {"Categorify": {"encode_type": "combo"}}, {"_".join(names): KEY}, fit)


def count_encode(rng, pick, kinds):
    step = _by_value(name := pick(*KEYS), {"CountEncode": {}}, INT, lambda values: Counter(values).__getitem__)
    return step._replace(kinds={f"CE_{name}": INT})


def hash_bucket(rng, pick, kinds):
    op = {"HashBucket": {"num_buckets": (buckets := rng.choice([1, 7, 10**6]))}}
    return _by_value(pick(*KEYS), op, KEY, lambda _: lambda x: 0 if x is None else oracle.xxh64(x) % buckets)


def hashed_cross(rng, pick, kinds):
    names = [pick(TEXT), pick(INT, KEY)]

    def crossed(row):
        hashes = (0 if row[name] is None else oracle.xxh64(row[name]) for name in names)
        return [xxhash.xxh64_intdigest(b"".join(x.to_bytes(8, "little") for x in hashes)) % 97]

    op = {"HashedCross": {"num_buckets": 97}}
    return Step(names, op, {"_X_".join(names): KEY}, lambda _: lambda rows, _: list(map(crossed, rows)))


def fill_missing(rng, pick, kinds):
    name = pick(*NUMBERS, MEASURE, TEXT)
    filler = "none" if kinds[name] == TEXT else rng.randint(-2, 5)
    as_kind = float if kinds[name] in (FLOAT, MEASURE) else type(filler)
    op = {"FillMissing": {"fill_val": filler}}
    return _by_value(name, op, kinds[name], lambda _: lambda x: as_kind(filler) if x is None else x)


def fill_median(rng, pick, kinds):
    def learn(values):
        median = float(statistics.median(_some(values)))
        return lambda x: median if x is None else float(x)

    return _by_value(pick(*NUMBERS), {"FillMedian": {}}, MEASURE, learn)


def clip(rng, pick, kinds):
    name, low, high = pick(*NUMBERS, MEASURE), rng.randint(-2, 2), rng.randint(2, 50)
    op = {"Clip": {"min_value": low, "max_value": high}}
    return _where_present(name, op, kinds[name], lambda x: type(x)(min(max(x, low), high)))


def logarithm(rng, pick, kinds):
    ops = [{"Clip": {"min_value": 0}}, "LogOp"]
    return _where_present(pick(*NUMBERS), ops, MEASURE, lambda x: math.log1p(max(x, 0)))


def scale(rng, pick, kinds):
    op = rng.choice(["Normalize", "NormalizeMinMax", "RobustScale"])

    def learn(values):
        values = _some(values)
        if op == "RobustScale":
            centre, spread = _quantile(values, 0.5), _quantile(values, 0.75) - _quantile(values, 0.25)
        elif op == "Normalize" and values[0] < values[-1]:
            centre, spread = statistics.fmean(values), statistics.stdev(values)
        else:
            centre, spread = values[0], values[-1] - values[0]
        return lambda x: None if x is None else (x - centre) / (spread or 1)

    return _by_value(pick(*NUMBERS), {op: {}}, MEASURE, learn)


def bucketize(rng, pick, kinds):
    edges = sorted(rng.sample(range(-3, 60), rng.choice([1, 4, 30])))
    op = {"Bucketize": {"boundaries": edges}}
    return _by_value(
        pick(*NUMBERS), op, KEY, lambda _: lambda x: len(edges) + 1 if x is None else bisect_right(edges, x)
    )


def compute(rng, pick, kinds):
    name = pick(*NUMBERS, TEXT)
    choices = {
        TEXT: [("len({col})", INT, len), ("left({col}, 2) || '!'", TEXT, lambda x: x[:2] + "!")],
        INT: [
            ("{col}::bigint * 3 - 7", INT, lambda x: x * 3 - 7),
            ("{col} % 5", INT, lambda x: int(math.fmod(x, 5))),
            ("case when {col} <> 0 then 10 / {col} when {col} = 0 then -1.0 end", MEASURE, lambda x: 10 / x if x else -1.0),
        ],
        FLOAT: [("abs({col} - 2) * 2", FLOAT, lambda x: abs(x - 2) * 2.0), ("sqrt(abs({col}))", MEASURE, lambda x: abs(x) ** 0.5)],
    }  # fmt: skip
    text, kind, function = rng.choice(choices[kinds[name]])
    return _where_present(name, {"Compute": {"expr": text}}, kind, function)


def list_slice(rng, pick, kinds):
    count, pad = rng.choice([-3, -1, 2]), rng.random() < 0.5

    def sliced(x):
        kept = x if x is None else x[:count] if count > 0 else x[count:]
        return ((kept or []) + [0] * abs(count))[: abs(count)] if pad else kept

    return _by_value(pick(LIST), {"ListSlice": {"start": count, "pad": pad}}, LIST, lambda _: sliced)


def time_part(rng, pick, kinds):
    name, (part, missing) = pick(TIME), rng.choice([("hour", 24), ("month", 13), ("minute", 60)])
    op = {"TimeParts": {"parts": [part], "unit": "s"}}
    step = _by_value(
        name, op, KEY, lambda _: lambda x: missing if x is None else getattr(datetime.fromtimestamp(x, UTC), part)
    )
    return step._replace(kinds={f"{name}_{part}": KEY})


def time_cycle(rng, pick, kinds):
    name, (period, seconds) = pick(TIME), rng.choice([("hour", 3600), ("day", 86400), ("week", 604800)])

    def point(time):
        since_monday = None if time is None else time + 3 * 86400  # 1970 began on a Thursday.
        return [None if time is None else f(since_monday % seconds / seconds * math.tau) for f in (math.sin, math.cos)]

    op, given = {"TimeCycles": {"periods": period, "unit": "s"}}, [f"{name}_{period}_{x}" for x in ("sin", "cos")]
    return Step([name], op, dict.fromkeys(given, MEASURE), lambda _: lambda rows, _: list(map(point, _of(rows, name))))


def recency(rng, pick, kinds):
    def learn(values):
        newest = _some(values)[-1]
        return lambda x: None if x is None else (newest - x) / 3600

    step = _by_value(name := pick(TIME), {"Recency": {"per": "hour", "unit": "s"}}, MEASURE, learn)
    return step._replace(kinds={f"{name}_recency": MEASURE})


def cast(rng, pick, kinds):
    dtype, kind, function = rng.choice([("float64", FLOAT, float), ("int64", INT, int), ("string", TEXT, str)])
    return _where_present(pick(INT), [{"Cast": {"dtype": dtype}}, {"AddMetadata": {"tags": "item"}}], kind, function)


def split_string(rng, pick, kinds):
    op = {"SplitString": {"sep": (separator := rng.choice(["|", "é", "ab"]))}}
    return _where_present(pick(TEXT), op, WORDS, lambda x: x.split(separator) if x else [])


def similarity(side, rng, pick, kinds):
    names, features = [pick(TEXT), pick(TEXT)], dict(zip(*side.to_pydict().values(), strict=True))
    if names[0] == names[1]:
        raise IndexError

    def alike(row):  # Each id has one feature at most.
        a, b = (row[name] for name in names)
        return [None if None in (a, b) else float(features.get(a) is not None and features[a] == features.get(b))]

    op = {"ColumnSimilarity": {"left_features": "side", "metric": rng.choice(["inner", "cosine"])}}
    return Step([names], op, {f"{'_'.join(names)}_sim": MEASURE}, lambda _: lambda rows, _: list(map(alike, rows)))


def target_encoding(rng, pick, kinds):
    name, label, folds, weight = pick(*KEYS), pick(LABEL), rng.choice([2, 3, 5]), rng.choice([1, 20])

    def fit(train):
        prior, groups = statistics.fmean(_some(_of(train, label))), oracle.groups(train, [name], keep_missing=True)

        def encoded(row, is_train):
            others = [x for x in groups.get((row[name],), ()) if not is_train or (x["_at"] - row["_at"]) % folds]
            labels = present(_of(others, label))
            return [(sum(labels) + weight * prior) / (len(labels) + weight)]

        return lambda rows, is_train: [encoded(row, is_train) for row in rows]

    op = {"TargetEncoding": {"target": label, "kfold": folds, "fold_seed": None, "p_smooth": weight}}
    return Step([name], op, {f"TE_{name}_{label}": MEASURE}, fit)


def _kind_of(aggregate, kind):
    return INT if aggregate in ("count", "nunique") else MEASURE if aggregate in ("mean", "std", "median") else kind


def _aggregated(aggregate, kind, values):
    result = oracle.aggregate(aggregate, values)
    return float(result) if aggregate == "sum" and kind == FLOAT else result


def join_groupby(rng, pick, kinds):
    name, x, stat = pick(TEXT, KEY), pick(*NUMBERS), rng.choice(["sum", "mean", "std", "min", "max"])

    def fit(train):
        groups = oracle.groups(train, [name], keep_missing=True).items()
        table = {key: [len(rows), _aggregated(stat, kinds[x], _of(rows, x))] for (key,), rows in groups}
        return lambda rows, _: [table.get(key, [None, None]) for key in _of(rows, name)]

    op = {"JoinGroupby": {"cont_cols": [x], "stats": ["count", stat]}}
    return Step([name], op, {f"{name}_count": INT, f"{name}_{x}_{stat}": _kind_of(stat, kinds[x])}, fit)


def window(rng, pick, kinds):
    name, by, order = pick(*NUMBERS), pick(TEXT, KEY), pick(TIME)
    aggregate = rng.choice(["count", "sum", "mean", "min", "max", "first", "last"])
    span = rng.choice([{}, {"over": 5}, {"gap": 3}, {"limit": 2}, {"over": 10**7, "limit": 3}])

    def apply(rows, _):
        groups = oracle.groups(rows, [by])
        earlier = (oracle.earlier_rows(groups.get((row[by],), []), row, [by], order, **span) for row in rows)
        return [[_aggregated(aggregate, kinds[name], _of(each, name))] for each in earlier]

    op = {"Window": {"by": by, "order": order, "aggs": aggregate, **span}}
    return Step([name], op, {f"{name}_{aggregate}": _kind_of(aggregate, kinds[name])}, lambda _: apply)


def difference_lag(rng, pick, kinds):
    name, by, order, shift = pick(*NUMBERS), pick(TEXT, KEY), pick(TIME), rng.choice([1, 2, -1])

    def apply(rows, _):
        found = {}
        for group in oracle.groups(rows, [by]).values():
            group = oracle.in_order(group, [order])
            for i, row in enumerate(group):
                if 0 <= i - shift < len(group) and len(pair := present([row[name], group[i - shift][name]])) == 2:
                    found[row["_at"]] = float(pair[0] - pair[1])
        return [[found.get(row["_at"])] for row in rows]

    op = {"DifferenceLag": {"partition_cols": by, "sort_cols": order, "shift": shift}}
    return Step([name], op, {f"{name}_difference_lag_{shift}": FLOAT}, lambda _: apply)


def keep_rows(rng, pick, kinds):
    name, least = pick(*NUMBERS), rng.randint(-3, 4)
    op = {"Filter": {"where": f'"{name}" >= {least}', "when": EVERY_ROLE}}
    return Step(
        None, op, kinds, lambda _: lambda rows, _: [x for x in rows if not is_missing(x[name]) and x[name] >= least]
    )


def drop_missing(rng, pick, kinds):
    def apply(rows, _):
        return [row for row in rows if not any(map(is_missing, row.values()))]

    if MEASURE in kinds.values():  # A later Groupby would leave it out, and yet it would have to be learnt.
        raise IndexError
    return Step(None, {"Dropna": {"when": EVERY_ROLE}}, kinds, lambda _: apply)


def groupby(rng, pick, kinds):
    by, order, ascending = (
        list({pick(TEXT, KEY): 0, pick(TEXT, KEY): 0}),
        pick(TIME, *NUMBERS, TEXT),
        rng.random() < 0.7,
    )
    for_numbers = ["first", "last", "count", "nunique", "sum", "mean", "median", "std", "min", "max", "list"]
    offered = {INT: for_numbers, FLOAT: for_numbers[:-1], TEXT: ["first", "max", "nunique"], TIME: ["min", "last"]}
    aggs = {name: rng.choice(offered[kind]) for name, kind in kinds.items() if kind in offered and name not in by}

    def summed_up(rows):
        ordered = oracle.in_order(rows, [order], ascending)
        results = {f"{name}_{x}": _aggregated(x, kinds[name], _of(ordered, name)) for name, x in aggs.items()}
        return {name: rows[0][name] for name in ["_at", *by]} | results

    op = {"Groupby": {"groupby_cols": by, "sort_cols": order, "aggs": aggs, "ascending": ascending}}
    given = {name: kinds[name] for name in by}
    given |= {f"{name}_{x}": LIST if x == "list" else _kind_of(x, kinds[name]) for name, x in aggs.items()}
    return Step(None, op, given, lambda _: lambda rows, _: list(map(summed_up, oracle.groups(rows, by).values())))


def join(side, rng, pick, kinds):
    name, inner, weights = pick(TEXT), rng.random() < 0.3, dict(zip(*side.to_pydict().values(), strict=True))
    if "weight" in kinds:
        raise IndexError

    def apply(rows, _):
        return [row | {"weight": weights.get(row[name])} for row in rows if not inner or row[name] in weights]

    op = {
        "df_ext": "side",
        "on": name,
        "on_ext": "s",
        "columns_ext": "weight",
        "how": "inner" if inner else "left",
        "when": EVERY_ROLE,
    }
    return Step(None, {"JoinExternal": op}, kinds | {"weight": INT}, lambda _: apply)


_STEPS = [
    categorify, categorify, combination, count_encode, hash_bucket, hashed_cross, fill_missing, fill_median, clip,
    logarithm, scale, bucketize, compute, list_slice, time_part, target_encoding, join_groupby, window, difference_lag,
    keep_rows, groupby, time_cycle, recency, cast, split_string, drop_missing,
]  # fmt: skip
_WITH_SIDE = ["JoinExternal", "ColumnSimilarity"]


def case_of(seed):
    rng, steps, nodes, last = random.Random(seed), [], {}, "input"
    kinds, train, later, side = _data(rng)

    def pick(*wanted):
        """Mostly a recent column, so that ops feed one another. Raises IndexError if there is none."""
        names = [name for name, kind in kinds.items() if kind in wanted]
        return names[-1] if rng.random() < 0.5 else rng.choice(names)

    for _ in range(rng.randint(1, 6)):
        try:
            step = rng.choice([*_STEPS, partial(join, side), partial(similarity, side)])(rng, pick, kinds)
        except IndexError:
            continue
        number, ops = len(steps), step.op if isinstance(step.op, list) else [step.op]
        if step.columns is None:
            nodes[f"all{number}"], kinds = {"from": [last], "ops": ops}, step.kinds
        else:
            renamed = [*ops, {"Rename": {"postfix": f"_{number}"}}]
            nodes[f"new{number}"] = {"from": [last], "columns": step.columns, "ops": renamed}
            nodes[f"all{number}"] = {"from": [last, f"new{number}"]}
            kinds = kinds | {f"{name}_{number}": kind for name, kind in step.kinds.items()}
        steps, last = [*steps, step], f"all{number}"
    tables = {"side": "side.parquet"} if any(x in step.op for step in steps for x in _WITH_SIDE) else {}
    return Case({"tables": tables, "nodes": nodes, "output": [last]}, train, later, side, steps)
