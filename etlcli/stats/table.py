"""A fitted table: rows that a workflow computes once and stores, to be looked up by key or by number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from etlcli import dtypes
from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.backends.files import PLAIN_ENCODED, Encoding
from etlcli.errors import EtlError
from etlcli.stats.base import Accumulator, Finished, Statistic, rounded
from etlcli.stats.key_file import SUFFIX, Checksum, KeyFile, in_hex, stamp_of
from etlcli.store import files
from etlcli.store.key_spill import text_bytes_of
from etlcli.store.parcels import Block, Delivery, Parcel, coalesced, packing, rows_in
from etlcli.store.workspace import Workspace

_ROW_GROUP_ROWS = 1 << 18


class TableColumn(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    stored_as: str = Field(description="Its name in the file.")
    type: str
    bytes: int = Field(ge=0, lt=2**63, description="In memory.")


class Table(KeyFile):
    kind: Literal["table"] = "table"
    file: Annotated[str, Field(pattern=r"^tables/[A-Za-z0-9_-]+\.pqt$")]
    has_missing_key: bool = Field(description="Whether one more row, the last, is that of the missing key.")
    columns: dict[str, TableColumn]
    summary: list[str | float] = Field(description="Of each column's values, for the workflow's id.")

    @property
    def rows(self) -> int:
        return self.size + self.has_missing_key

    def identity(self) -> object:
        return [self.rows, self.checksum, *map(rounded, self.summary)]

    def stored(self, name: str) -> pa.Field:
        if name not in self.columns:
            return super().stored(name)
        return pa.field(self.columns[name].stored_as, dtypes.from_name(self.columns[name].type))

    def bytes_of(self, name: str) -> int:
        return self.columns[name].bytes if name in self.columns else super().bytes_of(name)


class Collector(Accumulator):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._held: list[Block] = []
        self._spilled: list[str] = []

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        self._held.append(list(inputs))

    def memory(self) -> int:
        return sum(map(columns.size_of, self._held))

    def spill(self) -> None:
        with packing(self._workspace, 0) as packer:
            for block in self._held:
                packer.add(block, 0)
        self._held, self._spilled = [], self._spilled + packer.parcel.paths

    def run(self) -> Sequence[Any]:
        return self._spilled, self._held


def collected(workspace: Workspace, runs: Sequence[Sequence[Any]]) -> Iterator[Block]:
    for spilled, held in runs:
        yield from chain(Delivery(workspace, [Parcel({}, 0, spilled)]).read(0), held)


@dataclass(frozen=True)
class Listing(Statistic[Table]):
    """Stores its inputs, in row order: distinct keys, and then a column for each of `types`."""

    key_type: pa.DataType
    types: Mapping[str, pa.DataType]
    first_id: int = 0

    fit_type = Table

    def could_give(self, fit: Table) -> bool:
        def alike(a: pa.DataType, b: pa.DataType) -> bool:
            """An input may have other widths than in the fit, or have had no values there."""
            kinds = {(pa.types.is_list(x), dtypes.is_text(dtypes.element(x))) for x in (a, b)}
            return len(kinds) == 1 or pa.null() in (dtypes.element(a), dtypes.element(b))

        return all(name in fit.columns and alike(fit.stored(name).type, x) for name, x in self.types.items())

    def start(self, workspace: Workspace) -> Accumulator:
        return Collector(workspace)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[Table]:
        backend, file = workspace.backend, f"tables/{file_stem}{SUFFIX}"
        names = ["value", *(f"column_{i}" for i in range(len(self.types)))]
        types = [self.key_type, *self.types.values()]
        schema = pa.schema(pa.field(*each, metadata=PLAIN_ENCODED) for each in zip(names, types, strict=True))
        checksum, text_bytes, of_missing_key = Checksum(backend), 0, list[Block]()
        sizes, summaries = [0] * len(self.types), [_Summary(backend) for _ in self.types]

        def blocks() -> Iterator[Block]:
            nonlocal text_bytes
            for block in collected(workspace, runs):
                block = list(map(_stored_as, block, types))
                if (valid := block[0].valid) is not None and not valid.all():
                    of_missing_key.append(_rows_of(backend, block, ~valid))
                    block = _rows_of(backend, block, valid)
                checksum.add(block[0].values)
                text_bytes += text_bytes_of(keys.between(block[0].values, 0, rows_in(block)))
                yield block
            yield from of_missing_key

        def batches() -> Iterator[Batch]:
            for block in coalesced(backend, blocks(), _ROW_GROUP_ROWS, workspace.batch_bytes // 2):
                for i, column in enumerate(block[1:]):
                    sizes[i] += columns.size_of([column])
                    summaries[i].add(column)
                yield Batch(rows_in(block), dict(zip(names, block, strict=True)))

        files.make_folder(f"{workspace.folder_of(file)}/tables")
        workspace.write(f"{workspace.folder_of(file)}/{file}", schema, batches(), Encoding())
        if checksum.next_position >= 2**31 - 2 - self.first_id:
            raise EtlError("has more than 2^31 keys, which is the limit of a table")
        described = zip(self.types.items(), names[1:], sizes, strict=True)
        table = Table(
            file=file,
            key_type=dtypes.name_of(self.key_type),
            first_id=self.first_id,
            size=checksum.next_position,
            text_bytes=text_bytes,
            checksum=in_hex(checksum.total),
            has_missing_key=bool(of_missing_key),
            columns={
                name: TableColumn(stored_as=stored, type=dtypes.name_of(dtype), bytes=size)
                for (name, dtype), stored, size in described
            },
            summary=[summary.result() for summary in summaries],
            **stamp_of(f"{workspace.folder_of(file)}/{file}"),
        )
        return Finished(table, spent=[path for spilled, _ in runs for path in spilled])


def _stored_as(column: Column, dtype: pa.DataType) -> Column:
    if column.is_text:
        return column
    return replace(column, values=column.array.astype(dtypes.storage(dtypes.element(dtype)), copy=False))


def _rows_of(backend: Backend, block: Block, chosen: Array) -> Block:
    return [columns.take(backend, column, backend.xp.flatnonzero(chosen)) for column in block]


class _Summary:
    """Tells apart columns with other values. Floats differ in their last bits by device, so they are summed."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._checksum, self._total, self._seen = backend, Checksum(backend), 0.0, 0

    def add(self, column: Column) -> None:
        xp, values = self._backend.xp, column.values
        if column.valid is not None:
            values = keys.take(self._backend, values, xp.flatnonzero(column.valid))
        if column.is_text or column.array.dtype.kind != "f":
            self._checksum.add(values)
        else:
            weights = xp.arange(self._seen, self._seen + len(values)) & 1023
            self._total += float((xp.minimum(xp.abs(values).astype(np.float64), 1e200) * (weights + 1)).sum())
            self._seen += len(values)

    def result(self) -> str | float:
        return self._total if self._seen else in_hex(self._checksum.total)
