import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etlcli.backends import keys, load_backend, ordering

WORDS = st.sampled_from([0, 1, -1, 2**40, 2**40 + 1, 2**63 - 1, -(2**63)]) | st.integers(-(2**63), 2**63 - 1)


@given(rows=st.lists(st.tuples(WORDS, st.integers(0, 2), WORDS), min_size=1, max_size=60))
def test_a_stable_order_is_pythons(device, rows):
    backend = load_backend(device)
    order = ordering.stable_order(
        backend.xp, [backend.to_device(np.array(x, np.int64)) for x in zip(*rows, strict=True)]
    )
    assert (list(range(len(rows))) if order is None else order.tolist()) == sorted(
        range(len(rows)), key=rows.__getitem__
    )


PARTS = st.lists(st.sampled_from([b"\0", b"\xff", b"a", b"abcdefg", b"x" * 70]), max_size=5).map(b"".join)


@given(counted=st.dictionaries(PARTS, st.sampled_from([1, 1, 2, 255, 256, 10**12]), min_size=1), prefix=PARTS)
def test_strings_rank_by_count_and_then_by_bytes(device, counted, prefix):
    backend, values = load_backend(device), list(counted)
    strings = backend.from_arrow(pa.array([prefix + x for x in values])).values
    order = keys.rank_order(backend, strings, backend.to_device(np.array(list(counted.values()))))
    assert [values[i] for i in order.tolist()] == sorted(values, key=lambda x: (-counted[x], x))
