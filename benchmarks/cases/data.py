"""A shop's event log and its side tables."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etlcli.generate.draws import power_law

USERS, ITEMS, FILE_ROWS, START = 2_000_000, 200_000, 1_000_000, 1_700_000_000
GENRES = np.array(["Drama", "Comedy", "Thriller", "Romance", "Action", "Horror", "Documentary", "Sci-Fi"])


def scrambled(ranks):
    return ranks.astype(np.int64) * 2_654_435_761 % (2**31 - 1)


def events(first, rows, lists=True):
    rng = np.random.default_rng(first)
    items, lengths = power_law(rng, ITEMS, rows, 1.05), rng.integers(1, 12, rows) * lists
    time = START + (first + np.arange(rows)) // 4
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    genres = pa.array(["|".join(GENRES[[bool(i >> bit & 1) for bit in range(8)]][:3]) for i in range(1, 256)])
    return pa.table(
        {
            "row": first + np.arange(rows),
            "user": scrambled(power_law(rng, USERS, rows, 0.6)),
            "session": (first + np.arange(rows)) // 4096 * 820 + rng.integers(0, 820, rows),
            "item": scrambled(items),
            "other": scrambled(power_law(rng, ITEMS, rows, 1.05)),
            "shop": power_law(rng, 300, rows, 1.0).astype(np.int32),
            "time": time,
            "stamp": pa.array(time * 10**6 + rng.integers(0, 10**6, rows), pa.timestamp("us", "UTC")),
            "price": pa.array(np.round(np.exp(rng.normal(3, 1, rows)), 2), mask=rng.random(rows) < 0.1),
            "views": pa.array(np.exp(rng.normal(2, 1.5, rows)).astype(np.int32), mask=rng.random(rows) < 0.2),
            "label": (rng.random(rows) < 0.1).astype(np.int8),
            "kind": pa.array(["view", "cart", "buy"]).take(np.minimum(rng.geometric(0.7, rows) - 1, 2)),
            "genres": genres.take((items % 255).astype(np.int32)),
            "history": pa.ListArray.from_arrays(offsets, power_law(rng, ITEMS, offsets[-1], 1.05).astype(np.int32)),
        }
    )


def write(folder, rows):
    (folder / "events").mkdir(parents=True)

    def part(first):
        table = events(first, min(FILE_ROWS, rows - first))
        pq.write_table(table, folder / "events" / f"part_{first // FILE_ROWS:05}.parquet", row_group_size=250_000)

    with ThreadPoolExecutor() as pool:
        list(pool.map(part, range(0, rows, FILE_ROWS)))
    rng, items = np.random.default_rng(0), scrambled(np.arange(min(ITEMS, rows)))
    brands = pa.array([f"brand {i}" for i in range(5000)]).take(rng.integers(0, 5000, len(items)))
    pq.write_table(
        pa.table({"item": items, "brand": brands, "weight": rng.random(len(items))}), folder / "items.parquet"
    )
    # Five prices for each item, at distinct times.
    since = START + (np.arange(5) * rows // 20 + rng.integers(0, rows // 20, (len(items), 5))).ravel()
    pq.write_table(
        pa.table({"item": items.repeat(5), "time": since, "cost": rng.random(len(since))}), folder / "prices.parquet"
    )
    words = (np.arange(4) * 25 + rng.integers(0, 25, (len(items), 4))).ravel()
    pq.write_table(
        pa.table({"item": items.repeat(4), "word": words, "weight": rng.random(len(words))}), folder / "words.parquet"
    )
