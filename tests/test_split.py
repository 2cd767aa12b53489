import datetime
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import Refused, etl, one_node


def events(rows=50, seed=0):
    random = np.random.default_rng(seed)
    users = random.integers(0, 7, rows)
    return {
        "row": list(range(rows)),
        "user": [None if x == 6 else f"u{x}" for x in users],
        "session": (users * 10 + random.integers(0, 4, rows)).tolist(),
        "item": random.integers(0, 14, rows).tolist(),
        "time": random.integers(0, 9, rows).tolist(),
    }


def parts(job, data, flags):
    """The rows of each, from two files."""
    halves = [job.file({name: x[cut] for name, x in data.items()}) for cut in (slice(7), slice(7, None))]
    etl("split", *halves, "-o", output := job.path(), *job.flags, *flags.split())
    tables = {folder.name: pq.read_table(folder).to_pydict() for folder in output.iterdir() if folder.is_dir()}
    for table in tables.values():
        assert table == {name: [x[i] for i in sorted(table["row"])] for name, x in data.items()}
    return {name: table["row"] for name, table in tables.items()}


def nearest(x):
    return math.floor(x + Fraction(1, 2))


def by_key(data, column, rows=None):
    groups = {}
    for i in data["row"] if rows is None else rows:
        groups.setdefault(object() if data[column][i] is None else data[column][i], []).append(i)
    return list(groups.values())


def tails(groups, lengths):
    """Each group is a list of units in order, and `lengths` gives those of its valid and test together, and of test."""
    expected = {"train": [], "valid": [], "test": []}
    for units in groups:
        first, second = (max(len(units) - length, 1) for length in lengths(len(units)))
        for name, some in zip(expected, (units[:first], units[first:second], units[second:]), strict=True):
            expected[name] = sorted(expected[name] + [i for unit in some for i in unit])
    return expected


def in_time(data, units):
    return sorted(units, key=lambda unit: (max(data["time"][i] for i in unit), max(unit)))


def test_shares_by_time_are_exact_and_ties_go_by_input_order(job):
    data = events()
    expected = tails([in_time(data, [[i] for i in data["row"]])], lambda n: (15, 5))
    assert parts(job, data, "--fraction 0.7,0.2,0.1 --order time") == expected


def test_random_shares_are_exact_and_follow_the_seed_alone(job, tmp_path):
    data = events()
    first = parts(job, data, "--fraction 0.8,0.2")
    assert {name: len(rows) for name, rows in first.items()} == {"train": 40, "test": 10}
    assert sorted(first["train"] + first["test"]) == data["row"] and first["test"] != data["row"][40:]
    assert first == parts(job, data, "--fraction 4/5,0,1/5 --workers 1 --batch-rows 1K --device cpu")
    assert first != parts(job, data, "--fraction 0.8,0.2 --seed 1")


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ("--last 1", lambda n: (2, 1)),
        ("--last 2,4", lambda n: (6, 4)),
        ("--fraction 0.5,0.25,0.25", lambda n: (nearest(Fraction(n, 2)), nearest(Fraction(n, 4)))),
    ],
    ids=["last", "last two sizes", "fraction"],
)
def test_each_keys_last_rows(job, flags, lengths):
    data = events()
    expected = tails([in_time(data, [[i] for i in rows]) for rows in by_key(data, "user")], lengths)
    assert parts(job, data, f"{flags} --by user --order time") == expected


def test_each_users_last_sessions(job):
    data = events()
    sessions = [in_time(data, by_key(data, "session", rows)) for rows in by_key(data, "user")]
    assert parts(job, data, "--last 1 --by user --order time --keep-together session") == tails(
        sessions, lambda n: (2, 1)
    )


def test_a_session_goes_by_its_last_event_so_that_train_never_holds_the_future(job):
    data, expected = events(), {"train": [], "valid": [], "test": []}
    for rows in by_key(data, "session"):
        end = max(data["time"][i] for i in rows)
        expected["train" if end < 5 else "valid" if end < 8 else "test"] += rows
    assert parts(job, data, "--at 5,8 --order time --keep-together session") == {
        k: sorted(x) for k, x in expected.items()
    }


def test_groups_drawn_at_random_stay_whole(job):
    data = events()
    found = parts(job, data, "--fraction 0.5,0.5 --keep-together session")
    assert not {data["session"][i] for i in found["train"]} & {data["session"][i] for i in found["test"]}
    assert 25 - max(Counter(data["session"]).values()) < len(found["train"]) <= 25 <= len(found["test"])


def test_min_count_repeats_until_stable(job):
    data, kept, rounds = events(seed=3), list(range(50)), 0
    while True:
        counts = {name: Counter(data[name][i] for i in kept) for name in ("user", "item")}
        enough = [i for i in kept if counts["item"][data["item"][i]] >= 4]
        enough = [i for i in enough if data["user"][i] is None or counts["user"][data["user"][i]] >= 5]
        if enough == kept:
            break
        kept, rounds = enough, rounds + 1
    assert rounds > 2 and kept
    expected = tails([[[i] for i in rows] for rows in by_key(data, "user", kept)], lambda n: (2, 1))
    assert parts(job, data, "--last 1 --by user --min-count user=5,item=4") == expected
    assert parts(job, data, "--fraction 0.5,0.5 --min-count item=50") == {"train": [], "test": []}


def test_a_chain_that_loses_two_rows_a_round_takes_few_passes(one_job):
    chain = {
        "user": [i // 2 for i in range(1, 999)] + [-1, -1, -2, -2],
        "item": [i // 2 for i in range(998)] + [-1, -2] * 2,
    }
    flags = ["--fraction", "0.5,0.5", "--min-count", "user=2,item=2", *one_job.flags]
    said = etl("split", one_job.file(chain), "-o", output := one_job.path(), *flags).stderr
    assert "left out 998 of 1,002 rows" in said and "count 3" not in said
    assert sorted(pq.read_table(output)["user"].to_pylist()) == [-2, -2, -1, -1]


MIDNIGHT = 1_706_659_200


@pytest.mark.parametrize(
    "times",
    [
        [MIDNIGHT - 1, MIDNIGHT],
        [MIDNIGHT - 0.001, MIDNIGHT + 0.0],
        [MIDNIGHT * 1000 - 1, MIDNIGHT * 1000],
        [datetime.date(2024, 1, 30), datetime.date(2024, 1, 31)],
        [datetime.datetime(2024, 1, 30, 23, 59), datetime.datetime(2024, 1, 31)],
        ["2024-01-31T00:30+01:00", "2024-01-31"],
    ],
)
def test_a_date_cuts_any_kind_of_time(one_job, times):
    data = {"row": list(range(10)), "time": times * 5}
    assert parts(one_job, data, "--at 2024-01-31 --order time") == {"train": [0, 2, 4, 6, 8], "test": [1, 3, 5, 7, 9]}


def test_a_workflow_for_the_text_also_reads_its_parts(one_job):
    file, workflow = (
        one_job.text("007;14102100\n7;14102101\n"),
        one_node(names=["k", "t"], types={"t": "timestamp:%y%m%d%H"}),
    )
    split = ["split", file, "--fraction", "0.5,0.5", "--order", "t", *one_job.flags, "-o"]
    etl(*split, output := one_job.path(), "--workflow", one_job.text(workflow))
    assert one_job.run(workflow, output / "train").data == {
        "k": ["007"],
        "t": [datetime.datetime(2014, 10, 21, tzinfo=datetime.UTC)],
    }
    etl(*split, output := one_job.path(), "--input", "names=k,t")
    with pytest.raises(Refused, match='"t" is int64, and timestamp:%y%m%d%H applies only to text'):
        one_job.run(workflow, output / "train")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give one of"),
        ("--fraction 0.8", "add up to 1"),
        ("--last 1", "needs --by"),
        ("--at 3", "needs --order"),
        ("--at 5,3 --order time", "the later start of test"),
        ("--at 2024-01-01 --order time", "are no times since 1970"),
        ("--last 1 --by usr", 'did you mean "user"'),
        ("--last 1 --by user --order gap", r'\.parquet, row 2: --order "gap" is missing'),
    ],
)
def test_mistakes(one_job, flags, message):
    with pytest.raises(Refused, match=message):
        parts(one_job, events() | {"gap": [None if i == 8 else i for i in range(50)]}, flags)
