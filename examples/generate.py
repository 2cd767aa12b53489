"""Made-up files in the formats of the examples' datasets: python examples/generate.py FOLDER"""

import csv
import sys
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
GENRES = ["Drama", "Comedy", "Thriller", "Romance", "Action", "Horror", "Sci-Fi"]


def keys(rows, size):
    """A few are common, and most are rare."""
    return (size * rng.random(rows) ** 3).astype(np.int64)


def hexes(rows, size, missing=0.0):
    return [
        None if rng.random() < missing else f"{(key + size) * 2_654_435_761 % 2**32:08x}" for key in keys(rows, size)
    ]


def criteo(rows):
    counts = [[None if rng.random() < 0.2 else count - 1 for count in keys(rows, 500)] for _ in range(13)]
    return dict(
        enumerate(
            [(rng.random(rows) < 0.2).astype(int), *counts, *(hexes(rows, 3 + 4 ** (i % 9), 0.05) for i in range(26))]
        )
    )


def avazu(rows):
    sites = keys(rows, 200)
    columns = {
        "id": rng.integers(0, 2**64, rows, np.uint64),
        "click": (rng.random(rows) < 0.05 + sites % 5 / 10).astype(int),
        "hour": 14_102_100 + 100 * rng.integers(0, 9, rows) + rng.integers(0, 24, rows),
        "banner_pos": keys(rows, 4),
        "site_id": [f"{site * 40_503:08x}" for site in sites],
    }
    sizes = {
        "site_domain": 150,
        "site_category": 20,
        "app_id": 300,
        "app_domain": 30,
        "app_category": 20,
        "device_id": 2000,
        "device_ip": 5000,
        "device_model": 400,
    }
    return (
        columns
        | {name: hexes(rows, size) for name, size in sizes.items()}
        | {f"C{i}": keys(rows, 50 * i) - 1 for i in range(14, 22)}
    )


def movies(count):
    titles = [f"Film {i}, The" + (f" ({rng.integers(1930, 2020)})" if i % 50 else "") for i in range(count)]
    genres = ["|".join(rng.choice(GENRES, rng.integers(1, 4), replace=False)) for _ in range(count)]
    return {"movieId": range(1, count + 1), "title": titles, "genres": genres}


def ratings(rows, start):
    times = start + np.sort(rng.integers(0, 90 * 86_400, rows))
    users = 1 + keys(rows, 300)
    films = (
        1 + (keys(rows, 1900) // 4 + 190 * (users % 10)) % 1900
    )  # Ten tastes, so that a model has something to learn.
    stars = 3.2 + np.sin(users) + np.sin(films) + rng.normal(0, 0.6, rows)
    return {"userId": users, "movieId": films, "rating": np.clip(np.round(2 * stars), 1, 10) / 2, "timestamp": times}


def yoochoose(rows, first):
    sessions = first + np.cumsum(rng.random(rows) < 0.25)
    return {
        "SessionId": sessions,
        "ItemId": 214_500_000 + keys(rows, 900),
        "Time": np.round(1.4e9 + first + np.cumsum(rng.exponential(60, rows)), 3),
    }


def write(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerows([*([] if 0 in columns else [columns]), *zip(*columns.values(), strict=True)])


if __name__ == "__main__":
    for name, columns in {
        "criteo/day_0.tsv": criteo(5000),
        "criteo/day_1.tsv": criteo(1000),
        "avazu/train.csv": avazu(5000),
        "avazu/valid.csv": avazu(1000),
        "movielens/movies.csv": movies(2000),
        "movielens/ratings.csv": ratings(8000, 1_500_000_000),
        "movielens/later.csv": ratings(1000, 1_510_000_000),
        "yoochoose/train.tsv": yoochoose(8000, 0),
        "yoochoose/test.tsv": yoochoose(1000, 10**6),
    }.items():
        write(Path(sys.argv[1], name), columns)
