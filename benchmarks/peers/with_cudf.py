"""The Criteo job in cuDF, four files at a time."""

import os
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("KVIKIO_NTHREADS", "8")

import cudf
import cupy as cp
import rmm
from job import DENSE, KEYS, paths, timed


def start_device(files):
    rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
    cudf.read_parquet(files[0], columns=["label"])


def logged(column):
    return cp.log1p(column.fillna(0).clip(0, None).values.astype("float64"))


def save_vocabulary(counts, path):
    table = cudf.DataFrame(
        {"value": counts.index.to_series().reset_index(drop=True), "n": counts.reset_index(drop=True)}
    )
    table = table.sort_values(["n", "value"], ascending=[False, True])
    table.to_parquet(path, index=False)
    return cudf.Index(table["value"])


def encoded(rows, moments, vocabularies):
    rows = rows.copy(deep=False)
    for name, (mean, std) in moments.items():
        rows[name] = ((logged(rows[name]) - mean) / std).astype("float32")
    for key, vocabulary in vocabularies.items():
        positions = cp.asarray(vocabulary.get_indexer(cudf.Index(rows[key])))
        rows[key] = cp.where(rows[key].isna().values, 1, positions + 3).astype("int32")
    return rows


def mean_and_std(count, total, squares):
    return total / count, ((squares - total * total / count) / (count - 1)) ** 0.5


def write(rows, number):
    """Through a file object, so that each thread writes its own file."""
    with open(f"{output}/part_{number}.parquet", "wb") as file:
        rows.to_parquet(file, index=False)


if __name__ == "__main__":
    files, output = paths()
    start_device(files)
    parts = [files[i : i + 4] for i in range(0, len(files), 4)]
    with timed():
        count, sums, counts = 0, cp.zeros((len(DENSE), 2)), {key: [] for key in KEYS}
        for part in parts:
            rows = cudf.read_parquet(part, columns=DENSE + KEYS)
            count += len(rows)
            for i, name in enumerate(DENSE):
                x = logged(rows[name])
                sums[i] += cp.stack([x.sum(), (x * x).sum()])
            for key in KEYS:
                counts[key].append(rows[key].value_counts(sort=False))
        moments = {name: mean_and_std(count, *pair) for name, pair in zip(DENSE, sums.tolist(), strict=True)}
        vocabularies = {
            key: save_vocabulary(
                cudf.concat(runs).groupby(level=0, sort=False).sum(), f"{output}/vocabulary_{key}.parquet"
            )
            for key, runs in counts.items()
        }
        with ThreadPoolExecutor(8) as pool:
            list(
                pool.map(
                    write,
                    (encoded(cudf.read_parquet(part), moments, vocabularies) for part in parts),
                    range(len(parts)),
                )
            )
