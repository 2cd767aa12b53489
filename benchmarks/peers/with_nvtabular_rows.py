"""The Criteo workflow in NVTabular, on a few rows at a time: TRAIN REQUESTS SIZE..."""

import json
import statistics
import sys
import tempfile
import time

import nvtabular as nvt
import pandas as pd
from job import DENSE, KEYS
from nvtabular import ops

with tempfile.TemporaryDirectory() as folder:
    dense = DENSE >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    workflow = nvt.Workflow(dense + (KEYS >> ops.Categorify(out_path=folder)))
    workflow.fit(nvt.Dataset(f"{sys.argv[1]}/part*.parquet", cpu=True))
    requests, medians = pd.read_parquet(sys.argv[2]), {}
    for size in map(int, sys.argv[3:]):
        times = []
        for first in range(0, 4 * size, size):
            # It cannot take a column without any value, so the frame is made ahead, and filled where it is.
            frame = requests[first : first + size].reset_index(drop=True)
            frame = frame.fillna({name: requests[name].dropna().iloc[0] for name in KEYS if frame[name].isna().all()})
            start = time.perf_counter()
            workflow.transform(frame)
            times.append(time.perf_counter() - start)
        medians[size] = statistics.median(times[1:])
print(f"medians={json.dumps(medians)}")
