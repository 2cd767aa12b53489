"""Vocabularies as bare arrays for TensorFlow's hash tables, and each id's count for sampled softmax."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.column import Array, Strings
from etlcli.exports.base import Subject, export, plain_names
from etlcli.exports.id_counts import id_counts
from etlcli.expr.nodes import Cast, Expr, Hash, Input, Lookup, Take, walk
from etlcli.fields import Field
from etlcli.io.folders import Destination
from etlcli.stats.key_file import KeyFile
from etlcli.store import files
from etlcli.workflow.planner import Situation


def export_keras(subject: Subject, output: Destination) -> dict[str, Any]:
    fitted, written = subject.workflow, {field.name: field for field in subject.schema.fields}
    outputs = [
        x for x in fitted.plan(fitted.graph, Situation()).outputs if x.field.cardinality and x.field.name in written
    ]

    def write(folder: str, final: str) -> dict[str, Any]:
        columns, left_out, stored = dict[str, dict[str, Any]](), {}, set[str]()
        for (field, x), name in zip(outputs, plain_names(x.field.name for x in outputs), strict=True):
            counts = id_counts(subject, [written[field.name]])
            entry = columns.setdefault(field.name, {"size": field.cardinality, "id_offset": counts.ids.start})
            if counts.is_known:
                entry["counts"] = _write(folder, f"{name}.counts", "int64", (block for _, block in counts.blocks()))
            if isinstance(lookup := _lookup_in(field, x), str):
                left_out[field.name] = lookup
                continue
            table: KeyFile = lookup.table
            if table.file not in stored:
                _write_keys(subject, folder, table)
                stored.add(table.file)
            entry |= {"keys": table.stem, "key_type": table.key_type, "first_id": table.first_id}
            entry |= {"missing_id": lookup.missing, "unknown_id": lookup.unknown, "input": _input_of(lookup.key)}
        for name, reason in left_out.items():
            subject.progress.warn(f'There is no lookup for "{name}": {reason}.')
        if computed := [name for name, entry in columns.items() if entry.get("input", "") is None]:
            subject.progress.warn(f"The lookups of {', '.join(computed)} take the result of the ops before Categorify.")
        return {"columns": columns, "left_out": left_out}

    return export(subject, output, "keras", write)


def _lookup_in(field: Field, x: Expr) -> Lookup | str:
    """Or why TensorFlow cannot do the same."""
    nodes = list(walk([x]))
    lookup = next((node for node in nodes if isinstance(node, Lookup) and node.table.file == field.vocabulary), None)
    if lookup is None:
        return "its ids come from no vocabulary"
    if field.members:
        return "its key combines several columns"
    if any(isinstance(node, Hash) and node.key is lookup.key for node in nodes):
        return "num_buckets spreads unknown keys by XXH64, which TensorFlow lacks"
    return lookup


def _input_of(key: Expr) -> str | None:
    while isinstance(key, Take) or (isinstance(key, Cast) and key.dtype == np.float32):
        key = key.operand
    return key.name if isinstance(key, Input) else None


def _write_keys(subject: Subject, folder: str, table: KeyFile) -> None:
    """Text is its bytes and their lengths, since a vocabulary file cannot hold an empty key or a line break."""
    workspace, dtype = subject.workspace, dtypes.from_name(table.key_type)

    def parts() -> Iterator[Any]:
        return table.read(workspace, range(table.size))

    if dtypes.is_text(dtype):
        texts: Iterator[Strings] = (keys.between(part, 0, len(part)) for part in parts())
        _write(folder, f"{table.stem}.text", "uint8", (part.data for part in texts))
        _write(folder, f"{table.stem}.lengths", "int64", (np.diff(part.offsets) for part in parts()))
    else:
        words = ((x.astype(np.float64) + 0.0).view(np.int64) if x.dtype.kind == "f" else x for x in parts())
        _write(folder, f"{table.stem}.keys", "int64", words)


def _write(folder: str, name: str, dtype: str, blocks: Iterable[Array]) -> str:
    files.write_pieces(f"{folder}/{name}", (block.astype(dtype) for block in blocks))
    return name
