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
