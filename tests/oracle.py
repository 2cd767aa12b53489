"""The ops in plain Python, from their documentation alone."""

import math
import statistics
from collections import Counter

import xxhash


def is_missing(value):
    return value is None or (isinstance(value, float) and math.isnan(value))


def raw(key):
    return key.encode() if isinstance(key, str) else key


def xxh64(key):
    return xxhash.xxh64_intdigest((key % 2**64).to_bytes(8, "little") if isinstance(key, int) else raw(key))


def vocabulary(values, freq_threshold=0, max_size=0, num_buckets=1):
    counts = Counter(value for value in values if not is_missing(value))
    ranked = sorted((key for key in counts if counts[key] >= freq_threshold), key=lambda key: (-counts[key], raw(key)))
    kept = ranked[: max_size - 2 - num_buckets] if max_size else ranked
    return {key: 2 + num_buckets + position for position, key in enumerate(kept)}


def categorify(values, ids, num_buckets=1):
    def unknown(key):
        return 2 + (xxh64(key) % num_buckets if num_buckets > 1 else 0)

    return [1 if is_missing(value) else ids.get(value) or unknown(value) for value in values]


def normalize(values):
    present = [value for value in values if not is_missing(value)]
    mean, std = statistics.mean(present), statistics.stdev(present) if len(set(present)) > 1 else 1
    return [None if is_missing(value) else (value - mean) / std for value in values]


def present(values):
    return [value for value in values if not is_missing(value)]


def aggregate(kind, values):
    known = present(values)
    if kind in ("list", "first", "last"):
        values = [None if is_missing(value) else value for value in values]
        return values if kind == "list" else values[0 if kind == "first" else -1] if values else None
    if kind in ("count", "nunique", "sum"):
        return sum(known) if kind == "sum" else len(known if kind == "count" else set(known))
    if len(known) < (2 if kind in ("std", "var") else 1):
        return None
    if kind in ("min", "max"):
        return (min if kind == "min" else max)(known, key=raw)
    functions = {
        "mean": statistics.mean,
        "median": statistics.median,
        "std": statistics.stdev,
        "var": statistics.variance,
    }
    return float(functions[kind](known))


def in_order(rows, columns, ascending=True):
    """Stable, with missing values last."""
    for name in reversed(columns):
        known = sorted(
            (row for row in rows if not is_missing(row[name])), key=lambda row: raw(row[name]), reverse=not ascending
        )
        rows = known + [row for row in rows if is_missing(row[name])]
    return rows


def groups(rows, keys, keep_missing=False):
    found = {}
    for row in rows:
        key = tuple(None if is_missing(row[name]) else row[name] for name in keys)
        if keep_missing or None not in key:
            found.setdefault(key, []).append(row)
    return found


def earlier_rows(rows, row, by, order, over=None, gap=0, limit=None):
    if is_missing(now := row[order]) or any(is_missing(row[name]) for name in by):
        return []
    same = [other for other in rows if all(other[name] == row[name] for name in by) and not is_missing(other[order])]
    seen = [x for x in same if x[order] < now and now - x[order] >= gap and (over is None or now - x[order] <= over)]
    return in_order(seen, [order])[-limit if limit else 0 :]


def auc(scores, labels):
    """Ties count half."""
    by_score = groups(
        [{"score": score, "label": label} for score, label in zip(scores, labels, strict=True)], ["score"]
    )
    wins = below = 0
    for _, rows in sorted(by_score.items()):
        positives = sum(row["label"] for row in rows)
        wins += positives * (below + (len(rows) - positives) / 2)
        below += len(rows) - positives
    return wins / (below * sum(labels))
