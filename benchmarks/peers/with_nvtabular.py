"""The Criteo job in NVTabular 23.08, on the CPU."""

import nvtabular
from job import DENSE, KEYS, paths
from nvtabular import ops

files, output = paths()
dense = DENSE >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize(out_dtype="float32")
sparse = KEYS >> ops.Categorify(out_path=f"{output}/vocabularies", dtype="int32")
clicks = nvtabular.Dataset(files, engine="parquet", cpu=True, part_size="256MB")
nvtabular.Workflow(dense + sparse + ["label"]).fit_transform(clicks).to_parquet(output)
