"""The Criteo job in Polars, on its streaming engine."""

import polars as pl
from job import DENSE, KEYS, paths

files, output = paths()
clicks = pl.scan_parquet(files)

logs = {name: pl.col(name).fill_null(0).clip(lower_bound=0).log1p() for name in DENSE}
wanted = [pl.struct(mean=x.mean(), std=x.std()).alias(name) for name, x in logs.items()]
moments = clicks.select(wanted).collect(engine="streaming").row(0, named=True)
joined = clicks
for key in KEYS:
    counts = clicks.select(key).drop_nulls().group_by(key).len().sort("len", key, descending=[True, False])
    vocabulary = counts.collect(engine="streaming")
    vocabulary.write_parquet(f"{output}/vocabulary_{key}.parquet", compression="snappy")
    table = vocabulary.select(key, (pl.int_range(pl.len(), dtype=pl.Int32) + 3).alias(f"{key}_id"))
    joined = joined.join(table.lazy(), on=key, how="left", maintain_order="left")

scaled = [((x - moments[name]["mean"]) / moments[name]["std"]).cast(pl.Float32) for name, x in logs.items()]
ids = [pl.when(pl.col(key).is_null()).then(1).otherwise(pl.col(f"{key}_id").fill_null(2)).alias(key) for key in KEYS]
joined.select("label", *scaled, *ids).sink_parquet(f"{output}/part.parquet", compression="snappy", engine="streaming")
