"""Against a MinIO server on loopback, if `minio` is on the PATH, and against fsspec's in-memory store."""

import gzip
import os
import shutil
import subprocess
import threading
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from helpers import Job, Output, Refused, contents, etl, memory_for, one_node, wait_for
from pyarrow import orc
from ways import free_port

from etlcli import Workflow
from etlcli.cli.commands import etl as command
from etlcli.io import targets
from etlcli.store import files

pytestmark = pytest.mark.slow

SECRET = "dummy-secret-key"
WORKFLOW = "nodes: {k: {columns: [k, day], ops: [Categorify]}, v: {columns: [v]}}\noutput: [k, v]"


class Minio:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()

    def start(self):
        switches = dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off")
        self.process = subprocess.Popen(
            [
                "minio",
                "server",
                self.folder / "data",
                "--address",
                f"127.0.0.1:{self.port}",
                "--certs-dir",
                self.folder,
            ],
            env=os.environ | switches | {"MINIO_ROOT_USER": "dummy", "MINIO_ROOT_PASSWORD": SECRET},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(self._answers, self.process)

    def _answers(self):
        try:
            fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)
        except Exception:
            return False
        return True

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    if not shutil.which("minio"):
        assert not os.environ.get("CI"), "CI must have minio"
        pytest.skip("minio is not on the PATH")
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": SECRET,
            "EC2_METADATA_DISABLED": "true",
            "MAX_ATTEMPTS": "1",
        }
        for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}"}).items():
            patch.setenv(f"AWS_{name}", value)
        server.start()
        yield server
        server.stop()


class Store:
    def __init__(self, root, job):
        self.root, self.job = f"{root}/{uuid.uuid4().hex}", job
        self.fs = fsspec.filesystem(root.partition(":")[0], use_listings_cache=False)

    def put(self, name, data, **options):
        self.fs.put_file(str(self.job.file(data, **options)), f"{self.root}/{name}")
        return f"{self.root}/{name}"

    def get(self, name):
        self.fs.get(f"{self.root}/{name}/", str(local := self.job.path()) + "/", recursive=True)
        return local

    def top(self):
        return sorted({path.partition(self.root[-32:])[2].split("/")[1] for path in self.fs.find(self.root)})

    def run(self, source, *flags):
        return ["run", self.job.text(one_node()), source, "-o", f"{self.root}/out", *self.job.flags, *flags]


@pytest.fixture(params=["s3://bucket", "memory://bucket"])
def store(request, tmp_path, device):
    if request.param.startswith("s3"):
        request.getfixturevalue("minio")
    return Store(request.param, Job(tmp_path, device))


def exit_code(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).exit_code


def test_input_output_fit_and_spill_on_a_store(store, tmp_path):
    job, rng = store.job, np.random.default_rng(0)
    table = pa.table(
        {"unused": rng.random(60_000), "k": rng.integers(0, 5000, 60_000), "v": [[i] for i in range(60_000)]}
    )
    for day, part in {2: table[:40_000], 10: table[40_000:]}.items():
        store.put(f"logs/day={day}/a.parquet", part, row_group_size=9000)
    store.put("logs/_ignored", job.text("x"))
    expected = job.run(WORKFLOW, store.get("logs"))
    workflow = store.put("w.yaml", job.text(WORKFLOW))
    printed = etl("run", workflow, f"{store.root}/logs", "-o", f"{store.root}/out", *job.flags).stderr
    with memory_for(keys=2000):
        flags = ["-o", f"{store.root}/again", "--spill-dir", f"{store.root}/spill", "--files", 3, *job.flags]
        printed += etl("transform", f"{store.root}/out", f"{store.root}/logs/*/*.parquet", *flags).stderr
    for name in ("out", "again"):
        out = Output(store.get(name))
        assert (out.table, out.schema) == (expected.table, expected.schema)
        assert not any(SECRET.encode() in content for content in contents(out.folder).values())
    assert SECRET not in printed and store.top() == ["again", "logs", "out", "w.yaml"]
    assert etl("schema", f"{store.root}/out", "--slot-size-array").stdout == f"{expected.sizes}\n"


def test_only_the_wanted_columns_are_fetched(store, monkeypatch):
    path = store.put("a.parquet", {"big": np.random.default_rng(0).random(500_000), "x": np.zeros(500_000, int)})
    fetched, read = [], files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda *arguments: fetched.append(read(*arguments)) or fetched[-1])
    assert len(store.job.run(one_node("", "[x]"), path).table) == 500_000
    assert sum(map(len, fetched)) < store.fs.size(path) / 4


def test_text_on_a_store(store):
    inputs = [store.put("a.csv", store.job.text("x\n1\n")), store.put("b.gz", store.job.text(gzip.compress(b"x\n2\n")))]
    assert store.job.run(one_node(), *inputs)["x"] == [1, 2]


def test_overwrite_on_a_store(store):
    etl(*store.run(store.job.file([1, 2, 3]), "--files", 3))
    with pytest.raises(Refused, match="pass --overwrite"):
        etl(*store.run(store.job.file([9])))
    etl(*store.run(store.job.file([9]), "--overwrite"))
    assert Output(store.get("out"))["x"] == [9]
    store.put("out/mine.txt", store.job.text("keep"))
    with pytest.raises(Refused, match=r"holds mine\.txt"):
        etl(*store.run(store.job.file([9]), "--overwrite"))


def test_a_request_that_fails_is_tried_again(store, monkeypatch):
    path, failures, call = store.put("a.parquet", [1, 2]), [ConnectionError("reset")] * 2, files._call

    def flaky(url, action):
        def attempt(*arguments):
            if failures and url == path:
                raise failures.pop()
            return action(*arguments)

        return call(url, attempt)

    monkeypatch.setattr(files, "_RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(files, "_call", flaky)
    assert store.job.run(one_node(), path)["x"] == [1, 2] and not failures


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@bucket/a", "s3://key:a/hunter2@bucket/a", "s3://bucket/a?X-Amz-Signature=hunter2"]
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(one_job, url):
    workflow, data = one_job.text(one_node()), one_job.file([1])
    for arguments in (
        ["run", workflow, url, "-o", one_job.path()],
        ["run", workflow, data, "-o", url],
        ["schema", url],
    ):
        with pytest.raises(Refused, match="holds a password or a query") as refusal:
            etl(*arguments)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("lost", ["part_00001", "part_"], ids=["one file", "every file"])
def test_a_half_published_folder_is_marked_and_resumes(store, lost):
    arguments, copy = store.run(store.job.file([1, 2, 3]), "--files", 3, "--overwrite"), files.copy
    etl(*store.run(store.job.file([9] * 5), "--files", 5))

    def failing(path, target):
        if lost in path:
            raise OSError("gone")
        copy(path, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "copy", failing)
        assert exit_code(*arguments) == 1
    assert not store.fs.exists(f"{store.root}/out/_schema.json")
    for reader in (["schema", f"{store.root}/out"], ["plan", arguments[1], f"{store.root}/out"], arguments):
        with pytest.raises(Refused, match="is incomplete"):
            etl(*reader)
    etl(*arguments, "--resume")
    assert Output(store.get("out"))["x"] == [1, 2, 3] and store.top() == ["out"]


def test_two_runs_never_mix(store, monkeypatch):
    second, publish = store.run(store.job.file([7]), "--overwrite"), targets._StoreTarget.publish

    def overtaken(*arguments):
        monkeypatch.setattr(targets._StoreTarget, "publish", publish)
        etl(*second)
        publish(*arguments)

    monkeypatch.setattr(targets._StoreTarget, "publish", overtaken)
    with pytest.raises(Refused, match="another etl run has written it"):
        etl(*store.run(store.job.file([1, 2, 3]), "--files", 3, "--overwrite"))
    assert Output(store.get("out"))["x"] == [7] and store.top() == ["out"]


def test_the_server_stops_in_the_middle_of_a_write(minio, tmp_path, monkeypatch):
    store = Store("s3://bucket", Job(tmp_path, "cpu"))
    etl(*store.run(store.job.file([9])))
    old, values = contents(store.get("out")), np.random.default_rng(0).random(9_000_000)
    arguments, upload = store.run(store.job.file(values), "--files", 2, "--workers", 1, "--overwrite"), files._upload
    uploads = []

    def interrupted(fs, local, inner):
        uploads.extend([inner] * inner.endswith(".parquet"))
        if len(uploads) == 2 and inner.endswith(".parquet"):
            threading.Timer(0.02, minio.stop).start()
        upload(fs, local, inner)

    monkeypatch.setattr(files, "_upload", interrupted)
    monkeypatch.setattr(files, "_RETRY_SECONDS", ())
    monkeypatch.setattr(type(store.fs), "retries", 1)
    assert exit_code(*arguments) == 1
    minio.start()
    assert contents(store.get("out")) == old
    etl(*arguments, "--resume")
    assert np.array_equal(Output(store.get("out")).table["x"], values) and len(uploads) == 3


def test_side_tables_and_groups_on_a_store(store):
    workflow = one_node("JoinExternal: {df_ext: t, on: x}, Groupby: {groupby_cols: v}", None, {"t": "t.parquet"})
    store.put("t.parquet", {"x": [1, 2, 3], "v": ["p", "q", "p"]})
    store.fs.pipe(f"{store.root}/w.yaml", workflow.encode())
    source, spill = store.put("in.parquet", [3, 2, 1]), ["--spill-dir", f"{store.root}/spill"]
    with memory_for(keys=1):
        etl("run", f"{store.root}/w.yaml", source, "-o", f"{store.root}/out", *spill, *store.job.flags)
    expected = {"v": ["p", "q"], "x_list": [[3, 1], [2]]}
    assert Output(store.get("out")).data == expected
    Workflow.load(f"{store.root}/out").save(f"{store.root}/copy")
    assert Workflow.load(f"{store.root}/copy").transform(pa.table({"x": [3, 2, 1]})).to_pydict() == expected


def test_raw_files_and_their_parsed_parts_on_a_store(store):
    orc.write_table(pa.table({"x": [1, 2]}), typed := store.job.path(".orc"))
    inputs = [store.put("a.orc", typed), store.put("b.gz", store.job.text(gzip.compress(b'{"x": 3}'), ".gz"))]
    spill = ["--spill-dir", f"{store.root}/spill"]
    assert store.job.run(one_node("Categorify"), *inputs, flags=spill)["x"] == [3, 4, 5]
    assert '"distinct": 3' in etl("inspect", *inputs, "--json", *spill, *store.job.flags).stdout
    assert store.top() == ["a.orc", "b.gz"]
