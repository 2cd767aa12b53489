"""The Criteo job in dask-cudf, on one GPU."""

from with_cudf import cudf, encoded, logged, mean_and_std, save_vocabulary, start_device  # isort: skip

import dask
import dask_cudf
from job import DENSE, KEYS, paths, timed

files, output = paths()
start_device(files)
dask.config.set(scheduler="synchronous")
with timed():
    clicks = dask_cudf.read_parquet(files, blocksize="2GB")
    logs = clicks[DENSE].map_partitions(lambda rows: cudf.DataFrame({name: logged(rows[name]) for name in DENSE}))
    counting = [clicks[key].value_counts(sort=False, split_out=1) for key in KEYS]
    count, totals, squares, *counts = dask.compute(logs.count(), logs.sum(), (logs * logs).sum(), *counting)
    moments = {name: mean_and_std(int(count[name]), float(totals[name]), float(squares[name])) for name in DENSE}
    vocabularies = {
        key: save_vocabulary(counted, f"{output}/vocabulary_{key}.parquet")
        for key, counted in zip(KEYS, counts, strict=True)
    }
    meta = encoded(cudf.read_parquet(files[0], nrows=8), moments, vocabularies).head(0)
    clicks.map_partitions(lambda rows: encoded(rows, moments, vocabularies), meta=meta).to_parquet(
        output, write_index=False
    )
