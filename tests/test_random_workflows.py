"""Every way of running gives what plain Python gives. `pytest --seeds 10000` runs more than the usual few."""

import json
import math
import random
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import pyarrow.parquet as pq
import pytest
from helpers import Job, Refused, close, eager_for_codes, memory_for, merging_in_shards
from random_workflows import Unlearnable, case_of

from etlcli import Workflow
from etlcli.engine import engine


def plain(value):
    return None if isinstance(value, float) and math.isnan(value) else value


def require_equal(actual, expected, way):
    assert len(actual) == len(expected), way
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert list(got) == list(wanted), way
        for name in wanted:
            assert close(plain(got[name]), plain(wanted[name]), 1e-5), (way, number, name, got[name], wanted[name])


def in_files(job, rng, table):
    cuts = [0, *sorted(rng.randint(0, len(table)) for _ in range(rng.choice([0, 0, 1, 3]))), len(table)]
    return [job.file(table[a:b], row_group_size=rng.choice([7, 50, 1000])) for a, b in pairwise(cuts)]


def test_a_random_workflow(seed, device, tmp_path, request):
    case, rng = case_of(seed), random.Random(f"ways {seed}")
    flags = [
        "--workers",
        rng.randint(1, 4),
        *rng.choice([[], ["--batch-rows", len(case.train) // rng.choice([2, 9]) + 1]]),
    ]
    if seed % 10 == 0:
        flags += ["--scheduler", request.getfixturevalue("cluster").address]
    keys = rng.choice([None, None, 3 + len(case.train) // 8, 100])
    # Each new formula takes a moment to compile, so few cases have their arithmetic fused.
    fusing = mock.patch.object(engine, "_WORTH_FUSING_VALUES", 0) if seed % 25 == 1 else nullcontext()
    coding = eager_for_codes() if seed % 3 == 1 else nullcontext()
    job, workflow = Job(tmp_path, device, flags), json.dumps(case.workflow)
    pq.write_table(case.side, tmp_path / "side.parquet")
    files, way = in_files(job, rng, case.train), (flags, keys, workflow)

    with memory_for(keys) if keys else nullcontext(), fusing, coding, merging_in_shards(seed % 2):
        try:
            train, later = case.expected()
        except Unlearnable:
            with pytest.raises(Refused, match="no values"):
                job.run(workflow, *files)
            return
        if rng.random() < 0.5:
            fitted = (out := job.run(workflow, *files)).folder
        else:
            out = job.transform(fitted := job.fit(workflow, *files), *files, flags=["--as", "train"])
        require_equal(out.table.to_pylist(), train, way)
        out = job.transform(fitted, *in_files(job, rng, case.later), flags=["--as", "eval"])
        require_equal(out.table.to_pylist(), later, way)
    require_equal(Workflow.load(fitted).transform_rows(case.later.to_pylist()), later, ("online", workflow))
