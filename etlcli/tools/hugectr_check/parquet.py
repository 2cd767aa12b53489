"""The Parquet reader's rules."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError

from etlcli import dtypes
from etlcli.backends import host
from etlcli.backends.column import Column
from etlcli.backends.files import ParquetFile, Piece
from etlcli.errors import EtlError
from etlcli.io.formats.hugectr import FILE_LIST, METADATA_FILE
from etlcli.io.schema import SCHEMA_FILE
from etlcli.store import files, remote_parquet
from etlcli.store.workspace import Workspace
from etlcli.tools.hugectr_check.findings import VALUES_AT_ONCE, Fault, Model, RowOf, Slot, Verdict, file_in
from etlcli.workflow.fitted import load_schema


class _Listed(BaseModel):
    col_name: str
    index: int = Field(ge=0, strict=True)


class _Stats(BaseModel):
    file_name: str
    num_rows: int = Field(strict=True)


class _Metadata(BaseModel):
    file_stats: list[_Stats]
    labels: list[_Listed]
    conts: list[_Listed]
    cats: list[_Listed]


def check_parquet(path: str, model: Model) -> Verdict:
    """`path` is a file list, or the folder that has one."""
    listing = file_in(files.checked(path), FILE_LIST, "file_list.txt")
    paths, faults = _listed(listing)
    if not paths:
        return Verdict(0, faults, [])
    folder = paths[0].rpartition("/")[0] or "."
    try:
        metadata = _Metadata.model_validate(json.loads(files.read_bytes(beside := f"{folder}/{METADATA_FILE}")))
    except FileNotFoundError:
        return Verdict(0, [*faults, Fault(beside, "is missing; the reader looks beside the first file")], [])
    except ValueError as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else {"loc": (), "msg": str(error)}
        return Verdict(0, [*faults, Fault(beside, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")], [])
    metadata.cats.sort(key=lambda column: column.index)
    schema = load_schema(folder) if files.exists(f"{folder}/{SCHEMA_FILE}") else None
    sizes, nnz = model.slot_size_array or (schema and schema.slot_size_array) or None, model.nnz
    for name, given in (("--slot-size-array", sizes), ("--nnz", nnz)):
        if given is not None and len(given) != len(metadata.cats):
            return Verdict(
                0, [*faults, Fault(beside, f"has {len(metadata.cats)} slots, but {name} has {len(given)}")], []
            )
    indices = [column.index for column in metadata.labels + metadata.conts + metadata.cats]
    faults += [Fault(beside, "gives one index to two columns")] * (len(set(indices)) < len(indices))
    with ThreadPoolExecutor(host.cores()) as pool:
        results = list(pool.map(partial(_check_file, metadata, folder, sizes, nnz), dict.fromkeys(paths)))
    faults += [fault for result in results for fault in result.verdict.faults]
    widths = [pair for result in results for pair in result.widths.items()]
    key_bytes = int(model.key_bytes or next((width for (is_key, _), (width, _) in widths if is_key), 4))
    usual: dict[tuple[bool, int], int] = {}
    for (is_key, number), (width, fault) in widths:
        wanted = key_bytes if is_key else usual.setdefault((is_key, number), width)
        if width != wanted:
            keys = f"has {width}-byte keys, but the reader takes {wanted}-byte keys in all slots"
            lists = f"has {width} values a row, but {wanted} in an earlier file"
            faults.append(fault._replace(problem=keys if is_key else lists))
    for kind, stated, listed in (("labels", model.labels, metadata.labels), ("dense", model.dense, metadata.conts)):
        if stated not in (None, found := sum(usual.get((False, column.index), 1) for column in listed)):
            faults.append(Fault(beside, f"has {found} {kind.removesuffix('s')} values a row, but --{kind} is {stated}"))
    for slot, end in enumerate(accumulate(sizes or ())):
        if end > 1 << 8 * key_bytes:
            faults.append(Fault(listing, f"with its offset, it reaches {end:,}; that needs 8-byte keys", slot))
            break
    least = [max(each) for each in zip(*(x.verdict.least_sizes for x in results if x.verdict.least_sizes), strict=True)]
    return Verdict(sum(result.verdict.rows for result in results), faults, least)


def _listed(listing: str) -> tuple[list[str], list[Fault]]:
    """The files that the reader would open and that exist."""
    count, *lines = os.fsdecode(files.read_bytes(listing, 0, 1 << 26)).removesuffix("\n").split("\n")
    if not count.strip().isdecimal() or not int(count):
        return [], [Fault(listing, f"starts with {count[:40]!r}, where the number of files belongs")]
    paths, faults = [], []
    if (named := sum(map(bool, lines))) != int(count):
        faults.append(Fault(listing, f"says {int(count)} files and names {named}"))
    for number, line in enumerate(lines[: int(count)], 2):
        # The list is the dataset's word, and no reason to call a host that the user did not name.
        is_elsewhere = files.is_remote(line) and line.split("/")[:3] != listing.split("/")[:3]
        if not line.endswith(".parquet"):
            faults.append(Fault(listing, f"line {number} is {line[-60:]!r}, which does not end in .parquet"))
        elif is_elsewhere or not files.exists(line):
            faults.append(Fault(listing, f"line {number} names {line}, which is not to be found from this folder"))
        else:
            paths.append(line)
    return paths, faults


class _Checked(NamedTuple):
    verdict: Verdict
    widths: dict[tuple[bool, int], tuple[int, Fault]]  # of each slot's keys, and of each dense column's lists


def _check_file(
    metadata: _Metadata, folder: str, sizes: Sequence[int] | None, nnz: Sequence[int] | None, path: str
) -> _Checked:
    try:
        file = remote_parquet.describe(files.entry(path))
        faults = list(_footer_faults(metadata, folder, file))
        names, listed = list(file.types), metadata.labels + metadata.conts + metadata.cats
        if (beyond := max((x.index for x in listed), default=0)) >= len(names):
            faults.append(Fault(path, f"has {len(names)} columns, but {METADATA_FILE} names the index {beyond}"))
            return _Checked(Verdict(file.rows, faults, []), {})
        return _check_columns(metadata, file, sizes, nnz, faults)
    except EtlError as error:
        return _Checked(Verdict(0, [Fault(path, str(error).removeprefix(f"{path}: "))], []), {})


def _footer_faults(metadata: _Metadata, folder: str, file: ParquetFile) -> Iterator[Fault]:
    home, _, name = file.origin.rpartition("/")
    stated = [stats.num_rows for stats in metadata.file_stats if stats.file_name.rpartition("/")[2] == name]
    if files.absolute(home or ".") != files.absolute(folder):
        yield Fault(file.origin, f"is not in {folder}, and the reader matches files to {METADATA_FILE} by name alone")
    elif not stated:
        yield Fault(file.origin, f"is not among the file_stats of {METADATA_FILE}")
    elif stated[0] != file.rows:
        yield Fault(file.origin, f"has {file.rows:,} rows, but {METADATA_FILE} says {stated[0]:,}")
    if not file.rows or not all(file.row_groups):
        yield Fault(file.origin, "has no rows, or a row group without any")
    if file.leaves:
        raise EtlError("has a struct column, which the reader cannot take")


def _check_columns(
    metadata: _Metadata, file: ParquetFile, sizes: Sequence[int] | None, nnz: Sequence[int] | None, faults: list[Fault]
) -> _Checked:
    names, path = list(file.types), file.origin
    slot_of = {x.index: number for number, x in enumerate(metadata.cats)}
    slots = {
        index: Slot(path, number, names[index], sizes[number] if sizes else None, nnz[number] if nnz else None)
        for index, number in slot_of.items()
    }
    readable, widths, seen = [], dict[tuple[bool, int], tuple[int, Fault]](), dict[tuple[int, str], Fault]()

    def fault(index: int, problem: str) -> Fault:
        return Fault(path, problem, slot_of.get(index), names[index])

    for listed in metadata.labels + metadata.conts + metadata.cats:
        element, index = dtypes.element(file.types[names[listed.index]]), listed.index
        if listed.col_name != names[index] and listed.col_name in names:
            faults.append(fault(index, f'is at index {index}, which {METADATA_FILE} gives to "{listed.col_name}"'))
        if index in slots and not (pa.types.is_integer(element) and element.bit_width >= 32):
            faults.append(fault(index, f"is {dtypes.name_of(element)}, but keys are 4-byte or 8-byte integers"))
        elif index not in slots and element != pa.float32():
            faults.append(fault(index, f"is {dtypes.name_of(element)}, whose bytes would be read as float32"))
        else:
            readable.append(index)
            widths |= {(True, index): (element.bit_width // 8, fault(index, ""))} if index in slots else {}
    schema, first = pa.schema({names[i]: file.types[names[i]] for i in readable}), 0
    rows_at_once = max(VALUES_AT_ONCE // max(len(schema), 1) // 4, 1)
    for batch in Workspace.for_reading("").read([Piece(file, 0, file.rows)], schema, rows_at_once) if schema else ():
        for index in readable:
            column: Column = batch.columns[names[index]]
            row_of = RowOf(first, None if column.lists is None else column.lists.offsets)
            lengths = None if column.lists is None else np.diff(column.lists.offsets)
            if row := _first_null(column, row_of):
                seen.setdefault((index, "null"), fault(index, f"has a null in row {row:,}, which is read as garbage"))
            values = column.array if column.valid is None else column.array * column.valid
            if index in slots:
                slots[index].add(values, lengths, row_of)
                continue
            if not (finite := np.isfinite(values)).all():
                at = int(np.argmin(finite))
                problem = f"has {values[at]} in row {row_of(at):,}, which will make the loss NaN"
                seen.setdefault((index, "nan"), fault(index, problem))
            width, _ = widths.setdefault((False, index), (1 if lengths is None else int(lengths[0]), fault(index, "")))
            if lengths is not None and (lengths != width).any():
                problem = f"has lists of {width} and of {lengths[lengths != width][0]} values; they must not differ"
                seen.setdefault((index, "width"), fault(index, problem))
        first += batch.rows
    faults += [*seen.values(), *(each for slot in slots.values() for each in slot.faults.values())]
    return _Checked(Verdict(file.rows, faults, [slot.largest + 1 for slot in slots.values()]), widths)


def _first_null(column: Column, row_of: RowOf) -> int | None:
    if column.lists is not None and column.lists.valid is not None:
        return row_of.first + int(np.argmin(column.lists.valid)) + 1
    return None if column.valid is None else row_of(int(np.argmin(column.valid)))
