"""TFRecord files of tf.train.Example, and the feature spec that parses them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Batch
from etlcli.backends.files import Encoding
from etlcli.errors import EtlError
from etlcli.fields import Field
from etlcli.io.folders import Draft
from etlcli.io.formats.base import StreamedFormat, as_tensor, converted, rounding_warnings
from etlcli.io.formats.examples import records
from etlcli.io.schema import ColumnSchema, OutputSchema
from etlcli.ops.base import Feature
from etlcli.store import files
from etlcli.store.workspace import Workspace

FEATURE_SPEC_FILE = "_feature_spec.json"


class TfRecord(StreamedFormat):
    suffix = ".tfrecord"
    codecs = ("none", "gzip")

    def suffix_for(self, codec: str | None) -> str:
        return self.suffix + ".gz" * (codec == "gzip")

    def adapted(self, outputs: Sequence[Feature]) -> list[Feature]:
        return [as_tensor(self._stored(feature), self.subject, nan=True) for feature in outputs]

    def _stored(self, feature: Feature) -> Feature:
        field, x = feature
        if not dtypes.is_computable(field.type):
            raise EtlError(f"{self.subject} takes numbers, text, times and lists of those, but {field.described()}")
        if dtypes.is_text(field.element):
            return feature
        if dtypes.is_time(field.element):  # as ticks since 1970
            return Feature(replace(field, type=dtypes.with_element(field.type, pa.int64())), x.cast("int64"))
        is_float = pa.types.is_floating(field.element) or pa.types.is_null(field.element)
        return converted(feature, pa.float32() if is_float else pa.int64(), self.subject)

    def warnings(self, fields: Sequence[Field]) -> list[str]:
        return rounding_warnings([field for field in fields if pa.types.is_floating(field.element)], self.subject)

    def write(
        self, workspace: Workspace, path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding
    ) -> None:
        compression = "gzip" if encoding.codec == "gzip" else None
        with files.writing(path, workspace.spill, sync=True) as local, pa.output_stream(local, compression) as stream:
            for batch in batches:
                on_host = workspace.backend.to_record_batch(batch, schema)
                for encoded in records(schema.names, list(map(from_arrow, on_host.columns)), batch.rows):
                    stream.write(encoded)

    def finish(self, draft: Draft, schema: OutputSchema, rows_by_file: Mapping[str, int]) -> None:
        files.write_json(f"{draft.folder}/{FEATURE_SPEC_FILE}", {x.name: _spec(x) for x in schema.columns})


def _spec(column: ColumnSchema) -> list[Any]:
    """The name of a class in `tf.io`, and its arguments."""
    element = column.as_field().element
    dtype = "string" if dtypes.is_text(element) else dtypes.name_of(element)
    if column.value_count and not column.fixed_length:
        return ["RaggedFeature", {"dtype": dtype}]
    return ["FixedLenFeature", {"shape": [column.fixed_length] if column.fixed_length else [], "dtype": dtype}]
