"""The rules of RawAsync."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from etlcli.errors import EtlError
from etlcli.io.formats.hugectr import RAW_FILE
from etlcli.io.model_inputs import ModelInputs
from etlcli.io.schema import SCHEMA_FILE, OutputSchema
from etlcli.store import files
from etlcli.tools.hugectr_check.findings import VALUES_AT_ONCE, Fault, Model, RowOf, Slot, Verdict, file_in
from etlcli.workflow.fitted import load_schema


def check_raw(path: str, model: Model) -> Verdict:
    """`path` is a file of RawAsync's records, or the folder that etl wrote one in."""
    path = file_in(files.checked(path), RAW_FILE)
    folder, is_own = path.rpartition("/")[0] or ".", path.rpartition("/")[2] == RAW_FILE
    schema = load_schema(folder) if is_own and files.exists(f"{folder}/{SCHEMA_FILE}") else None
    labels, dense, sizes, nnz = _layout(model, schema)
    keys = np.dtype(f"u{model.key_bytes or 4}")
    record = np.dtype([("labels", "i4", (labels,)), ("dense", "f4", (dense,)), ("keys", keys, (sum(nnz),))])
    rows, over = divmod(files.entry(path).size, record.itemsize)
    if over or not rows:
        return Verdict(rows, [Fault(path, f"is {rows:,} records of {record.itemsize} bytes and {over} bytes more")], [])
    names = dict(enumerate(schema.slots if schema else ()))
    slots = [Slot(path, number, names.get(number), size, None) for number, size in enumerate(sizes)]
    seen, step = dict[str, Fault](), max(4 * VALUES_AT_ONCE // record.itemsize, 1)
    for first in range(0, rows, step):
        span = first * record.itemsize, min(first + step, rows) * record.itemsize
        records = np.frombuffer(files.read_bytes(path, *span), record)
        # A float's bits, read as an integer, are 0 or else millions.
        if (odd := np.abs(records["labels"].astype(np.int64)).max(axis=1) >= 1 << 24).any():
            problem = f"has a huge label in row {first + int(np.argmax(odd)) + 1:,}; labels are int32, and never floats"
            seen.setdefault("labels", Fault(path, problem))
        if (odd := ~np.isfinite(records["dense"]).all(axis=1)).any():
            problem = f"has a dense value in row {first + int(np.argmax(odd)) + 1:,} that is no finite float32"
            seen.setdefault("dense", Fault(path, problem))
        for slot, end, width in zip(slots, accumulate(nnz), nnz, strict=True):
            slot.add(records["keys"][:, end - width : end].ravel(), None, RowOf(first, width=width))
    faults = [*seen.values(), *(fault for slot in slots for fault in slot.faults.values())]
    return Verdict(rows, faults, [slot.largest + 1 for slot in slots])


def _layout(model: Model, schema: OutputSchema | None) -> tuple[int, int, Sequence[int], Sequence[int]]:
    labels, dense, slots = (
        [x.width or 0 for x in group] for group in ModelInputs.of(schema.fields if schema else [])[:3]
    )
    sizes = model.slot_size_array or (schema.slot_size_array if schema else [])
    layout = model.labels or sum(labels), model.dense or sum(dense), sizes, model.nnz or slots or [1] * len(sizes)
    if not all(layout):
        raise EtlError("the records have no header, so give --labels, --dense and --slot-size-array, all above 0")
    if len(layout[3]) != len(sizes):
        raise EtlError(f"--slot-size-array has {len(sizes)} slots, but the records have {len(layout[3])}; see --nnz")
    return layout
