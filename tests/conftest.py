import os
from contextlib import ExitStack

import pytest
from helpers import Job, eager_for_codes, memory_for
from hypothesis import HealthCheck, settings

from etlcli.engine import engine

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["ETL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def cluster():
    from clusters import Cluster

    with Cluster() as started:
        started.add_worker()
        started.add_worker()
        yield started


def pytest_configure(config):
    if config.getoption("fused"):
        engine._WORTH_FUSING_VALUES = 0
    if config.getoption("coded"):
        (stack := ExitStack()).enter_context(eager_for_codes())
        config.add_cleanup(stack.close)


def pytest_addoption(parser):
    parser.addoption("--fused", action="store_true", help="Fuse arithmetic, as only large inputs otherwise do.")
    parser.addoption("--coded", action="store_true", help="Keep text as codes, as only what repeats otherwise is.")
    parser.addoption("--seeds", default="40", help="The random cases to try: a count, or FIRST:END.")
    parser.addoption("--devices", default="cpu", help="cpu, gpu or cpu,gpu. A device that is named must work.")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames and metafunc.function.__name__.startswith("test_a_random"):
        metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))
    devices = metafunc.config.getoption("devices").split(",")
    for name in ("device", "other_device"):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, devices)


@pytest.fixture
def one_job(tmp_path, device):
    """For what no setting can affect."""
    return Job(tmp_path, device)


@pytest.fixture
def cpu(tmp_path):
    """For what runs on the host alone."""
    return Job(tmp_path, "cpu")


@pytest.fixture(params=["run", "run-by-row", "reloaded", "reloaded-by-row", "spilled"])
def job(request, tmp_path, device):
    """In one batch, and a row at a time on several workers; in one command, through a stored fit, and out of core."""
    if request.param == "spilled":
        with memory_for(keys=1):
            yield Job(tmp_path, device, ["--workers", 2])
        return
    flags = ["--batch-rows", 1, "--workers", 3] if request.param.endswith("by-row") else ["--workers", 1]
    yield Job(tmp_path, device, flags, reload=request.param.startswith("reloaded"))
