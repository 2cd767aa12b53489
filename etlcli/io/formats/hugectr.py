"""What HugeCTR's two readers take: Parquet with its file list and metadata, and RawAsync's records."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from etlcli.errors import EtlError
from etlcli.fields import Field
from etlcli.io.folders import Draft
from etlcli.io.formats.base import Matrix, MatrixFormat, as_tensors, rounding_warnings
from etlcli.io.formats.parquet import ForOldCudf
from etlcli.io.model_inputs import ModelInputs
from etlcli.io.schema import OutputSchema
from etlcli.ops.base import Feature
from etlcli.store import files

FILE_LIST, METADATA_FILE, RAW_FILE = "_file_list.txt", "_metadata.json", "data.bin"


def key_type(slot_sizes: Iterable[int]) -> pa.DataType:
    """The Parquet reader adds the sizes of all earlier slots to each key."""
    return pa.int32() if sum(slot_sizes) <= 2**31 else pa.int64()


def file_list(folder: str, names: Sequence[str]) -> bytes:
    """The reader opens each path as it is written, from wherever the trainer runs."""
    if "\n" in folder:
        raise EtlError(f"{folder!r}: has a line break, which HugeCTR's file list cannot hold")
    return "".join(f"{line}\n" for line in [len(names), *(f"{folder}/{name}" for name in names)]).encode()


def _inputs_of(outputs: Sequence[Feature], subject: str) -> ModelInputs:
    inputs = ModelInputs.of([field for field, _ in outputs])
    if not inputs.labels:
        raise EtlError(f"{subject} needs a label, and the output has no column with the tag target")
    return inputs


class HugeCtrParquet(ForOldCudf):
    flags = ("files", "row_group_rows")

    def adapted(self, outputs: Sequence[Feature]) -> list[Feature]:
        inputs = _inputs_of(outputs, self.subject)
        keys = key_type(field.cardinality or 0 for field in inputs.slots)
        return as_tensors(outputs, [(inputs.labels + inputs.dense, pa.float32()), (inputs.slots, keys)], self.subject)

    def warnings(self, fields: Sequence[Field]) -> list[str]:
        inputs = ModelInputs.of(fields)
        unread = ", ".join(field.name for field in inputs.others)
        notes = [f"HugeCTR will not read {unread}: it takes targets, numbers and slots."] if unread else []
        return notes + rounding_warnings(inputs.dense, self.subject)

    def finish(self, draft: Draft, schema: OutputSchema, rows_by_file: Mapping[str, int]) -> None:
        inputs, places = ModelInputs.of(schema.fields), {column.name: i for i, column in enumerate(schema.columns)}
        filled = {name: rows for name, rows in rows_by_file.items() if rows}
        if not filled:
            raise EtlError(f"{self.subject} needs at least one row, and the output has none")
        for field in (field for field in inputs.labels + inputs.dense if not field.width):
            raise EtlError(
                f'{self.subject} needs one length for the lists of "{field.name}", and finds {field.lengths.min} to '
                f"{field.lengths.max}; pad them with ListSlice"
            )
        groups = {"labels": inputs.labels, "conts": inputs.dense, "cats": inputs.slots}
        metadata = {
            "file_stats": [{"file_name": name, "num_rows": rows} for name, rows in filled.items()],
            **{key: [{"col_name": x.name, "index": places[x.name]} for x in group] for key, group in groups.items()},
        }
        files.write_json(f"{draft.folder}/{METADATA_FILE}", metadata)
        files.write_bytes(f"{draft.folder}/{FILE_LIST}", file_list(draft.final, list(filled)), sync=True)
        super().finish(draft, schema, rows_by_file)


class RawAsync(MatrixFormat):
    """Its reader adds no offsets, so 4 bytes hold every key."""

    flags = ()
    default_files = 1

    def adapted(self, outputs: Sequence[Feature]) -> list[Feature]:
        (inputs := _inputs_of(outputs, self.subject)).require_no_others(self.subject)
        if not inputs.dense:
            raise EtlError(f"{self.subject} needs a dense column, as its reader does; --format hugectr needs none")
        types = [(inputs.labels + inputs.slots, pa.int32()), (inputs.dense, pa.float32())]
        return as_tensors(outputs, types, self.subject)

    def warnings(self, fields: Sequence[Field]) -> list[str]:
        return rounding_warnings(ModelInputs.of(fields).dense, self.subject)

    def matrices(self, fields: Sequence[Field], number: int, rows: int) -> list[Matrix]:
        inputs = ModelInputs.of(fields)
        record = inputs.labels + inputs.dense + inputs.slots
        return [Matrix(RAW_FILE, [field.name for field in record], self.width_of(record), np.dtype("int32"))]

    def finish(self, draft: Draft, schema: OutputSchema, rows_by_file: Mapping[str, int]) -> None:
        """The file has no header, and `etl export hugectr` gives its layout."""
