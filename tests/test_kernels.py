"""The key index on keys whose words collide, which real hashes almost never do; and the GPU's kernels without a GPU."""

import os
import subprocess
import sys

import numpy as np
import oracle
import pyarrow as pa

from etlcli.backends import key_index, keys, load_backend
from etlcli.backends.key_index import KeyIndex
from etlcli.backends.rows import FIRST_LONG_WORD


def check_index(backend, values):
    def column(part):
        return backend.from_arrow(pa.array(part, pa.array(values).type))

    index = KeyIndex(backend, None if isinstance(values[0], str) else np.dtype("int64"))
    positions = backend.xp.empty(len(values), np.int32)
    for start in range(0, len(values), 60):
        index.add(column(values[start : start + 60]), out=positions[start : start + 60])
    distinct = backend.to_arrow(type(column(values))(index.values()), pa.array(values).type).to_pylist()
    assert sorted(distinct) == sorted(set(values) - {None})
    assert [None if at < 0 else distinct[at] for at in positions.tolist()] == values
    assert index.counts().tolist() == [values.count(value) for value in distinct]
    known = KeyIndex.of(backend, column(distinct[5:]).values)
    expected = [1 if value is None else 2 if value in distinct[:5] else distinct.index(value) - 2 for value in values]
    assert known.find(column(values), 3, 2, 1).tolist() == expected
    assert keys.xxh64(backend, column(distinct).values).tolist() == [oracle.xxh64(value) for value in distinct]


def check_colliding_keys(backend):
    def colliding(backend, values, seed):
        packed = keys.to_keys(backend, values, seed)
        if len(packed.offsets):
            packed.words[packed.words >= FIRST_LONG_WORD] = FIRST_LONG_WORD
        return packed

    draws = np.random.default_rng(0).integers(1, 50, 170).tolist()
    key_index.to_keys = colliding
    try:
        check_index(
            backend, [None if i % 9 == 8 else "k" * (n if i > 70 else n % 6) + str(n % 3) for i, n in enumerate(draws)]
        )
        check_index(backend, [None if i % 9 == 8 else 2**63 - n for i, n in enumerate(draws)])
    finally:
        key_index.to_keys = keys.to_keys


def test_keys_are_exact_whatever_their_hash(device):
    backend = load_backend(device)
    with backend.task_scope():
        check_colliding_keys(backend)


def test_the_gpu_kernels_in_numbas_simulator():
    result = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    from etlcli.backends.gpu import kernels

    kernels.cuda.per_thread_default_stream = lambda: 0  # The simulator has no streams.
    simulated = load_backend("cpu")
    simulated.kernels = kernels
    check_colliding_keys(simulated)
