"""Real `dask scheduler` and `dask worker` processes, on loopback."""

import os
import subprocess
import sys
from contextlib import ExitStack

from distributed import Client
from helpers import ROOT, wait_for
from ways import free_port


def with_path(path):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])}


class Cluster(ExitStack):
    def __init__(self, path=ROOT):
        super().__init__()
        port = free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self._start("scheduler", "--port", str(port), env=with_path(path))
        self.client = self.enter_context(Client(self.address))

    def _start(self, *arguments, **options):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *local]
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, **options))
        self.callback(process.kill)
        return process

    def add_worker(self, cwd="/", path=ROOT):
        before = set(self.client.nthreads())
        worker = self._start("worker", self.address, "--nthreads", "2", "--no-nanny", cwd=cwd, env=with_path(path))
        wait_for(lambda: set(self.client.nthreads()) - before, worker)
        return worker
