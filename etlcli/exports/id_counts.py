"""How often each id occurs: from a vocabulary's counts where those describe the output, and else from the output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from etlcli.backends.column import Array
from etlcli.backends.files import Piece
from etlcli.errors import EtlError
from etlcli.exports.base import Subject
from etlcli.fields import Field
from etlcli.io.inputs import Input
from etlcli.io.options import InputOptions
from etlcli.stats.key_file import FIRST_UNKNOWN_ID, MISSING_ID
from etlcli.stats.vocabulary import Vocabulary

_BLOCK = 1 << 20


@dataclass(frozen=True)
class IdCounts:
    ids: range
    blocks: Callable[[], Iterator[tuple[int, Array]]]
    """Counts of consecutive ids, each with the first id."""
    total: int
    per_row: float  # lookups
    unknown: range  # the ids that new keys will get, if the fit's keys are all that have their own
    is_known: bool = True  # if not, every id is taken to be as common as any other


def by_vocabulary(fields: Sequence[Field]) -> list[list[Field]]:
    """The columns of one table, by the range of ids that they use."""
    groups: dict[object, list[Field]] = {}
    for field in fields:
        groups.setdefault(field.vocabulary, []).append(field)
    return list(groups.values())


def id_counts(subject: Subject, fields: Sequence[Field]) -> IdCounts:
    """Of columns that have the same ids, together."""
    keys, offset, lengths = (
        subject.vocabulary_of(fields[0]),
        fields[0].id_offset,
        list(map(subject.mean_length, fields)),
    )
    end = offset + keys.first_id + keys.size if keys and fields[0].id_range else max(x.cardinality or 0 for x in fields)
    ids = range(offset if keys else 0, end)
    counted = keys if isinstance(keys, Vocabulary) and keys.counted else None
    first_unknown = offset + FIRST_UNKNOWN_ID
    unknown = range(first_unknown, first_unknown + counted.unknown_ids) if counted else range(0)
    if None in lengths:
        per_row = counted.counted / max(subject.schema.rows, 1) if counted else len(fields)
    else:
        per_row = sum(filter(None, lengths))
    is_readable = subject.data is not None and subject.schema.format in (None, "merlin", "hugectr")
    # A filter, padding or a second use of the vocabulary leaves the output with other counts than the fit saw.
    if counted and (not is_readable or counted.counted == round(per_row * subject.schema.rows)):
        return IdCounts(ids, partial(_fitted, subject, counted, ids), counted.counted, per_row, unknown)
    if is_readable and subject.schema.rows:
        counts = _measured(subject, fields, end)
        return IdCounts(ids, partial(_in_blocks, counts, ids), int(counts.sum()), per_row, unknown)
    subject.progress.warn(
        f'The fit has no counts for "{fields[0].name}", so its ids are taken to be equally common. '
        "--data measures them in Parquet rows."
    )
    ones = np.broadcast_to(np.int64(1), end)
    return IdCounts(ids, partial(_in_blocks, ones, ids), len(ids), per_row, unknown, is_known=False)


def _fitted(subject: Subject, vocabulary: Vocabulary, ids: range) -> Iterator[tuple[int, Array]]:
    reserved, buckets = np.zeros(vocabulary.first_id, np.int64), vocabulary.unknown_ids
    reserved[MISSING_ID] = vocabulary.missing_count
    reserved[FIRST_UNKNOWN_ID : FIRST_UNKNOWN_ID + buckets] = vocabulary.rare_count // buckets
    yield ids.start, reserved
    at = ids.start + vocabulary.first_id
    for [column] in vocabulary.blocks(subject.workspace, ["count"], range(vocabulary.size)):
        yield at, column.array
        at += len(column.array)
    if at < ids.stop:
        yield at, np.zeros(ids.stop - at, np.int64)


def _in_blocks(counts: Array, ids: range) -> Iterator[tuple[int, Array]]:
    return ((first, counts[first : first + _BLOCK]) for first in ids[::_BLOCK])


def _measured(subject: Subject, fields: Sequence[Field], size: int) -> Array:
    source, names = Input([subject.data or ""], InputOptions()), [field.name for field in fields]
    dataset, counts = source.dataset({}, source.fields(names), names), np.zeros(size, np.int64)
    pieces = [Piece(file, 0, file.rows) for file in dataset.files]
    for batch in subject.workspace.read(pieces, dataset.schema(names), _BLOCK):
        for name, column in batch.columns.items():
            ids = subject.workspace.backend.present(column)
            if len(ids) and not 0 <= ids.min() <= ids.max() < size:
                raise EtlError(f'{subject.data}: "{name}" has ids outside the {size:,} that its schema gives')
            np.add.at(counts, ids.astype(np.intp), 1)
    return counts
