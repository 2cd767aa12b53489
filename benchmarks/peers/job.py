"""What the contestants share. Each is run as `python SCRIPT INPUT OUTPUT`, and writes OUTPUT/part*.parquet."""

import glob
import os
import sys
import time
from contextlib import contextmanager

DENSE = [f"I{i}" for i in range(1, 14)]
KEYS = [f"C{i}" for i in range(1, 27)]


def paths():
    source, output = sys.argv[1:3]
    os.makedirs(output, exist_ok=True)
    return sorted(glob.glob(f"{source}/*.parquet") or [source]), output


@contextmanager
def timed():
    """Surrounds the work from the first read to the last write."""
    start = time.perf_counter()
    yield
    print(f"work_seconds={time.perf_counter() - start}")
