"""One epoch of Merlin Dataloader on a CPU: FOLDER BATCH_SIZE SHUFFLE CLICKS"""

import sys
import time

from merlin.dataloader.torch import Loader
from merlin.io import Dataset

folder, (batch_size, shuffle, clicks) = sys.argv[1], map(int, sys.argv[2:])
start, total = time.perf_counter(), 0
for _, labels in Loader(
    Dataset(folder, engine="parquet", cpu=True, part_size="256MB"), batch_size, shuffle=bool(shuffle)
):
    total += labels.sum()
assert total == clicks
print(f"work_seconds={time.perf_counter() - start}")
