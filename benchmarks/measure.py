"""Runs a command, and takes its time and peak memory."""

import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

ETL = [sys.executable, "-m", "etlcli"]

# A child starts from its parent's peak memory, so the parent must be a small process.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", time.perf_counter() - start, usage.ru_maxrss)
sys.exit(status != 0)
"""


@dataclass
class Measure:
    process_seconds: float
    seconds: float  # what is compared: the whole process on the CPU, first read to last write on the GPU
    memory: int
    device_memory: int
    printed: str


@contextmanager
def device_memory_samples():
    import pynvml

    pynvml.nvmlInit()
    device, samples, done = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(pynvml.nvmlDeviceGetMemoryInfo(device).used)

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def measure(command, gpu=False):
    with tempfile.TemporaryFile("w+") as log, device_memory_samples() if gpu else nullcontext([0]) as samples:
        status = subprocess.call([sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)], stdout=log, stderr=log)
        log.seek(0)
        printed = log.read()
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{printed[-3000:]}")
    elapsed, peak_kib = map(float, printed.split()[-2:])
    work = re.search(r"work_seconds=(\S+)", printed)
    return Measure(elapsed, float(work[1]) if work else elapsed, int(peak_kib) * 1024, max(samples), printed)
