"""The plug-in of examples/, and one with a statistic of its own, in processes that find them by entry point."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from clusters import Cluster
from helpers import ROOT, Job, Output, Refused, etl_process, one_node

OWN_STATISTIC = """
from etlcli.ops.base import FittedOp
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic

class Total(Fit):
    total: int
    def identity(self): return self.total

class Adder(Accumulator):
    total = 0
    def add(self, inputs, positions): self.total += int(inputs[0].array.sum())
    def run(self): return [self.total]

class Sum(Statistic):
    fit_type = Total
    def start(self, workspace): return Adder()
    def finish(self, workspace, runs, file_stem): return Finished(Total(total=sum(run[0] for run in runs)))

class Rest(FittedOp):
    def output_field(self, field): return field
    def statistic(self, field): return Sum()
    def expression(self, x, field, fit): return x * -1 + fit.total
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """What pip would leave in site-packages."""
    site, source = tmp_path_factory.mktemp("site"), ROOT / "examples" / "plug_in"
    shutil.copy(source / "etl_winsorize.py", site)
    (site / "rest.py").write_text(OWN_STATISTIC)
    [(group, ops)] = tomllib.loads((source / "pyproject.toml").read_text())["project"]["entry-points"].items()
    entries = ops | {"Rest": "rest:Rest", "Broken": "nowhere:Broken"}
    (info := site / "etl_winsorize-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: etl-winsorize\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
    )
    return site


@pytest.mark.slow
def test_a_plug_in_works_in_yaml_on_a_cluster_and_after_loading(installed, tmp_path, device, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    job, workflow = Job(tmp_path, device), one_node("Rest, Winsorize: {percent: 25}")
    with Cluster(f"{installed}:{ROOT}") as cluster:
        cluster.add_worker(path=f"{installed}:{ROOT}")
        output = job.run(workflow, [1, 2, 3], [4, 100], flags=["--scheduler", cluster.address])
        cluster.add_worker()
        with pytest.raises(Refused, match=r'the worker .* no op "Rest"'):
            job.run(workflow, [1], flags=["--scheduler", cluster.address])
    assert output["x"] == [108, 108, 107, 106, 106]
    command = ["transform", output.folder, job.file([3, 0]), "-o", tmp_path / "later"]
    lacking = etl_process(*command, stderr=subprocess.PIPE, text=True)
    assert "once its package is installed" in lacking.communicate()[1]
    monkeypatch.setenv("PYTHONPATH", f"{installed}:{':'.join(sys.path)}")
    assert etl_process(*command).wait() == 0
    assert Output(tmp_path / "later")["x"] == [107, 108]


def test_a_broken_plug_in_is_named_and_harms_no_other_op(installed, one_job, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    with pytest.raises(Refused, match='yaml:3: the plug-in op "Broken" cannot be loaded: ModuleNotFoundError'):
        one_job.run(one_node("Broken"), [1])
    assert one_job.run(one_node("Winsorize"), [1])["x"] == [1]
