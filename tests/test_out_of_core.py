"""Vocabularies larger than memory."""

import json
import weakref
from contextlib import nullcontext

import numpy as np
import oracle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Job, Refused, etl, memory_for, one_node

from etlcli.backends import host
from etlcli.backends.column import Column
from etlcli.engine import fit, resident
from etlcli.engine.budget import Budget
from etlcli.expr.functions import aggregates
from etlcli.expr.nodes import Input, Lookup
from etlcli.stats import counter, merging
from etlcli.store import spill
from etlcli.store.workspace import Workspace
from etlcli.workflow.fitted import load_fitted

SPELLINGS = {
    "integers": lambda n: n * 2**33 - 2**50,
    "floats": lambda n: n / 4 - 100,
    "short": lambda n: f"{n:x}",
    "long": lambda n: f"https://example.com/{n}" if n % 3 else str(n),
}


@pytest.fixture
def spilled_rows(monkeypatch):
    monkeypatch.setattr(counter, "_WORTH_SHARDING", 1500)
    rows, add = [], spill.SpillWriter.add_grouped
    monkeypatch.setattr(
        spill.SpillWriter,
        "add_grouped",
        lambda self, batch, shards: rows.append(len(batch)) or add(self, batch, shards),
    )
    return rows


def draws(spelling, rows, seed):
    numbers = np.random.default_rng(seed).zipf(1.1, rows) % 100_003
    return [None if i % 13 == 0 else SPELLINGS[spelling](n) for i, n in enumerate(numbers.tolist())]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("limits", [{}, {"max_size": 5000}, {"freq_threshold": 2}])
def test_ids_and_stored_tables_equal_the_oracles(tmp_path, device, spilled_rows, spelling, limits):
    job, seen, new = Job(tmp_path, device, ["--workers", 3]), draws(spelling, 30_000, 0), draws(spelling, 9000, 1)
    with memory_for(keys=1500):
        fitted = job.fit(one_node(f"Categorify: {limits}"), seen[:20_000], seen[20_000:])
        counted = sum(spilled_rows)
        out = job.transform(fitted, new)
    assert 0 < counted < sum(spilled_rows)
    ids = oracle.vocabulary(seen, **limits)
    assert (out["x"], out.sizes) == (oracle.categorify(new, ids), [3 + len(ids)])
    stored = pq.read_table(fitted / out.columns["x"]["vocabulary"]).to_pydict()
    assert list(zip(stored["value"], stored["id"], strict=True)) == list(ids.items())
    folders = fitted, job.fit(one_node(f"Categorify: {limits}"), seen)
    spilt, whole = (json.loads((folder / "manifest.json").read_text()) for folder in folders)
    assert [x["rows"] for x in spilt.pop("fit_files") + whole.pop("fit_files")] == [20_000, 10_000, 30_000]
    if "freq_threshold" in limits:  # The keys that it leaves out are stored in no order.
        for folder, manifest in zip(folders, (spilt, whole), strict=True):
            rare = pq.read_table(folder / manifest["statistics"]["n/0/x"].pop("rare")["file"])
            assert sorted(rare["value"].to_pylist()) == sorted(oracle.vocabulary(seen).keys() - ids.keys())
    for manifest in (spilt, whole):  # Row groups follow the memory.
        del manifest["sha256"], manifest["statistics"]["n/0/x"]["sha256"], manifest["statistics"]["n/0/x"]["file_bytes"]
    assert spilt == whole


def test_all_distinct_keys_in_shards_that_are_still_too_large(one_job, monkeypatch):
    for module in (counter, merging):
        monkeypatch.setattr(module, "SHARDS", range(2))
    monkeypatch.setattr(counter, "_WORTH_SHARDING", 500)
    keys = np.random.default_rng(0).permutation(20_000)
    with memory_for(keys=1000):
        out = one_job.run(one_node("Categorify"), keys)
    assert (out["x"], out.sizes) == ((keys + 3).tolist(), [20_003])


def test_lists_groups_buckets_and_chains(one_job):
    items, flat = draws("long", 3000, 0), draws("long", 6000, 1)
    histories = [flat[2 * i : 2 * i + i % 3] for i in range(3000)]
    workflow = """
nodes:
  ids: {columns: [[item, history]], ops: [Categorify: {num_buckets: 5, max_size: 2000}]}
  again: {from: [ids], columns: [item], ops: [Categorify, Normalize]}
  history: {from: [ids], columns: [history]}
output: [again, history]"""
    with memory_for(keys=300):
        out = one_job.run(workflow, {"item": items, "history": histories})
    ids = oracle.vocabulary(items + [key for keys in histories for key in keys], max_size=2000, num_buckets=5)
    first = oracle.categorify(items, ids, 5)
    assert out["history"] == [oracle.categorify(keys, ids, 5) for keys in histories]
    assert out["item"] == pytest.approx(oracle.normalize(oracle.categorify(first, oracle.vocabulary(first))), abs=1e-6)


def test_long_inputs_are_folded_in_parts(one_job, monkeypatch):
    monkeypatch.setattr(fit, "_CHECKPOINT_ROWS", 500)
    keys = draws("short", 3000, 0)
    workflow = "nodes: {k: {columns: [k], ops: [Categorify]}, v: {columns: [v], ops: [Normalize]}}\noutput: [k, v]"
    out = one_job.run(workflow, one_job.file({"k": keys, "v": range(3000)}, row_group_size=400))
    assert out["k"] == oracle.categorify(keys, oracle.vocabulary(keys))
    assert out["v"] == pytest.approx(oracle.normalize(range(3000)), abs=1e-6)


def test_a_change_beyond_the_hot_keys_is_found(one_job):
    fitted = one_job.fit(one_node("Categorify"), list(range(1000)))
    pq.write_table(pa.table({"value": [*range(999), -1]}), fitted / "vocabularies" / "000-x.pqt")
    with memory_for(keys=100), pytest.raises(Refused, match="it was changed"):
        one_job.transform(fitted, [1])


@pytest.mark.parametrize("last", [1, -5])
def test_the_spill_folder_is_used_and_cleaned(one_job, monkeypatch, last):
    chosen, seen, finish = one_job.folder / "fast disk", [], spill.SpillWriter._finish
    monkeypatch.setattr(spill.SpillWriter, "_finish", lambda self: finish(self) or seen.extend(self.paths))
    workflow = "nodes: {k: {columns: [k], ops: [Categorify]}, v: {columns: [v], ops: [LogOp]}}\noutput: [k, v]"
    arguments = ["run", one_job.text(workflow), one_job.file({"k": range(500), "v": [1] * 499 + [last]})]
    with memory_for(keys=100), pytest.raises(Refused) if last < 0 else nullcontext():
        etl(*arguments, "-o", one_job.path(), "--spill-dir", chosen, *one_job.flags)
    assert seen and all(path.startswith(f"{chosen}/") for path in seen)
    assert list(chosen.iterdir()) == []


def test_a_limit_that_cannot_hold_is_refused(one_job):
    with pytest.raises(Refused, match=r"needs [\d,]+ MB more memory than it may use; raise --memory-limit"):
        one_job.run(one_node(), [1], flags=["--memory-limit", "50MB"])


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/docker/1", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_default_limit_is_what_a_container_has_free(tmp_path, monkeypatch, line, folder, limit, used):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / limit).write_text("9000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 5000\n{used} 2000\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert host.free_memory() == 7000


def test_rows_waiting_to_be_spilled_do_not_hold_on_to_their_source(tmp_path):
    with spill.spilling(Workspace("cpu", str(tmp_path), "", batch_bytes=10**6, table_bytes=0)) as writer:
        source = np.arange(10_000)
        alive = weakref.ref(source)
        writer.add(pa.record_batch({"x": source[-3:]}), source[:3])
        del source
        assert alive() is None
    [batch] = spill.SpillReader(writer.paths).read(range(1, 3), 10**6)
    assert batch["x"].to_pylist() == [9998, 9999]


def test_hot_keys_left_by_a_killed_run_are_not_taken_for_another_size(tmp_path):
    """A cluster's workers outlive their client, and a resumed run may have room for more keys."""
    fitted = Job(tmp_path, "cpu").fit(one_node("Categorify"), list(range(10)))
    vocabulary = load_fitted(str(fitted)).manifest.statistics["n/0/x"]
    workspace = Workspace("cpu", str(tmp_path), str(fitted), batch_bytes=10**6, table_bytes=10**6)
    node, keys = Lookup(Input("x"), vocabulary, 2, 1), Column(np.arange(10))
    found = [resident.Resident(workspace).hot_ids(node, keys, size, -1) for size in (3, 8, 2)]
    assert [(ids > 0).sum() for ids in found] == [3, 8, 2]
    resident.forget(workspace.spill)


def test_a_batchs_totals_for_many_folds_fit_in_its_share_of_memory(one_job, monkeypatch):
    sizes, totals_by_fold = [], aggregates.totals_by_fold

    def measured(*arguments):
        sizes.append((totals := totals_by_fold(*arguments)).array.nbytes)
        return totals

    monkeypatch.setattr(aggregates, "totals_by_fold", measured)
    monkeypatch.setattr(Budget, "streaming_bytes", 1 << 20)
    workflow = one_node("TargetEncoding: {target: y, kfold: 100}", "[k]")
    assert one_job.run(workflow, {"k": list(range(2000)), "y": [0, 1] * 1000})["TE_k_y"] == [0.5] * 2000
    assert max(sizes) <= 1 << 20 < sum(sizes)
