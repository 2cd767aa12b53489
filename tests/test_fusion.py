"""A formula run as one loop gives what the plain evaluator gives, errors too."""

import math
from unittest import mock

import pyarrow as pa
import pytest
from helpers import Refused, one_node

from etlcli.backends.cpu import formulas
from etlcli.engine import engine

TABLE = pa.table(
    {
        "small": pa.array([-128, 127, None, 0, 5], pa.int8()),
        "large": pa.array([2**62, -(2**62), 3, None, 5000], pa.int64()),
        "huge": pa.array([2**64 - 1, 0, 2**63, 1, None], pa.uint64()),
        "real": pa.array([0.1, -2.5, math.nan, None, 1e30], pa.float32()),
        "lists": [[1, 2], None, [], [None], [9]],
    }
)


def outcome(job, workflow):
    try:
        table = job.run(workflow, TABLE).table
        return table.schema, table.to_pydict()
    except Refused as error:
        return str(error).partition(", row")[2]


@pytest.mark.parametrize(
    ("column", "ops", "is_fused"),
    [
        ("large", "FillMissing, Clip: {min_value: 0}, LogOp, Normalize", True),
        ("real", "Clip: {min_value: -1, max_value: 7}, FillMissing: {fill_val: 3, add_binary_cols: true}", True),
        ("huge", "HashBucket: {num_buckets: 7, reserve_ids: true}", True),
        ("small", "Compute: {expr: 'case when small <> 0 then real / small end'}", True),
        ("large", "Compute: {expr: 'large + large'}", False),
        ("large", "Compute: {expr: '-large - large'}", False),
        ("small", "LogOp", False),
        ("large", "Cast: {dtype: int16}", False),
        ("lists", "Clip: {max_value: 3}, Normalize", False),
    ],
)
def test_fused_as_plain(cpu, column, ops, is_fused):
    workflow, results, computed = one_node(ops, [column]), [], formulas.computed
    expected = outcome(cpu, workflow)

    def recorded(*arguments):
        results.append(computed(*arguments))
        return results[-1]

    with mock.patch.object(engine, "_WORTH_FUSING_VALUES", 0), mock.patch.object(formulas, "computed", recorded):
        assert outcome(cpu, workflow) == expected != ""
    assert results and (results[-1] is not None) == is_fused
