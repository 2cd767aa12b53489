import gc
import json
import math
import tempfile
import threading
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Output, memory_for, one_node
from hypothesis import given
from hypothesis import strategies as st

from etlcli import EtlError, Workflow
from etlcli.loader import Loader


def rows_of(batch):
    """Of the features, as lists."""
    columns, features = {}, batch[0]
    for name, array in features.items():
        if name.endswith("__values"):
            offsets = features[name.replace("__values", "__offsets")].tolist()
            assert offsets[0] == 0 and offsets[-1] == len(array)
            columns[name.removesuffix("__values")] = [array[a:b].tolist() for a, b in pairwise(offsets)]
        elif not name.endswith("__offsets"):
            columns[name] = array.tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def numbers(batches):
    return [batch[0]["n"].tolist() for batch in batches]


def flat(lists):
    return [item for each in lists for item in each]


def table(start, end):
    return pa.table(
        {
            "n": pa.array(range(start, end), "int64"),
            "ragged": pa.array([[n] * (n % 3) for n in range(start, end)], pa.list_(pa.int32())),
        }
    )


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for start in range(0, 1000, 200):
        pq.write_table(table(start, start + 200), folder / f"{start}.parquet", row_group_size=30)
    return folder


@given(
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=4),
    group_rows=st.integers(1, 30),
    batch_size=st.integers(2, 12),
    world_size=st.integers(1, 4),
    buffer_rows=st.integers(1, 60),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    stop=st.integers(0, 9),
)
def test_ranks_share_the_rows_in_as_many_batches_and_resume(
    tmp_path_factory, device, sizes, group_rows, world_size, stop, **settings
):
    folder, total, size = tmp_path_factory.mktemp("rows"), 0, settings["batch_size"]
    for number, rows in enumerate([*sizes, world_size]):
        pq.write_table(table(total, total := total + rows), folder / f"{number}.parquet", row_group_size=group_rows)
    settings |= {"device": device, "world_size": world_size}
    epochs = [list(map(rows_of, Loader(folder, rank=rank, **settings))) for rank in range(world_size)]
    seen = flat(flat(epochs))
    count = total // (size * world_size) if settings["drop_last"] else math.ceil(math.ceil(total / world_size) / size)
    assert {len(epoch) for epoch in epochs} == {count} and all(0 < len(batch) <= size for batch in flat(epochs))
    assert (
        len({row["n"] for row in seen}) == len(seen) == (count * size * world_size if settings["drop_last"] else total)
    )
    assert all(row["ragged"] == [row["n"]] * (row["n"] % 3) for row in seen)
    assert settings["shuffle"] or [row["n"] for row in seen] == list(range(len(seen)))
    stopped, resumed = (
        Loader(folder, rank=0, **settings),
        Loader(folder, rank=world_size - 1, workers=1, batch_rows=4, **settings),
    )
    assert len(stopped) == count
    if stop < count:
        list(islice(stopped, stop))
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        resumed.set_epoch(0)
        assert list(map(rows_of, resumed)) == epochs[-1][stop:]


def test_the_order_follows_the_seed_and_the_epoch_on_any_device(data, device):
    def loader(**settings):
        return Loader(data, 64, shuffle=True, buffer_rows=256, **settings)

    first, second = numbers(own := loader(device=device)), numbers(islice(own, len(own)))
    assert own.epoch == 2 and first != second and sorted(flat(second)) == list(range(1000))
    assert numbers(loader(workers=1)) == first != numbers(loader(seed=1))
    (later := loader()).set_epoch(1)
    next(iter(later))  # A look at one batch costs nothing.
    assert numbers(later) == second
    assert abs(np.corrcoef(flat(first + second), np.arange(2000) % 1000)[0, 1]) < 0.4 and np.ptp(first[0]) > 300


def test_torchruns_variables_give_the_rank(data, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert flat(numbers(Loader(data, 64))) == list(range(750, 1000))


WORKFLOW = """
nodes:
  kept: {ops: [Filter: {where: "n % 5 > 0", when: [train, eval]}]}
  ids: {from: [kept], columns: [key, tags], ops: [Categorify]}
  last: {from: [ids], columns: [tags], ops: [ListSlice: {start: -2, pad: true}, Rename: {name: last}]}
  rate: {from: [kept], columns: [key], ops: [TargetEncoding: {target: y}]}
  past: {from: [kept], ops: [Window: {by: key, order: n, aggs: {y: count}}]}
  y: {from: [kept], columns: [y], tags: [target]}
output: [ids, last, rate, past, y]
"""
RAW = {
    "n": list(range(300)),
    "key": [f"k{n * n % 37}" for n in range(300)],
    "tags": [[n % 7] * (n % 4) for n in range(300)],
    "y": [n % 3 % 2 for n in range(300)],
}


@pytest.mark.parametrize("kind", ["output", "parquet", "json", "spilled"])
def test_raw_rows_on_the_fly_equal_the_output(one_job, device, kind):
    raw = one_job.file(RAW, row_group_size=40)
    raw = one_job.text("\n".join(map(json.dumps, pa.table(RAW).to_pylist())), ".jsonl") if kind == "json" else raw
    out = one_job.run(WORKFLOW, raw)
    with memory_for(keys=1 if kind == "spilled" else 10**6):
        source = {"data": out.folder} if kind == "output" else {"data": raw, "workflow": Workflow.load(out.folder)}
        loader = Loader(batch_size=32, device=device, buffer_rows=100, **source)
    for batches in (list(loader), list(loader)):
        assert flat(map(rows_of, batches)) == out.table.drop_columns("y").to_pylist()
        assert flat(y.tolist() for _, y in batches) == out["y"]
    assert batches[0][0]["last"].shape == (32, 2) and loader.schema.slot_size_array == out.sizes and len(loader) == 8


def test_columns_targets_and_missing_values(one_job, device):
    path = one_job.file({"a": [1.5, None], "s": ["x", "y"], "y": [0, 1], "z": [True, False], "gap": [1, None]})
    with (
        pytest.warns(UserWarning, match="no place for s"),
        pytest.raises(EtlError, match=r'row 2: the loader of "gap" finds a missing'),
    ):
        list(Loader(path, 2, device=device))
    [(features, targets)] = Loader(path, 2, columns="a", targets=["y", "z"], device=device)
    assert list(features) == ["a"] and math.isnan(features["a"].tolist()[1])
    assert {name: x.tolist() for name, x in targets.items()} == {"y": [0, 1], "z": [True, False]}
    assert next(iter(Loader(path, 2, columns=["y"])))[1] is None


def test_another_target_does_not_become_a_feature(one_job):
    out = one_job.run(
        "nodes: {x: {columns: [x]}, t: {columns: [y, z], tags: [target]}}\noutput: [x, t]",
        {"x": [1], "y": [2], "z": [3]},
    )
    [(features, target)] = Loader(out.folder, 1, targets="z")
    assert list(features) == ["x"] and target.tolist() == [3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size is a whole number from 1"),
        ({"rank": 2, "world_size": 2}, "world_size is a whole number from 3"),
        ({"rank": 1}, "together"),
        ({"framework": "pytorch"}, 'did you mean "torch"'),
        ({"columns": ["m"]}, "m"),
        ({"worker": 2}, 'did you mean "workers"'),
        ({"role": "eval"}, "go with workflow"),
        ({"batch_size": 1, "rank": 0, "world_size": 3}, "set drop_last"),
    ],
)
def test_mistakes(data, settings, message):
    with pytest.raises(EtlError, match=message):
        Loader(data, **{"batch_size": 8} | settings)


def test_mixed_fits_and_twice_transformed_rows_are_refused(one_job):
    a, b = (one_job.run(one_node("Categorify"), [key]).folder for key in (1, 2))
    with pytest.raises(EtlError, match="has the ids of the workflow"):
        Loader([a, b], 1)
    with pytest.raises(EtlError, match="transformed already"):
        Loader(a, 1, workflow=a)
    assert Output(a)["x"] == next(iter(Loader(a, 1)))[0]["x"].tolist()


def test_a_state_is_only_for_the_same_order(data):
    with pytest.raises(EtlError, match="other batch_size and seed"):
        Loader(data, 8).load_state_dict(Loader(data, 9, seed=1).state_dict())


def test_nothing_is_left_behind(data, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for _ in Loader(data, 8, buffer_rows=30):
        assert list(scratch.iterdir())
        break
    gc.collect()
    assert not list(scratch.iterdir()) and not any(x.name.startswith("etl-loader") for x in threading.enumerate())
