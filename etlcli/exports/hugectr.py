"""HugeCTR's solver, reader, input and table settings."""

import json
from itertools import accumulate
from typing import Any

import pyarrow as pa

from etlcli.errors import EtlError
from etlcli.exports.base import Subject, dimension_of, export, plain_names, schema_of_output
from etlcli.fields import Field
from etlcli.io.folders import Destination
from etlcli.io.formats.hugectr import METADATA_FILE, RAW_FILE, file_list, key_type
from etlcli.io.schema import OutputSchema
from etlcli.store import files


def reader_sizes(slots: list[Field]) -> list[int]:
    """The array that makes the Parquet reader give the slots disjoint keys. `single_table` has done that already."""
    ranges = {field.id_range for field in slots}
    return [] if len(ranges) == 1 and None not in ranges else [field.cardinality or 0 for field in slots]


def key_offsets(slots: list[Field]) -> list[int]:
    return list(accumulate(reader_sizes(slots)[:-1], initial=0)) if reader_sizes(slots) else [0] * len(slots)


def export_hugectr(
    subject: Subject, output: Destination, eval_data: str | None, collection: bool, dimension: int | None
) -> dict[str, Any]:
    schema, (labels, dense, slots, _) = subject.schema, subject.inputs
    is_raw, is_ready = schema.format == "hugectr-raw", schema.format in ("hugectr", "hugectr-raw")
    collection, sources = collection or is_raw, {}
    if is_ready and subject.data:
        sources["source"] = (subject.data, schema)
    else:
        subject.progress.warn("The settings name no source: write the rows with --format hugectr, and pass --data.")
    if eval_data:
        sources["eval_source"] = (files.checked(eval_data), _like(files.checked(eval_data), schema, is_ready))
    elif sources:
        raise EtlError("HugeCTR needs rows to evaluate on, and its training rows would flatter it; pass --eval-data")
    # Buffers are sized once, so the lengths must hold for the rows of both.
    alike = [{field.name: field for field in each.fields} for each in [schema, *(x for _, x in sources.values())]]
    nnz = [max(subject.longest(named[field.name]) for named in alike) for field in slots]
    fixed = [all(named[field.name].width == most for named in alike) for field, most in zip(slots, nnz, strict=True)]
    nnz = [most if is_fixed else max(most, 2) for most, is_fixed in zip(nnz, fixed, strict=True)]  # 1 means exactly 1.
    names = dict(zip((x.name for x in slots), plain_names(f"slot_{x.name}" for x in slots), strict=True))
    if collection:
        sparse = [_sparse(name, [n], is_fixed) for name, n, is_fixed in zip(names.values(), nnz, fixed, strict=True)]
    else:
        sparse = [_sparse("sparse", nnz, all(fixed))]
    tables = [
        {
            "name": table.name,
            "max_vocabulary_size": table.rows,
            "ev_size": dimension_of(table, dimension),
            "bottom_names": [names[field.name] for field in table.columns],
        }
        for table in subject.tables
    ]

    def write(folder: str, final: str) -> dict[str, Any]:
        reader: dict[str, Any] = {
            "data_reader_type": "RawAsync" if is_raw else "Parquet",
            "check_type": "Non",
            "slot_size_array": [] if collection else reader_sizes(slots),
        }
        for key, (data, written) in sources.items():
            reader[key.replace("source", "num_samples")] = written.rows
            if is_raw:
                reader[key] = f"{files.absolute(data)}/{RAW_FILE}"
                continue
            # The data's own list names the place where it was written, and it may have moved since.
            stats = json.loads(files.read_bytes(f"{data}/{METADATA_FILE}"))["file_stats"]
            listed = file_list(files.absolute(data), [entry["file_name"] for entry in stats])
            files.write_bytes(f"{folder}/{key}.txt", listed, sync=True)
            reader[key] = f"{final}/{key}.txt"
        if is_raw:
            reader["async_param"] = _ASYNC
        return {
            "slots": schema.slots,
            "slot_size_array": schema.slot_size_array,
            "solver": {
                "i64_input_key": not is_raw and key_type(schema.slot_size_array) == pa.int64(),
                "use_embedding_collection": collection,
            },
            "reader": reader,
            "input": {
                "label_dim": _width(labels),
                "label_name": "label",
                "dense_dim": _width(dense),
                "dense_name": "dense",
                "data_reader_sparse_param_array": sparse,
            },
            **({"tables": tables} if collection else {}),
        }

    return export(subject, output, "hugectr", write)


_ASYNC = {
    "num_threads": 1,
    "num_batches_per_thread": 16,
    "shuffle": False,
    "multi_hot_reader": True,
    "is_dense_float": True,
}


def _like(folder: str, train: OutputSchema, is_ready: bool) -> OutputSchema:
    schema = schema_of_output(folder, train)
    if schema.format != (wanted := train.format if is_ready else "hugectr"):
        raise EtlError(f"{folder}: is not of the format {wanted}")
    if [column.name for column in schema.columns] != [column.name for column in train.columns]:
        raise EtlError(f"{folder}: has other columns than the training rows")
    return schema


def _sparse(name: str, nnz: list[int], is_fixed: bool) -> dict[str, Any]:
    return {"top_name": name, "nnz_per_slot": nnz, "is_fixed_length": is_fixed, "slot_num": len(nnz)}


def _width(fields: list[Field]) -> int:
    for field in (field for field in fields if field.width is None):
        raise EtlError(f'the lists of "{field.name}" have no one known length; pass rows of --format hugectr as --data')
    return sum(field.width or 0 for field in fields)
